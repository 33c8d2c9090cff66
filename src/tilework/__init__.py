"""Neural networks and tensor operators on any OpenCL or OpenGL ES GPU."""

from tilework.core.errors import DeviceError, Error, InputError, ModelError, UnsupportedError
from tilework.core.spec import Quant, Spec

__all__ = ["DeviceError", "Error", "InputError", "ModelError", "Quant", "Spec", "UnsupportedError"]
