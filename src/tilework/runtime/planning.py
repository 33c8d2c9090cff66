"""From a traced graph to a plan. It takes a device's capabilities, and no device."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from tilework.core.capabilities import MAX_INDEX, Capabilities
from tilework.core.errors import CrowdedError, DeviceError, OverloadedError
from tilework.core.guards import LARGEST, Guards, Scope
from tilework.core.symbols import expression_of, hint, is_open, reopened
from tilework.graph.fused import Fused, behind_reshapes, overwritten_by
from tilework.graph.graph import Graph
from tilework.graph.parts.steps import OpenSizeError, Parted, in_parts
from tilework.graph.passes import Lowered, lower
from tilework.graph.specialization import specialized
from tilework.graph.value import Value
from tilework.kernels.work import operations
from tilework.ops.base import Host
from tilework.ops.growth import Overwrite
from tilework.ops.movement import Reshape
from tilework.ops.reduction import Reduce
from tilework.runtime.arena import Life, lay_out
from tilework.runtime.chains import chained
from tilework.runtime.plan import KernelCall, Plan, Step, Tensor
from tilework.runtime.resident import check_fits, padded
from tilework.runtime.routines import Routine, RoutineCache
from tilework.runtime.watchdog import flushes

# On a wide GPU the best schedule depends on how much work there is to share out.
_WIDE_SPREAD = 8
# Up to this length, a cache makes no difference to a step that adds a few rows to it.
_SHORT_CACHE = 512
# No kernel pads a tensor by more than this many doublings.
_MOST_HALVINGS = 6


class Traced(NamedTuple):
    """A graph, what its trace assumed, and the sizes of the call that was traced."""

    graph: Graph
    guards: Guards = Guards()
    sizes: Sequence[int] = ()


class Planned(NamedTuple):
    plan: Plan
    #: Where the steps that run on the device came from, for verifying and tuning them.
    routines: list[Routine]


def make_plan(
    traced: Traced,
    cache: RoutineCache,
    precision: str = "fp32",
    wide: frozenset[str] = frozenset(),
    accepted: Callable[[list[Routine]], list[Routine]] = list,
    carries: bool = True,
) -> Planned:
    """`accepted` may put other routines in the place of those that a driver will not compile."""
    graph, guards, sizes = traced
    scope, take = reopened(list(sizes), _narrowed(traced, cache))
    lowered = lower(specialized(graph, take), cache.capabilities, precision, wide, carries)
    nodes = lowered.graph.nodes()
    fixed = Scope(sizes).guards()
    if guards != fixed and any(isinstance(x.op, Host) and not x.op.takes_any_size for x in nodes):
        return make_plan(Traced(graph, fixed, sizes), cache, precision, wide, accepted)
    try:
        (lowered, wholes), routines = _fitted(lowered, cache)
        routines = accepted(chained(routines, cache.capabilities))
    except OpenSizeError:
        return make_plan(Traced(graph, fixed, sizes), cache, precision, wide, accepted)
    except OverloadedError:
        return make_plan(traced, cache, precision, wide, accepted, carries=False)
    plan = assemble(lowered, routines, cache.capabilities, scope)
    return Planned(replace(plan, wholes=wholes), routines)


def _fitted(lowered: Lowered, cache: RoutineCache) -> tuple[Parted, list[Routine]]:
    """Kernels pad tensors, and copy several into one buffer, so parts may have to be smaller."""
    device, limit = cache.capabilities, cache.capabilities.max_buffer_bytes
    for halvings in range(_MOST_HALVINGS):
        with suppress(CrowdedError):
            parted = in_parts(lowered, device, limit >> halvings)
            routines = _routines(parted.lowered, cache)
            tensors = (x for routine in routines for call in routine.calls for x in call.tensors)
            if all(hint(x.form.nbytes) <= limit for x in tensors):
                return parted, routines
    parted = in_parts(lowered, device, limit >> _MOST_HALVINGS)
    return parted, _routines(parted.lowered, cache)


def _routines(lowered: Lowered, cache: RoutineCache) -> list[Routine]:
    for value in (*lowered.graph.inputs, *lowered.graph.nodes()):
        check_fits(value.form, cache.capabilities)
        if isinstance(value.op, Fused):
            _check_indices(value.op)
    routines = []
    for on_device, stretch in groupby(_steps(lowered), lambda node: isinstance(node.op, Fused)):
        if on_device:
            *others, last = cache.routines(list(stretch))
            routines += [*others, last.concluding()]
    return routines


def assemble(
    lowered: Lowered,
    routines: Sequence[Routine],
    capabilities: Capabilities,
    scope: Scope | None = None,
) -> Plan:
    """Numbers the tensors, lays them out, and closes the scope of their sizes."""
    graph, refusals = lowered
    numbers: dict[Value | bytes, int] = {}
    stored: list[Value] = []

    def number(value: Value) -> int:
        if (buffer := overwritten_by(value)) is not None:
            value = buffer
        if (key := value.digest or value) not in numbers:
            check_fits(value.form, capabilities)
            numbers[key] = len(stored)
            stored.append(value)
        return numbers[key]

    def tensor(value: Value) -> Tensor:
        shape = tuple(map(expression_of, value.shape))
        return Tensor(number(behind_reshapes(value)), shape, value.dtype)

    def step(node: Value) -> Step:
        reads = tuple(x if x.is_constant else tensor(x) for x in node.inputs)
        if isinstance(node.op, Host):
            return Step(node.layers, reads, tensor(node), host=node.op)
        routine = by_node[node]
        calls = tuple(
            KernelCall(
                kernel.text,
                expression_of(kernel.groups),
                tuple(map(expression_of, kernel.arguments)),
                tuple(map(number, tensors)),
                next(marks),
                chain,
            )
            for kernel, tensors, _, chain in routine.calls
        )
        work = expression_of(operations(routine.family.step))
        return Step(node.layers, reads, tensor(node), calls, operations=work)

    by_node = {routine.step: routine for routine in routines}
    marks = iter(flushes([call.time for routine in routines for call in routine.calls]))
    inputs = tuple(map(tensor, graph.inputs))
    steps = tuple(map(step, _steps(lowered)))
    results, count = tuple(map(tensor, graph.outputs)), len(graph.outputs) - len(refusals)
    weights = {i: value for i, value in enumerate(stored) if value.is_constant}
    elsewhere = {*weights, *(x.number for x in (*inputs, *results))}
    lives = {x: life for x, life in _lives(steps).items() if x not in elsewhere}
    scope = scope or Scope()
    scope.is_closed = True
    return Plan(
        scope.guards(),
        inputs,
        steps,
        results[:count],
        tuple(zip(results[count:], refusals, strict=True)),
        tuple(expression_of(value.form.nbytes) for value in stored),
        weights,
        lay_out(lives, [padded(hint(value.form.nbytes)) for value in stored]),
        wholes={},
    )


def _steps(lowered: Lowered) -> list[Value]:
    nodes = lowered.graph.nodes()
    return [x for x in nodes if isinstance(x.op, Host) or (isinstance(x.op, Fused) and x.size)]


def _lives(steps: Sequence[Step]) -> dict[int, Life]:
    uses: list[Sequence[int]] = []
    for step in steps:
        if step.host:
            uses.append([x.number for x in (*step.reads, step.result) if isinstance(x, Tensor)])
        uses += [call.buffers for call in step.calls]
    lives: dict[int, Life] = {}
    for moment, tensors in enumerate(uses):
        for tensor in tensors:
            lives[tensor] = Life(lives[tensor].first if tensor in lives else moment, moment)
    return lives


def _narrowed(traced: Traced, cache: RoutineCache) -> Guards:
    """Keeps a plan to the sizes that its schedules were chosen for, where that matters."""
    (graph, guards, sizes), device = traced, cache.capabilities
    if all(lowest == highest for lowest, highest in guards.ranges):
        return guards
    if cache.has_tuned_choices():
        # Choices are stored by the number of bits in each size.
        spans = [(1 << size.bit_length() >> 1, (1 << size.bit_length()) - 1) for size in sizes]
    elif device.is_wide:
        rows = [x.inputs[1] for x in graph.outputs if isinstance(x.op, Overwrite)]
        short = _SHORT_CACHE if rows and not any(is_open(x.size) for x in rows) else 0
        spans = [
            (0, short)
            if size < short
            else (size // _WIDE_SPREAD, min(size * _WIDE_SPREAD, LARGEST))
            for size in sizes
        ]
    else:
        return guards
    ranges = (
        (lowest, highest) if lowest == highest else (max(lowest, low), min(highest, high))
        for (lowest, highest), (low, high) in zip(guards.ranges, spans, strict=True)
    )
    return Guards(tuple(ranges), guards.conditions)


def _check_indices(step: Fused) -> None:
    """A value that is never stored may be larger than any buffer, if no index runs through it."""
    for value in step.nodes:
        reaches = value.shape
        if isinstance(value.op, Reshape):
            reaches = (value.size,)
        elif isinstance(value.op, Reduce):
            reaches = (value.inputs[0].size // max(value.size, 1),)
        if any(reach > MAX_INDEX for reach in reaches):
            raise DeviceError(f"{value.op.name} spans more elements than 32-bit indices can reach")
