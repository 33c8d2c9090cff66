"""The output specs of a graph whose sizes are not all known, found by tracing at trial sizes."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from tilework.api.tracing import Build, Term
from tilework.core.errors import Error
from tilework.core.spec import Dimension, Form, Spec
from tilework.core.types import Array
from tilework.graph.evaluate import answering
from tilework.graph.value import Value, placeholder

# Sizes with many divisors, far apart: few functions refuse them all or treat them all alike.
_SMALL, _MEDIUM, _LARGE = 96, 160, 1680
_DATA = object()


@dataclass(frozen=True)
class Trial:
    """One trace. `sizes` has a size for every unknown, and for `_DATA` if values were guessed."""

    sizes: dict[Hashable, int]
    inputs: list[Term]
    outputs: list[Term]


def trace_trials(build: Build, specs: Sequence[Spec]) -> list[Trial]:
    """The trials that traced; a single one without sizes if nothing is unknown."""
    keys = [
        [(index, axis) if size is None else size for axis, size in enumerate(spec.shape)]
        for index, spec in enumerate(specs)
    ]
    unknowns = list(dict.fromkeys(key for row in keys for key in row if not isinstance(key, int)))
    trials, errors = [], []
    for number, sizes in enumerate(_assignments(unknowns)):
        shapes = (tuple(k if isinstance(k, int) else sizes[k] for k in row) for row in keys)
        inputs = [
            Term(placeholder(Form(shape, spec.dtype)), spec.quant)
            for shape, spec in zip(shapes, specs, strict=True)
        ]
        try:
            trials.append(_trial(build, inputs, sizes, guess=(number + 1) % 3))
        except Error as error:
            if unknowns:
                error.add_note(
                    f"It was tried with the shapes {[term.value.shape for term in inputs]}."
                )
            errors.append(error)
        if not sizes:
            break
    if not trials:
        raise errors[0]
    return trials


def output_specs(trials: Sequence[Trial]) -> list[Spec]:
    """A dimension is a size or a name if all the trials agree on that, and else unknown."""
    first = trials[0]
    alike = [trial for trial in trials if _ranks(trial) == _ranks(first)]
    unknowns = {
        key: [trial.sizes.get(key) for trial in alike] for trial in alike for key in trial.sizes
    }
    all_varied = all(len(set(tried)) > 1 for tried in unknowns.values())

    def dimension(sizes: list[int]) -> Dimension:
        if len(set(sizes)) == 1:
            return sizes[0] if all_varied else None
        names = (key for key, tried in unknowns.items() if isinstance(key, str) and tried == sizes)
        return next(names, None)

    specs = []
    for index, (value, quant) in enumerate(first.outputs):
        shapes = [trial.outputs[index].value.shape for trial in alike]
        shape = [dimension(list(sizes)) for sizes in zip(*shapes, strict=True)]
        specs.append(Spec(shape, value.dtype, quant))
    return specs


def _assignments(unknowns: Sequence[Hashable]) -> list[dict[Hashable, int]]:
    """All the unknowns at one size, and then each apart from the others."""
    # A function may make arrays as large as its inputs.
    largest = _LARGE if len(unknowns) <= 2 else _MEDIUM
    together = [dict.fromkeys(unknowns, size) for size in (_SMALL, largest, 1)]
    return together + [together[0] | {unknown: 2 * _SMALL} for unknown in unknowns[:-1]]


def _trial(build: Build, inputs: list[Term], sizes: dict[Hashable, int], guess: int) -> Trial:
    def oracle(value: Value) -> Array:
        sizes[_DATA] = guess
        return np.full(value.shape, guess).astype(value.dtype)

    with answering(oracle):
        return Trial(sizes, inputs, list(build(inputs)))


def _ranks(trial: Trial) -> list[int]:
    return [term.value.ndim for term in trial.outputs]
