"""Maps whose lanes are whole pixels, and the reads that serve them, against NumPy."""

import numpy as np
import pytest
from support.candidates import Case
from support.steps import weights

from tilework.graph import build as g
from tilework.graph.value import apply
from tilework.kernels.map import family
from tilework.ops.movement import Sample

slow = pytest.mark.slow
F32, U8 = "float32", "uint8"


def mirrored(x):
    return g.slice_axis(g.slice_axis(x, 1, None, None, -1), 2, None, None, -1)


def doubled(x):
    height, width, channels = x.shape
    pairs = g.broadcast_to(g.expand_dims(x, 2), (height, width, 2, channels))
    return g.reshape(pairs, (height, 2 * width, channels)) + 1


def columns(x):
    """The indices pass both ends, so the tensor's very last pixel is read."""
    return g.take_clamped(x, g.constant(np.arange(-2, 38) * 7 % 41 - 3, "int32"), 1)


def masked_samples(pixels, numbers):
    """Some vectors lie wholly outside the mask, some inside, and some across its edge."""
    numbers = g.broadcast_to(g.convert(numbers, "int32"), (4, 48, 3))
    mask = g.constant((np.arange(48) > 20)[:, None] & (np.arange(4) > 0)[:, None, None])
    return g.where(mask, apply(Sample(0), pixels, numbers), weights((3,), U8))


STEPS = {
    "mirrored": (mirrored, ((4, 37, 3), U8)),
    "doubled": (doubled, ((4, 18, 3), "int8")),
    "columns": (columns, ((8, 32, 3), "int8")),
    "samples": (masked_samples, ((256, 3), U8), ((4, 48, 1), U8)),
}
SLOW_STEPS = {
    "normalized": (lambda x: g.convert(x, F32) * weights((3,)), ((5, 40, 3), U8)),
    "channels last": (lambda x: g.transpose(x, (1, 2, 0)), ((3, 4, 35), "float16")),
    "padded": (lambda x: g.pad(x, ((1, 0), (2, 3), (0, 1)), 7), ((3, 32, 2), U8)),
    "padded to words": (lambda x: g.pad(x, ((0, 0),) * 3 + ((0, 1),), 7), ((3, 20, 1, 3), U8)),
    "joined": (lambda x: g.concat([x, mirrored(x)], 2), ((3, 20, 2), U8)),
    "swapped pairs": (mirrored, ((3, 48, 2), F32)),
    "columns of pairs": (columns, ((8, 32, 2), U8)),
    "columns of words": (columns, ((8, 32, 4), U8)),
    "grey columns": (columns, ((8, 32, 1), U8)),
    "float columns": (columns, ((8, 32, 3), F32)),
    "part of each pixel": (lambda x: columns(g.slice_axis(x, 2, 1, 4)), ((8, 32, 4), U8)),
}


@pytest.mark.parametrize("name", [*STEPS, *(pytest.param(x, marks=slow) for x in SLOW_STEPS)])
def test_pixels(device, monkeypatch, name):
    for least in ("_MANY_LEVELS", "_FILLS_A_UNIT"):
        monkeypatch.setattr(family, least, 1)
    case = Case(device, *(STEPS | SLOW_STEPS)[name])
    choice = case.family.default()
    assert choice.by_pixels or name in SLOW_STEPS
    case.check([choice])


@pytest.mark.parametrize("dtype", [U8, pytest.param(F32, marks=slow)])
@pytest.mark.parametrize("step", [3, *(pytest.param(n, marks=slow) for n in (2, 4, -2))])
def test_every_few_elements(device, step, dtype):
    case = Case(device, lambda x: g.slice_axis(x, 1, None, None, step), ((2, 384), dtype))
    case.check([case.family.default()])
