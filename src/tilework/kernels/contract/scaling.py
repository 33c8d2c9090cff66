"""Keeps sums of halves clear of the denormals, which are coarse and which some GPUs flush."""

import numpy as np

from tilework.core.types import FLOAT16, FLOAT32, UINT32
from tilework.graph import build as g
from tilework.graph.fused import Fused, narrowed
from tilework.graph.graph import substitute
from tilework.graph.value import apply, at_run_time
from tilework.ops.contraction import Conv
from tilework.ops.elementwise import Convert

_EXPONENT_BITS = np.uint32(0x7F800000)


def with_scaled_weights(step: Fused) -> Fused:
    """Each column's weights are doubled until the largest is at least 1. The epilogue undoes that.

    Products are then about as large as the activations, which are known to suit halves.
    """
    (anchor,) = step.anchors
    x, weights = anchor.inputs[0], g.convert(narrowed(anchor.inputs[1]), FLOAT32)
    is_conv = isinstance(anchor.op, Conv)
    peaks = g.reduce(
        "max", g.elementwise("abs", weights), (1, 2, 3) if is_conv else -2, keepdims=True
    )
    bits = g.bitcast(g.clip(peaks, 2.0**-24, 1), UINT32)
    units = g.bitcast(bits & _EXPONENT_BITS, FLOAT32)
    scaled = at_run_time(Convert(FLOAT32), g.convert(weights / units, FLOAT16))
    total = apply(anchor.op, x, scaled) * (g.reshape(units, (-1,)) if is_conv else units)
    return Fused(step.parameters, substitute(step.root, {anchor: total}), step.is_watched)
