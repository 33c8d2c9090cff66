"""Keeps every kernel within what one kernel may have, by measuring what was generated.

Fusion only estimates what a step will bind: a family may add copies and partial results. Every
routine is built here, so a step that turns out too large is computed in parts.
"""

from functools import partial
from typing import NamedTuple

from tilework.core.capabilities import MAX_INDEX, Capabilities
from tilework.core.errors import CrowdedError, DeviceError, OverloadedError
from tilework.core.kernel import KernelText
from tilework.graph.fused import Fused
from tilework.graph.value import Value, ancestry
from tilework.kernels import splitting
from tilework.kernels.catalogue import family_of
from tilework.kernels.codegen.launch import Kernel
from tilework.kernels.family import Choice, Family
from tilework.kernels.size import code_size
from tilework.kernels.work import with_work

#: GLSL ES 3.1 promises 512 components of uniforms, and a driver may take some for its own.
MAX_ARGUMENTS = 448


class Bounded(NamedTuple):
    #: The choice that was asked for, or the one that took its place.
    choice: Choice
    launches: Value


def bounded(family: Family, choice: Choice) -> Bounded:
    """Builds a choice. If that is too much code, the best one that unrolls less takes its place."""
    while True:
        try:
            launches = with_work(family.build(choice), family.step, family.capabilities)
        except DeviceError:
            # Its scratch has more elements than an argument can count.
            if (parts := splitting.with_less_scratch(family.step, family.capabilities)) is None:
                raise
            return Bounded(choice, _built(parts, family, None))
        if (parts := _with_fewer_bindings(family, launches)) is not None:
            return Bounded(choice, _built(parts, family, choice))
        texts = _texts(launches)
        most = family.capabilities.max_code
        is_long = any(code_size(x) > most or len(x.arguments) > MAX_ARGUMENTS for x in texts)
        is_long = is_long or any(
            x.local_bytes > family.capabilities.local_memory_bytes for x in texts
        )
        if not (is_long or _lacks_scratch(launches, family.capabilities)):
            return Bounded(choice, launches)
        limit = family.unrolled(choice)
        plain = (x for x in family.space() if not family.is_for_tuner(x))
        smaller = [x for x in plain if family.unrolled(x) < limit]
        if not smaller:
            if is_long:
                parts = splitting.with_less_code(family.step)
            else:
                parts = splitting.with_less_scratch(family.step, family.capabilities)
            return Bounded(choice, launches if parts is None else _built(parts, family, None))
        choice = min(smaller, key=family.concrete.cost)


def largest_kernel(launches: Value) -> int:
    return max(map(code_size, _texts(launches)))


def _texts(launches: Value) -> list[KernelText]:
    return [node.op.text for node in _tensors(launches) if isinstance(node.op, Kernel)]


def _tensors(launches: Value) -> list[Value]:
    return ancestry([launches], lambda value: value.is_constant)


def _lacks_scratch(launches: Value, device: Capabilities) -> bool:
    """Whether no buffer holds what one launch leaves for the next, such as a padded copy."""
    between = (x for x in _tensors(launches)[:-1] if isinstance(x.op, Kernel))
    return any(x.form.nbytes > device.max_buffer_bytes or x.size > MAX_INDEX for x in between)


def _with_fewer_bindings(family: Family, launches: Value) -> Value | None:
    """The step in parts, if a launch binds too many buffers, or too many constants in one."""
    most_bytes = min(family.capabilities.max_buffer_bytes, MAX_INDEX)
    excess = max(len(text.buffers) for text in _texts(launches)) - family.capabilities.max_buffers
    if excess > 0:
        parts = splitting.with_fewer_buffers(family.step, excess, most_bytes)
        if parts is None:
            raise CrowdedError(
                f"the operands of {family.step.root.op.name} exceed the device's buffers"
            )
        return parts
    packs = (x for x in _tensors(launches) if x.is_constant and len(x.inputs) > 1)
    if any(pack.form.nbytes > most_bytes for pack in packs):
        return splitting.with_a_constant_apart(family.step)
    return None


def _built(parts: Value, whole: Family, choice: Choice | None) -> Value:
    """A part of the same family as the whole keeps its `choice`, so that it can be tuned."""
    if whole.step.appends and whole.step.anchors:
        raise OverloadedError("one kernel cannot both attend and append to these caches")
    return splitting.launches_of(parts, partial(_built_part, whole, choice))


def _built_part(whole: Family, choice: Choice | None, step: Fused) -> Value:
    family = family_of(step, whole.capabilities)
    if choice is None or type(family) is not type(whole) or choice not in family.space():
        choice = family.default()
    return bounded(family, choice).launches
