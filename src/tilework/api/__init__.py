"""The public functions, `Tensor` and `Model`. `tilework.__all__` says which names are public."""

# ruff: noqa: F401
from tilework.api.activations import (
    batch_normalization,
    elu,
    gelu,
    hard_sigmoid,
    hard_swish,
    layer_normalization,
    leaky_relu,
    log_softmax,
    relu,
    rms_normalization,
    sigmoid,
    softmax,
    softplus,
    swish,
)
from tilework.api.arithmetic import (
    abs,
    add,
    ceil,
    clip,
    cos,
    divide,
    erf,
    exp,
    floor,
    log,
    maximum,
    minimum,
    multiply,
    power,
    round,
    sin,
    sqrt,
    subtract,
    tanh,
    where,
)
from tilework.api.camera import crop_and_resize, warp_affine, warp_perspective, yuv_to_rgb
from tilework.api.creation import devices, full, tensor
from tilework.api.custom import custom_operator
from tilework.api.images import average_pool, im2col, max_pool, resize
from tilework.api.indexing import take, take_along_axis
from tilework.api.linear import conv2d, conv_transpose, fully_connected, matmul, matmul_integer
from tilework.api.making import compile, infer, load
from tilework.api.model import Model
from tilework.api.movement import (
    broadcast_to,
    concatenate,
    expand_dims,
    pad,
    reshape,
    split,
    squeeze,
    stack,
    transpose,
)
from tilework.api.quantization import dequantize, quantize, requantize
from tilework.api.reductions import (
    argmax,
    argmin,
    cumprod,
    cumsum,
    max,
    mean,
    min,
    prod,
    sum,
    sum_square,
)
from tilework.api.selection import nms, top_k
from tilework.api.tensors import Tensor
from tilework.backends.device import Device
from tilework.core.errors import DeviceError, Error, InputError, ModelError, UnsupportedError
from tilework.core.spec import Quant, Spec
