"""Which launches can be links of a chain, whose compute units each run one group at a time."""

from tilework.core.capabilities import MAX_BUFFERS, Capabilities
from tilework.core.symbols import hint, is_open
from tilework.graph.fused import Fused
from tilework.kernels.codegen.launch import Kernel
from tilework.kernels.work import work_of

MOST_ROUNDS = 4
# For each compute unit. Beyond these, a launch of its own gains more than it costs.
_OPERATIONS_AT_ONCE, _OPERATIONS_IN_ROUNDS, _ELEMENTS = 48 << 20, 2 << 20, 48 << 10
_MOST_ARGUMENTS = 100
_OWN_LOCAL_BYTES = 2048
# All of a chain runs in its largest group. A larger one would leave the others too few registers.
_LARGEST_GROUP = 256


def most_rounds(step: Fused, device: Capabilities) -> int:
    """The groups that each compute unit may run of one of a step's links. 0 if it has none."""
    if "chain" not in device.features:
        return 0
    work, units = hint(work_of(step)), device.compute_units
    constants = {x for node in step.nodes for x in node.inputs if x.is_constant}
    tensors = [*step.parameters, *constants, step.root]
    # A lookup or an append touches only a little of its tensor.
    elements = sum(min(hint(x.size), work) for x in tensors)
    return _rounds_for(work, units) if elements <= _ELEMENTS * units else 0


def may_link(kernel: Kernel, device: Capabilities) -> bool:
    """For a launch of a step that has links. One that merges its parts has less work than they."""
    text, units = kernel.text, device.compute_units
    return (
        not is_open(kernel.groups)
        and 0 < kernel.groups <= units * _rounds_for(hint(kernel.operations or 0), units)
        and text.group_size <= _LARGEST_GROUP
        and text.group_size % device.subgroup_size == 0
        and text.local_bytes <= device.local_memory_bytes - _OWN_LOCAL_BYTES
        and len(text.arguments) <= _MOST_ARGUMENTS
        and len(text.buffers) <= MAX_BUFFERS
        and not text.images
    )


def _rounds_for(work: int, units: int) -> int:
    if work > _OPERATIONS_AT_ONCE * units:
        return 0
    return MOST_ROUNDS if work <= _OPERATIONS_IN_ROUNDS * units else 1
