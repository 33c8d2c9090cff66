"""Finds the steps that differ only in their weights, so that their kernels are generated once."""

from collections.abc import Hashable, Mapping

from tilework.graph.fused import Fused
from tilework.graph.value import Value, ancestry
from tilework.ops.base import Constant


class Fingerprint:
    """Steps with equal keys have the same kernels, and their `parts` correspond one to one."""

    def __init__(self, step: Fused) -> None:
        self.parts = {_identity(value): value for value in step.parameters}
        for value in ancestry([step.root], _is_argument):
            self.parts.setdefault(_identity(value), value)
        numbers = {identity: number for number, identity in enumerate(self.parts)}

        def described(value: Value) -> Hashable:
            if _is_argument(value):
                return value.digest
            op = None if isinstance(value.op, Constant) else value.op
            return op, value.form, value.is_constant, *(numbers[_identity(x)] for x in value.inputs)

        self.key = (step.is_watched, *map(described, self.parts.values()))

    def translate(self, constant: Value, other: "Fingerprint") -> Value:
        """A constant that was made from this step's, made in the same way from the other's."""
        made: dict[Hashable, Value] = dict(zip(self.parts, other.parts.values(), strict=True))
        for value in ancestry([constant], lambda value: value.digest in made):
            if value.digest not in made:
                made[value.digest] = _rebuilt(value, made)
        return made[constant.digest]


def _rebuilt(value: Value, made: Mapping[Hashable, Value]) -> Value:
    if not value.inputs:
        return value
    return Value(value.op, tuple(made[source.digest] for source in value.inputs), value.form)


def _identity(value: Value) -> Hashable:
    return value.digest or value


def _is_argument(value: Value) -> bool:
    return value.is_constant and value.size == 1
