"""Neural networks and tensor operators on any OpenCL, OpenGL ES or Vulkan GPU."""

# ruff: noqa: F403, F405
import importlib
from typing import TYPE_CHECKING

__all__ = [
    "Device",
    "DeviceError",
    "Error",
    "InputError",
    "LanguageModel",
    "Model",
    "ModelError",
    "Quant",
    "Spec",
    "Tensor",
    "UnsupportedError",
    "abs",
    "add",
    "argmax",
    "argmin",
    "average_pool",
    "batch_normalization",
    "broadcast_to",
    "ceil",
    "clip",
    "compile",
    "concatenate",
    "conv2d",
    "conv_transpose",
    "cos",
    "cumprod",
    "cumsum",
    "dequantize",
    "devices",
    "divide",
    "elu",
    "erf",
    "exp",
    "expand_dims",
    "floor",
    "full",
    "fully_connected",
    "gelu",
    "hard_sigmoid",
    "hard_swish",
    "im2col",
    "infer",
    "layer_normalization",
    "leaky_relu",
    "load",
    "log",
    "log_softmax",
    "matmul",
    "matmul_integer",
    "max",
    "max_pool",
    "maximum",
    "mean",
    "min",
    "minimum",
    "multiply",
    "nms",
    "onnx_backend",
    "pad",
    "power",
    "prod",
    "quantize",
    "relu",
    "requantize",
    "reshape",
    "resize",
    "rms_normalization",
    "round",
    "sigmoid",
    "sin",
    "softmax",
    "softplus",
    "split",
    "sqrt",
    "squeeze",
    "stack",
    "subtract",
    "sum",
    "sum_square",
    "swish",
    "take",
    "take_along_axis",
    "tanh",
    "tensor",
    "top_k",
    "transpose",
    "where",
]

if TYPE_CHECKING:
    import tilework.api.onnx_backend as onnx_backend
    from tilework.api import *
    from tilework.language import LanguageModel
else:

    def __getattr__(name: str) -> object:
        """Loads the library on first use, so that the command line starts at once."""
        if name == "onnx_backend":
            return importlib.import_module("tilework.api.onnx_backend")
        if name not in __all__:
            raise AttributeError(f"module 'tilework' has no attribute {name!r}")
        package = "tilework.language" if name == "LanguageModel" else "tilework.api"
        globals()[name] = found = getattr(importlib.import_module(package), name)
        return found

    def __dir__() -> list[str]:
        return __all__
