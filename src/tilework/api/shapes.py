"""The shape that a traced function sees. Reading an open size keeps the plan to its value."""

import operator
from collections.abc import Callable, Iterator
from typing import Any


def _on_the_numbers(function: Callable[..., Any]) -> Any:
    return lambda self, *others: function(tuple(self), *others)


class TracedShape(tuple[int, ...]):
    """Gives plain `int`s, and reads only those that are asked for.

    It holds the open sizes themselves, so code that reaches past these methods is guarded too.
    """

    __slots__ = ()

    def __getitem__(self, index: Any) -> Any:
        found: Any = super().__getitem__(index)
        return tuple(map(int, found)) if isinstance(index, slice) else int(found)

    def __iter__(self) -> Iterator[int]:
        return map(int, super().__iter__())

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)

    __repr__, __hash__ = _on_the_numbers(repr), _on_the_numbers(hash)
    __eq__, __ne__ = _on_the_numbers(operator.eq), _on_the_numbers(operator.ne)
    __add__ = _on_the_numbers(operator.add)
    __radd__ = _on_the_numbers(lambda numbers, other: other + numbers)
    __mul__ = __rmul__ = _on_the_numbers(operator.mul)
