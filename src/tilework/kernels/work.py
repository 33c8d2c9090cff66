"""How much work a launch does. The runtime keeps that from the watchdogs."""

import math
from dataclasses import replace

from tilework.core.capabilities import Capabilities
from tilework.graph.fused import Fused
from tilework.graph.recurrence import Recurrence
from tilework.graph.value import Value, ancestry, at_run_time
from tilework.kernels.codegen.launch import Kernel
from tilework.ops.contraction import Contraction
from tilework.ops.growth import Overwrite
from tilework.ops.movement import Reshape

# For one element of any operator, with its indices.
_ELEMENT_OPERATIONS = 8


def operations(step: Fused) -> int:
    """Multiplications plus additions in a step's loops."""
    if isinstance(step.root.op, Recurrence):
        return 2 * math.prod(step.root.shape[:-1]) * step.root.op.terms
    total = 0
    for anchor in step.anchors:
        if isinstance(anchor.op, Contraction):
            total += 2 * anchor.size * anchor.op.terms(*(x.form for x in anchor.inputs))
        else:
            total += anchor.inputs[0].size * (1 + (anchor.inputs[0].op.name == "multiply"))
    return total


def work_of(step: Fused) -> int:
    """Its `operations`, and those on each element."""
    computed = (x for x in step.nodes if not isinstance(x.op, Kernel | Overwrite | Reshape))
    written = step.root.inputs[1] if isinstance(step.root.op, Overwrite) else step.root
    return operations(step) + _ELEMENT_OPERATIONS * sum(
        x.size for x in dict.fromkeys([*computed, written])
    )


def with_work(launches: Value, step: Fused, device: Capabilities) -> Value:
    """Puts a step's work down to each of its launches, except those of an inner step."""
    if not device.has_watchdog:
        return launches
    work = work_of(step)
    # A step that merges partial results has their launch among its nodes.
    made = {x: x for x in step.nodes}
    for node in ancestry([launches], lambda value: value.is_constant or value in made):
        if isinstance(kernel := node.op, Kernel) and node not in made:
            if kernel.operations is None:
                kernel = replace(kernel, operations=work)
            made[node] = at_run_time(kernel, *(made.get(x, x) for x in node.inputs))
    return made[launches]
