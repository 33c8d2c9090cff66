"""Generates a graph's kernels with no device, and follows their work-items on the host."""

import dataclasses
import math

from support.interpreter import Stored, WorkItem
from support.pretend import PROFILES, local_bytes
from tilework.backends.common import fold_grid
from tilework.core.capabilities import MAX_GRID_GROUPS, MAX_LOOP_ITERATIONS
from tilework.graph.fused import Fused
from tilework.graph.passes import lower
from tilework.kernels.catalogue import family_of
from tilework.ops import movement
from tilework.ops.base import Input
from tilework.runtime.resident import check_fits, padded
from tilework.runtime.routines import Routine

# GLSL ES 3.1 promises a compute shader this many components of uniforms.
_MOST_ARGUMENTS = 512


def roomy(profile):
    """With buffers that hold any tensor."""
    return dataclasses.replace(PROFILES[profile], max_buffer_bytes=1 << 35, int64=True)


def routines(graph, capabilities, precision="fp32", rng=None):
    """With the default schedules, or with an `rng` any."""
    for step in lower(graph, capabilities, precision).graph.nodes():
        if isinstance(step.op, Fused):
            family = family_of(step.op, capabilities)
            space = [family.default()] if rng is None else list(family.space())
            yield Routine(step, family, space[rng.integers(len(space)) if rng else 0])


def check_limits(routine):
    limits = routine.family.capabilities
    for call in routine.calls:
        text = call.kernel.text
        assert len(text.buffers) <= routine.family.capabilities.max_buffers, text.name
        assert len(text.arguments) <= _MOST_ARGUMENTS, text.name
        assert local_bytes(text) <= limits.local_memory_bytes, text.name
        assert text.group_size <= limits.max_group_size, text.name
        assert max(fold_grid(call.kernel.groups)) <= MAX_GRID_GROUPS, text.name
        for tensor in call.tensors:
            check_fits(tensor.form, limits)


def work_items(call, rng, count, **options):
    """The first, the last, the last that a folded grid adds, and `count` others."""
    kernel, size = call.kernel, call.kernel.text.group_size
    buffers = zip(kernel.text.buffers, call.tensors, strict=True)
    sizes = {name: padded(tensor.form.nbytes) for name, tensor in buffers}
    places = [(0, 0), (kernel.groups - 1, size - 1), (math.prod(fold_grid(kernel.groups)) - 1, 0)]
    # The last group is the one with ragged edges.
    groups = [kernel.groups - 1, *rng.integers(kernel.groups, size=count - 1).tolist()]
    places += [(group, int(rng.integers(size))) for group in groups]
    if "runs" in kernel.text.arguments and size > 1:
        runs = kernel.arguments[kernel.text.arguments.index("runs")]
        places.append(divmod(runs - 1, size))
    return [WorkItem(kernel, sizes, *place, **options) for place in dict.fromkeys(places)]


def check_safety(routine, rng, count=3):
    """No `int` overflows, no access leaves its buffer, and no loop is too long for a GPU."""
    limits = routine.family.capabilities
    for call in routine.calls:
        items = work_items(call, rng, count, subgroup_size=limits.subgroup_size)
        assert max(x.iterations for x in items) <= MAX_LOOP_ITERATIONS or not limits.limits_loops


def check_addresses(routine, rng, count=4):
    """For a step that only moves and casts: each lane is read where the operators say."""
    (call,), step = routine.calls, routine.step.op
    names = dict(zip(call.tensors, call.kernel.text.buffers, strict=True))
    tensors = dict(zip(step.parameters, map(_memory, routine.step.inputs), strict=True))

    def content(stored):
        # As indices, some are too small and some too large.
        return (stored.byte * 2654435761 % 2**32 - 2**30) >> stored.byte // 4 % 31

    def origin(value, at):
        if value.is_constant:
            return None
        if isinstance(value.op, Input):
            return Stored(names[tensors[value]], _flat(at, value.shape) * value.dtype.itemsize)
        return origin(*_read(value, at, lambda *place: content(origin(*place))))

    checked = 0
    for item in work_items(call, rng, count, content=content):
        for byte, lanes in item.writes:
            first = byte // step.root.dtype.itemsize
            for element, lane in zip(range(first, step.root.size), lanes, strict=False):
                want = origin(step.root, _coordinates(element, step.root.shape))
                assert (lane if isinstance(lane, Stored) else None) == want, element
                checked += 1
    assert checked


def _memory(value):
    return _memory(value.inputs[0]) if isinstance(value.op, movement.Reshape) else value


def _flat(at, shape):
    assert all(0 <= i < size for i, size in zip(at, shape, strict=True))
    return sum(i * math.prod(shape[axis + 1 :]) for axis, i in enumerate(at))


def _coordinates(flat, shape):
    return [flat // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]


def _read(value, at, number):
    """The input that an element is taken from, and where."""
    x = value.inputs[0]
    match value.op:
        case movement.Reshape():
            return x, _coordinates(_flat(at, value.shape), x.shape)
        case movement.Transpose(axes):
            return x, [i for _, i in sorted(zip(axes, at, strict=True))]
        case movement.Slice(spans):
            return x, [kept.start + i * kept.step for kept, i in zip(spans, at, strict=True)]
        case movement.Pad(widths):
            inner = [i - before for i, (before, _) in zip(at, widths, strict=True)]
            inside = all(0 <= i < size for i, size in zip(inner, x.shape, strict=True))
            return (x, inner) if inside else (value.inputs[1], [])
        case movement.Concat(axis):
            i = at[axis]
            for part in value.inputs:
                if i < part.shape[axis]:
                    return part, [*at[:axis], i, *at[axis + 1 :]]
                i -= part.shape[axis]
        case movement.Sample():
            indices = value.inputs[1]
            i = number(indices, [*at[:-1], at[-1] % indices.shape[-1]])
            return x, [min(max(i, 0), x.shape[0] - 1), at[-1]]
        case movement.Take(axis):
            end = axis + value.inputs[1].ndim
            i = min(max(number(value.inputs[1], at[axis:end]), 0), x.shape[axis] - 1)
            return x, [*at[:axis], i, *at[end:]]
    return x, [i % size for i, size in zip(at[len(at) - x.ndim :], x.shape, strict=True)]
