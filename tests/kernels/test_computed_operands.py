"""Functions of values in registers, which a compiler treats unlike those that it has just read."""

import sys

import numpy as np
import pytest
from support.candidates import Case
from support.commands import execute
from support.environment import open_device

from tilework.graph import build as g
from tilework.ops.elementwise import FUNCTIONS

FLOAT_FUNCTIONS = [name for name, function in FUNCTIONS.items() if "float32" in function.accepts]


@pytest.mark.parametrize(
    "name", [x if x == "tanh" else pytest.param(x, marks=pytest.mark.slow) for x in FLOAT_FUNCTIONS]
)
def test_a_function_of_sums(any_device, name):
    reference = FUNCTIONS[name].reference
    count = getattr(reference, "nin", None) or reference.__code__.co_argcount

    def function(x, y):
        return g.elementwise(name, *[x + y, x - y, x * y][:count])

    with np.errstate(all="ignore"):
        case = Case(any_device, function, *[((64,), "float32")] * 2)
        case.check({choice.lanes: choice for choice in case.family.choices()[::-1]}.values())


@pytest.mark.slow
def test_the_same_with_all_of_the_processors_instructions():
    """As when an application has started Mesa first. Mesa ignores a level that it does not know."""
    variables = {
        "GALLIUM_OVERRIDE_CPU_CAPS": "all",
        "MESA_SHADER_CACHE_DISABLE": "true",
        "TILEWORK_TEST_DEVICES": open_device("gles").id,
    }
    tests = f"{__file__}::test_a_function_of_sums"
    execute(sys.executable, "-m", "pytest", tests, "-k", "tanh or sinh", **variables)
