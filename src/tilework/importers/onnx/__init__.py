"""From an ONNX file to a blueprint."""

from tilework.importers.onnx.model import load

__all__ = ["load"]
