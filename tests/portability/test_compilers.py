"""Default kernels against Mesa's compilers for Mali, Adreno and the Raspberry Pi."""

import importlib
import os
from pathlib import Path

import numpy as np
import pytest
from support.environment import program
from support.generated import routines
from support.steps import STEPS

from tilework.backends.targets import target
from tilework.core.spec import Form
from tilework.graph.graph import Graph
from tilework.graph.value import placeholder
from tilework.runtime.routines import source_of

pytestmark = pytest.mark.slow

SAMPLE = [
    *("conv", "conv photo", "conv halves", "conv bytes", "matmul", "matmul few rows"),
    *("depthwise", "depthwise bytes", "attention", "layer norm", "pool", "sum columns"),
    *("blocks", "blocks by vector", "gated blocks"),
]


@pytest.fixture
def compilers(monkeypatch):
    if "TILEWORK_MESA" not in os.environ:
        program("apt-get"), program("qemu-aarch64")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("compilers")


def kernels(family, name, choose=None):
    (capabilities, dialect), (function, *operands) = target(family), STEPS[name]
    inputs = tuple(placeholder(Form(shape, np.dtype(dtype))) for shape, dtype in operands)
    for routine in routines(Graph(inputs, (function(*inputs),)), capabilities):
        if choose:
            routine = type(routine)(routine.step, routine.family, choose(routine.family))
        for call in routine.calls:
            yield call.kernel.name, source_of(dialect, call.kernel.text).text


def test_defaults_fit_and_a_desktop_tile_does_not(compilers):
    for family in compilers.mesa.TARGETS:
        named = [kernel for name in SAMPLE for kernel in kernels(family, name)]
        found = list(compilers.statistics(family, named))
        assert not compilers.faults(found), family
        assert any(x.share for _, x in found) == (family == "mali-g610")

    def too_large(family):
        return next(x for x in family.choices() if x.schedule == "registers" and x.sums == 32)

    ((_, found),) = compilers.statistics("mali-g610", kernels("mali-g610", "conv", too_large))
    assert found.spills and found.fills
