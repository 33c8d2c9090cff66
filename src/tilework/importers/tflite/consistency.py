"""What a node says twice must agree, since its builder goes by only one of the two.

Each rule is one that LiteRT enforces too. Where LiteRT copies codes from one quantization to
another without a word, as `RESHAPE` does, its codes are the answer.
"""

import numpy as np
import tflite

from tilework.core.errors import ModelError
from tilework.importers.tflite.model import Node, Tensor

# The option that counts an operator's inputs or its outputs.
_COUNTS = {
    "PACK": ("values_count", "inputs"),
    "UNPACK": ("num", "outputs"),
    "SPLIT": ("num_splits", "outputs"),
    "SPLIT_V": ("num_splits", "outputs"),
}
# The option that gives the type of an operator's last output.
_INDEX_TYPES = {
    "ARG_MAX": "output_type",
    "ARG_MIN": "output_type",
    "SHAPE": "out_type",
    "UNIQUE": "idx_out_type",
}
# The inputs whose codes pass into the outputs as they are.
_FIRST, _FILL, _ALL = np.s_[:1], np.s_[2:], np.s_[:]
_COPIED = {
    **dict.fromkeys(("EXPAND_DIMS", "MIRROR_PAD", "UNPACK", "REDUCE_MAX", "REDUCE_MIN"), _FIRST),
    **dict.fromkeys(("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND"), _FIRST),
    **dict.fromkeys(("PAD", "PADV2"), _FILL),
    "PACK": _ALL,
}
# The scale and the zero point that an operator's arithmetic gives its output.
_FIXED = {
    ("SOFTMAX", "int8"): (1 / 256, -128),
    ("LOGISTIC", "int16"): (2**-15, 0),
    ("TANH", "int16"): (2**-15, 0),
    ("LOG_SOFTMAX", "int8"): (1 / 16, 127),
    ("LOG_SOFTMAX", "uint8"): (1 / 16, 255),
    ("L2_NORMALIZATION", "int8"): (1 / 128, 0),
    ("L2_NORMALIZATION", "uint8"): (1 / 128, 128),
}
_FIXED_TOLERANCE = 1e-3


def check(node: Node) -> None:
    _check_restated_options(node)
    _check_copied_codes(node)
    _check_fixed_quantization(node)


def check_symmetric(*tensors: Tensor | None) -> None:
    """For operands whose zero point the format fixes at 0, and LiteRT's arithmetic leaves out."""
    for tensor in filter(None, tensors):
        if tensor.zero_points.any():
            raise ModelError(f"the zero point of the tensor {tensor} must be 0")


def _check_restated_options(node: Node) -> None:
    """An option that is 0 was left out."""
    if node.operator in _COUNTS:
        option, side = _COUNTS[node.operator]
        stated, count = getattr(node.options, option), len(getattr(node, side))
        if stated and stated != count:
            raise ModelError(f"its {option} is {stated}, but it has {count} {side}")
    if node.operator in _INDEX_TYPES:
        option, output = _INDEX_TYPES[node.operator], node.outputs[-1]
        stated = getattr(node.options, option)
        if stated and stated != getattr(tflite.TensorType, output.type.upper()):
            raise ModelError(f"its {option} is not that of the tensor {output}, {output.type}")


def _check_copied_codes(node: Node) -> None:
    if node.operator not in _COPIED:
        return
    tensors = filter(None, (*node.inputs[_COPIED[node.operator]], *node.outputs))
    coded = [tensor for tensor in tensors if _has_one_scale(tensor)]
    for tensor in coded[1:]:
        if tensor.quant != coded[0].quant:
            raise ModelError(f"the tensors {coded[0]} and {tensor} differ in scale or zero point")


def _check_fixed_quantization(node: Node) -> None:
    for output in filter(_has_one_scale, node.outputs):
        if (node.operator, output.type) in _FIXED:
            scale, zero = _FIXED[node.operator, output.type]
            if output.zero != zero or abs(output.step / scale - 1) > _FIXED_TOLERANCE:
                raise ModelError(f"its output must have the scale {scale} and zero point {zero}")


def _has_one_scale(tensor: Tensor) -> bool:
    is_code = tensor.type in ("int8", "uint8", "int16")
    return is_code and tensor.is_quantized and tensor.scales.size == 1
