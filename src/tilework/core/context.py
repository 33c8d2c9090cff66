"""Context variables that hold a value for the length of a block."""

from contextvars import ContextVar
from typing import Any


class setting:
    """Not a generator, since one that an interrupt abandons would end later, in another context."""

    def __init__(self, variable: ContextVar[Any], value: object) -> None:
        self._variable, self._value = variable, value

    def __enter__(self) -> None:
        self._token = self._variable.set(self._value)

    def __exit__(self, *exception: object) -> None:
        self._variable.reset(self._token)
