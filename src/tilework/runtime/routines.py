"""A step as the launches that compute it."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilework.backends.device import Driver, Program
from tilework.core.errors import DeviceError
from tilework.core.kernel import Dialect, KernelSource, KernelText
from tilework.graph.fused import Fused, behind_reshapes
from tilework.graph.value import Value, ancestry
from tilework.kernels.codegen.signature import Kernel
from tilework.kernels.family import Choice, Family
from tilework.ops.contraction import Contraction, Conv

_RETRIES = 8


@dataclass
class Call:
    """One launch, with the tensor behind each of its buffers. The last is written."""

    kernel: Kernel
    tensors: tuple[Value, ...]


class Routine:
    """`step` is a node of a lowered graph, and `family` is that of its operator."""

    def __init__(self, step: Value, family: Family, choice: Choice) -> None:
        self.step, self.family, self.choice = step, family, choice
        last = family.build(choice)
        given = map(behind_reshapes, step.inputs)
        tensors = {**dict(zip(family.step.parameters, given, strict=True)), last: step}
        self.calls = [
            Call(node.op, tuple(tensors.get(x, x) for x in (*node.inputs, node)))
            for node in ancestry([last], lambda value: value.is_constant)
            if isinstance(node.op, Kernel)
        ]
        self.programs: list[Program] = []

    @property
    def name(self) -> str:
        return "+".join(call.kernel.name for call in self.calls)


def compile_routines(driver: Driver, routines: Sequence[Routine]) -> list[DeviceError | None]:
    """Builds all their kernels side by side, and gives each routine's first failure."""
    texts = [call.kernel.text for routine in routines for call in routine.calls]
    built = iter(driver.compile([_source(driver.dialect, text) for text in texts]))
    failures = []
    for routine in routines:
        results = [next(built) for _ in routine.calls]
        routine.programs = [result for result in results if isinstance(result, Program)]
        failures.append(next((x for x in results if isinstance(x, DeviceError)), None))
    return failures


def working_routines(driver: Driver, routines: Sequence[Routine]) -> list[Routine]:
    """Compiled. Where a driver refuses a kernel, as for its registers, smaller groups follow."""
    return [
        routine if failure is None else _substitute(driver, routine, failure)
        for routine, failure in zip(routines, compile_routines(driver, routines), strict=True)
    ]


def operations(step: Fused) -> int:
    """Multiplications plus additions in a step's loops."""
    total = 0
    for anchor in step.anchors:
        if isinstance(anchor.op, Conv):
            total += 2 * anchor.size * math.prod(anchor.inputs[1].shape[1:])
        elif isinstance(anchor.op, Contraction):
            total += 2 * anchor.size * anchor.inputs[0].shape[-1]
        else:
            total += anchor.inputs[0].size * (1 + (anchor.inputs[0].op.name == "multiply"))
    return total


def _substitute(driver: Driver, refused: Routine, failure: DeviceError) -> Routine:
    others = [choice for choice in refused.family.choices() if choice != refused.choice]
    others.sort(key=lambda choice: choice.group_size >= refused.choice.group_size)
    for choice in others[:_RETRIES]:
        routine = Routine(refused.step, refused.family, choice)
        if compile_routines(driver, [routine]) == [None]:
            return routine
    raise failure


@functools.lru_cache(1024)
def _source(dialect: Dialect, text: KernelText) -> KernelSource:
    return KernelSource(text.name, dialect.source(text), text.group_size)
