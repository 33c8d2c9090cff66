"""Which launches can be links of a chain, whose compute units each run one group at a time."""

from tilework.core.capabilities import MAX_BUFFERS, Capabilities
from tilework.core.symbols import hint, is_open
from tilework.kernels.codegen.launch import Kernel

MOST_ROUNDS = 4
# For each compute unit. Beyond these, a launch of its own gains more than it costs.
_OPERATIONS_AT_ONCE, _OPERATIONS_IN_ROUNDS = 48 << 20, 2 << 20
_MOST_ARGUMENTS = 100
_OWN_LOCAL_BYTES = 2048


def most_rounds(operations: int, device: Capabilities) -> int:
    """The groups that each compute unit may run of a link with so much work."""
    share = hint(operations) // device.compute_units
    if "chain" not in device.features or share > _OPERATIONS_AT_ONCE:
        return 0
    return MOST_ROUNDS if share <= _OPERATIONS_IN_ROUNDS else 1


def may_link(kernel: Kernel, device: Capabilities) -> bool:
    text = kernel.text
    return (
        not is_open(kernel.groups)
        and 0 < kernel.groups <= most_rounds(kernel.operations or 0, device) * device.compute_units
        and text.group_size % device.subgroup_size == 0
        and text.local_bytes <= device.local_memory_bytes - _OWN_LOCAL_BYTES
        and len(text.arguments) <= _MOST_ARGUMENTS
        and len(text.buffers) <= MAX_BUFFERS
        and not text.images
    )
