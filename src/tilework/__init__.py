"""Neural networks and tensor operators on any OpenCL or OpenGL ES GPU."""

# ruff: noqa: F403, F405
import importlib
from typing import TYPE_CHECKING

__all__ = [
    "Device",
    "DeviceError",
    "Error",
    "InputError",
    "Model",
    "ModelError",
    "Quant",
    "Spec",
    "Tensor",
    "UnsupportedError",
    "compile",
    "devices",
    "infer",
    "load",
    "tensor",
]

if TYPE_CHECKING:
    from tilework.api import *
else:

    def __getattr__(name: str) -> object:
        """Loads the library on first use, so that the command line starts at once."""
        if name == "onnx_backend":
            return importlib.import_module("tilework.api.onnx_backend")
        if name not in __all__:
            raise AttributeError(f"module 'tilework' has no attribute {name!r}")
        globals()[name] = found = getattr(importlib.import_module("tilework.api"), name)
        return found

    def __dir__() -> list[str]:
        return __all__
