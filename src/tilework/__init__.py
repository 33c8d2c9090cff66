"""Neural networks and tensor operators on any OpenCL, OpenGL ES or Vulkan GPU."""

# ruff: noqa: F403, F405
import importlib
from typing import TYPE_CHECKING

__all__ = [
    "Device",
    "DeviceError",
    "Error",
    "InferenceSession",
    "InputError",
    "Interpreter",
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
    "crop_and_resize",
    "cumprod",
    "cumsum",
    "custom_operator",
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
    "warp_affine",
    "warp_perspective",
    "where",
    "yuv_to_rgb",
]

if TYPE_CHECKING:
    import tilework.api.onnx_backend as onnx_backend
    from tilework.api import *
    from tilework.api.interpreter import Interpreter
    from tilework.api.session import InferenceSession
    from tilework.language import LanguageModel
else:
    # These import a format's own packages, which other programs are spared.
    _APART = {
        "InferenceSession": "tilework.api.session",
        "Interpreter": "tilework.api.interpreter",
        "LanguageModel": "tilework.language",
    }

    def __getattr__(name: str) -> object:
        """Loads the library on first use, so that the command line starts at once."""
        if name == "onnx_backend":
            return importlib.import_module("tilework.api.onnx_backend")
        if name not in __all__:
            raise AttributeError(f"module 'tilework' has no attribute {name!r}")
        package = _APART.get(name, "tilework.api")
        globals()[name] = found = getattr(importlib.import_module(package), name)
        return found

    def __dir__() -> list[str]:
        return __all__
