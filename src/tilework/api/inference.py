"""The output specs of a graph whose sizes are not all known, found by tracing at trial sizes."""

import re
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from tilework.api.tracing import Build, Term
from tilework.core.errors import Error
from tilework.core.spec import Dimension, Form, Spec
from tilework.core.types import Array
from tilework.graph.build.movement import overreaching_bounds
from tilework.graph.evaluate import answering
from tilework.graph.value import Value, placeholder

# Sizes with many divisors, far apart: few functions refuse them all or treat them all alike.
_SMALL, _MEDIUM, _LARGE = 96, 160, 1680
_LONGEST, _MOST_TRIALS = 2**20, 64
_DATA = object()

Sizes = dict[Hashable, int]


@dataclass(frozen=True)
class Trial:
    """One trace. `sizes` has a size for every unknown, and for `_DATA` if values were guessed."""

    sizes: Sizes
    inputs: list[Term]
    outputs: list[Term]


def trace_trials(build: Build, specs: Sequence[Spec]) -> list[Trial]:
    """The trials that traced; a single one without sizes if nothing is unknown."""
    search = _Search(build, specs)
    unknowns = search.unknowns
    for sizes in _assignments(unknowns):
        search.attempt(sizes)
        if not unknowns and not search.has_guessed:
            break
    if unknowns and not search.trials:
        search.follow_errors()
    if not search.trials:
        raise search.failures[0][1]
    base = search.trials[0].sizes
    for unknown in unknowns:
        size = base[unknown]
        for other in (2 * size, size + 1, size - 1):
            if other and len({trial.sizes[unknown] for trial in search.trials}) == 1:
                search.attempt(base | {unknown: other})
    reach = max((bound for bound in search.bounds if bound <= _LONGEST), default=0)
    for unknown in unknowns:
        if reach > max(trial.sizes[unknown] for trial in search.trials):
            search.attempt(base | {unknown: (reach // base[unknown] + 2) * base[unknown]})
    return search.trials


def output_specs(trials: Sequence[Trial]) -> list[Spec]:
    """A dimension is a size or a name if all the trials agree on that, and else unknown."""
    first = trials[0]
    alike = [trial for trial in trials if _ranks(trial) == _ranks(first)]
    unknowns = {
        key: [trial.sizes.get(key) for trial in alike] for trial in alike for key in trial.sizes
    }
    # A size that never varied is the only one that the function takes.
    is_sure = len(alike) == len(trials) or all(len(set(x)) > 1 for x in unknowns.values())
    is_sure &= len(set(unknowns.get(_DATA, range(2)))) > 1

    def dimension(sizes: list[int]) -> Dimension:
        if len(set(sizes)) == 1:
            return sizes[0] if is_sure else None
        names = (key for key, tried in unknowns.items() if isinstance(key, str) and tried == sizes)
        return next(names, None)

    specs = []
    for index, (value, quant) in enumerate(first.outputs):
        shapes = [trial.outputs[index].value.shape for trial in alike]
        shape = [dimension(list(sizes)) for sizes in zip(*shapes, strict=True)]
        specs.append(Spec(shape, value.dtype, quant))
    return specs


class _Search:
    def __init__(self, build: Build, specs: Sequence[Spec]) -> None:
        self._build, self._specs = build, specs
        self._keys = [
            [(index, axis) if size is None else size for axis, size in enumerate(spec.shape)]
            for index, spec in enumerate(specs)
        ]
        keys = (key for row in self._keys for key in row if not isinstance(key, int))
        self.unknowns: list[Hashable] = list(dict.fromkeys(keys))
        self.trials: list[Trial] = []
        self.failures: list[tuple[Sizes, Error]] = []
        self.bounds: set[int] = set()
        self.has_guessed = False

    def attempt(self, given: Sizes) -> None:
        sizes = {unknown: given[unknown] for unknown in self.unknowns}
        guess = (len(self.trials) + len(self.failures) + 1) % 3
        shapes = [tuple(k if isinstance(k, int) else sizes[k] for k in row) for row in self._keys]
        inputs = [
            Term(placeholder(Form(shape, spec.dtype)), spec.quant)
            for shape, spec in zip(shapes, self._specs, strict=True)
        ]

        def oracle(value: Value) -> Array:
            sizes[_DATA], self.has_guessed = guess, True
            return np.full(value.shape, guess).astype(value.dtype)

        token = overreaching_bounds.set(self.bounds)
        try:
            with answering(oracle):
                self.trials.append(Trial(sizes, inputs, list(self._build(inputs))))
        except Error as error:
            if self.unknowns:
                error.add_note(f"It was tried with the shapes {shapes}.")
            self.failures.append((given, error))
        finally:
            overreaching_bounds.reset(token)

    def follow_errors(self) -> None:
        """A refusal names the sizes that it wanted, so those are tried until a trace succeeds."""
        tried = [sizes for sizes, _ in self.failures]
        pending = deque(self.failures[:1])
        while pending:
            sizes, error = pending.popleft()
            named = map(int, dict.fromkeys(re.findall(r"\b[1-9]\d*\b", str(error))))
            for size, unknown in product(named, self.unknowns):
                changed = sizes | {unknown: size}
                if size <= _LONGEST and changed not in tried and len(tried) < _MOST_TRIALS:
                    tried.append(changed)
                    self.attempt(changed)
                    if self.trials:
                        return
                    pending.append(self.failures[-1])


def _assignments(unknowns: Sequence[Hashable]) -> list[Sizes]:
    """All the unknowns at one size, and then each apart from the others."""
    # A function may make arrays as large as its inputs.
    largest = _LARGE if len(unknowns) <= 2 else _MEDIUM
    together = [dict.fromkeys(unknowns, size) for size in (_SMALL, largest, 1)]
    return together + [together[0] | {unknown: 2 * _SMALL} for unknown in unknowns[:-1]]


def _ranks(trial: Trial) -> list[int]:
    return [term.value.ndim for term in trial.outputs]
