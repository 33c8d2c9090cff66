"""What follows from a call's sizes. Each distinct expression is computed once."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from tilework.core.expressions import Program, Size, compiled
from tilework.core.spec import Form
from tilework.core.types import Array
from tilework.runtime.plan import KernelCall, Plan, Tensor

Sizes = Sequence[int]

# A CPU takes a few tenths of a millisecond for each of these.
_BRIEF_LAUNCHES, _BRIEF_OPERATIONS, _BRIEF_BYTES = 128, 1 << 25, 1 << 23
# What is computed for each element of an image is not among the operations, and wants every core.
_BRIEF_EDGE_BYTES = 2 << 20


def integers_of(calls: Sequence[KernelCall]) -> Callable[[Sizes], tuple[Array, Array]] | None:
    """Gives what `Recording.resize` takes, unless that is the same at all sizes."""
    wanted = [*(call.groups for call in calls), *(x for call in calls for x in call.arguments)]
    if all(isinstance(size, int) for size in wanted):
        return None
    fixed = np.array([size if isinstance(size, int) else 0 for size in wanted], np.int32)
    places = np.flatnonzero([not isinstance(size, int) for size in wanted])
    distinct, choices = distinct_sizes(wanted[place] for place in places)
    evaluate, chosen, count = compiled(distinct), np.array(choices), len(calls)

    def integers(sizes: Sizes) -> tuple[Array, Array]:
        values = fixed.copy()
        values[places] = np.array(evaluate(sizes), np.int32)[chosen]
        return values[:count], values[count:]

    return integers


def forms_of(tensors: Sequence[Tensor]) -> Callable[[Sizes], list[Form]]:
    program, forms = Program(), dict.fromkeys((x.shape, x.dtype) for x in tensors)
    shapes = ("".join(f"{program.text(size)}," for size in shape) for shape, _ in forms)
    evaluate = program.returning(f"[{', '.join(f'({shape})' for shape in shapes)}]")
    numbers = {form: number for number, form in enumerate(forms)}
    dtypes, choices = [dtype for _, dtype in forms], [numbers[x.shape, x.dtype] for x in tensors]

    def at(sizes: Sizes) -> list[Form]:
        distinct = list(map(Form, evaluate(sizes), dtypes))
        return [distinct[number] for number in choices]

    return at


def brevity(plan: Plan) -> Callable[[Sizes], bool]:
    """Tells whether a run is so short that waking a thread for it would show."""
    if sum(len(step.calls) for step in plan.steps) > _BRIEF_LAUNCHES:
        return lambda sizes: False
    program = Program()
    operations, nbytes = (
        f"sum([{', '.join(map(program.text, terms))}])"
        for terms in ([step.operations for step in plan.steps], plan.nbytes)
    )
    edges = dict.fromkeys(plan.nbytes[x.number] for x in (*plan.inputs, *plan.outputs))
    tests = [f"{operations} <= {_BRIEF_OPERATIONS}", f"{nbytes} <= {_BRIEF_BYTES}"]
    tests += [f"{program.text(size)} < {_BRIEF_EDGE_BYTES}" for size in edges]
    return program.returning(" and ".join(tests))


def distinct_sizes(sizes: Iterable[Size]) -> tuple[list[Size], list[int]]:
    """The distinct sizes, and which of them each one is."""
    numbers: dict[Size, int] = {}
    choices = [numbers.setdefault(size, len(numbers)) for size in sizes]
    return list(numbers), choices
