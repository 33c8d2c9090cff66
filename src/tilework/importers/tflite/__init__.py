"""TFLite files, computed as LiteRT's reference kernels compute them."""

from tilework.importers.tflite.importer import load

__all__ = ["load"]
