"""Runs chosen points of a kernel family's parameter space, beside the NumPy reference."""

import dataclasses
import itertools
from functools import partial

import numpy as np
import pytest

from support.drivers import held
from support.operators import assert_close, assert_equal, random_array
from tilework.backends.common import KEPT_PROGRAMS
from tilework.core.spec import Form
from tilework.graph.evaluate import evaluate
from tilework.graph.fused import Fused
from tilework.graph.graph import Graph
from tilework.graph.passes import lower
from tilework.graph.value import placeholder
from tilework.kernels.catalogue import family_of
from tilework.runtime.executable import Executable
from tilework.runtime.planning import assemble
from tilework.runtime.routines import Routine, compile_routines
from tilework.runtime.workspace import Workspace

# NVIDIA's OpenCL reports groups of 1,024 work-items, and allows a kernel only so many.
_SURE_GROUP = 256


class Case:
    """`function` of random operands, each given as `(shape, dtype)`. It must be one step."""

    def __init__(self, device, function, *operands, precision="fp32"):
        rng = np.random.default_rng(0)
        self.device = device
        self.arrays = [random_array(rng, *operand) for operand in operands]
        inputs = tuple(placeholder(Form(array.shape, array.dtype)) for array in self.arrays)
        self._graph = Graph(inputs, (function(*inputs),))
        # Every device is given every kind of step, also those that would not pay on it.
        kept = device.capabilities.features & {"double"}
        has_halves = precision == "fp16" or any(x.dtype == "float16" for x in self.arrays)
        fusing = dataclasses.replace(
            device.capabilities,
            fast_local_memory=True,
            registers=255,
            # A processor would widen halves in a step of their own.
            serial_groups=device.capabilities.serial_groups and not has_halves,
            features=kept,
            matrix_shapes=(),
        )
        self._lowered = lower(self._graph, fusing, precision)
        (self.step,) = (x for x in self._lowered.graph.nodes() if isinstance(x.op, Fused))
        self.family = family_of(self.step.op, device.capabilities)

    def check(self, choices):
        (want,) = evaluate(
            self._graph.outputs, dict(zip(self._graph.inputs, self.arrays, strict=True))
        )
        choices = list(choices)
        assert choices
        # A driver holds megabytes for each program that is in use.
        for first in range(0, len(choices), KEPT_PROGRAMS):
            self._check(choices[first : first + KEPT_PROGRAMS], want)

    def _check(self, choices, want):
        routines = [Routine(self.step, self.family, choice) for choice in choices]
        # GLSL reserves such names, and only some compilers object.
        assert not any("__" in y.kernel.text.code for x in routines for y in x.calls)
        with held(self.device):
            routines = self._compiled(routines)
            for routine in routines:
                # Fresh memory, so that no candidate inherits the answer of the one before.
                plan = assemble(self._lowered, [routine], self.device.capabilities)
                bound = Executable(Workspace(self.device), plan, routine.programs)
                spoiled = np.full(want.nbytes, 0x7B, np.uint8)
                bound.with_inputs(self.arrays, (), partial(bound.write, plan.outputs[0], spoiled))
                (got,) = bound.run(self.arrays, (), False)
                try:
                    if want.dtype.kind == "f":
                        assert_close(got, want, want.dtype)
                    else:
                        assert_equal(got, want)
                except AssertionError as error:
                    raise AssertionError(f"{routine.choice} is wrong: {error}") from None

    def _compiled(self, routines):
        """A kernel's largest group can be below its device's, and only its compiler tells."""
        built = []
        for routine, failure in zip(routines, compile_routines(self.device, routines), strict=True):
            if failure is None:
                built.append(routine)
            elif routine.choice.group_size <= _SURE_GROUP or "groups can have" not in str(failure):
                raise failure
        if not built:
            pytest.skip("the driver takes none of these kernels in such large groups")
        return built


def covering(choices, rng, most):
    """Up to `most` choices that between them have as many of each parameter's values as can be."""
    pool = [choices[i] for i in rng.permutation(len(choices))]
    chosen, seen = [], set()
    while pool and len(chosen) < most:
        chosen.append(max(pool, key=lambda choice: len(set(enumerate(choice)) - seen)))
        pool.remove(chosen[-1])
        seen.update(enumerate(chosen[-1]))
    return chosen


def spanning(choices, rng, together):
    """A few choices that between them have every `together` values that any choice has at once."""
    pool = [choices[i] for i in rng.permutation(len(choices))]
    unseen = {x: set(itertools.combinations(enumerate(x), together)) for x in pool}
    chosen = []
    while new := unseen[best := max(pool, key=lambda choice: len(unseen[choice]))]:
        chosen.append(best)
        unseen = {choice: values - new for choice, values in unseen.items()}
    return chosen
