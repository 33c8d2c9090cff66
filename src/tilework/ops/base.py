"""The interface of a primitive operator, and the operators that stand outside any family."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from tilework.core.errors import InputError
from tilework.core.spec import Form
from tilework.core.types import Array


class Op:
    """A primitive operator with its attributes: a frozen value with one output.

    A reference receives halves widened to float32 and may answer in any type that converts to
    its output's, because halves are only a storage type.

    It is no `ABC`, because that makes `isinstance`, which the passes live on, many times slower.
    """

    #: Whether the result only holds its inputs, so that its size is no sign of growth.
    only_stores = False
    #: Its reference only moves elements, so halves need not be widened for it.
    moves_halves = False

    @abstractmethod
    def infer(self, *inputs: Form) -> Form:
        """The output's form, or an `InputError`."""

    @abstractmethod
    def reference(self, *inputs: Array) -> Array:
        """The right answer, in NumPy."""

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def traits(self) -> object:
        """The attributes that shape a kernel's speed and do not follow from the input's size."""
        return None


@dataclass(frozen=True)
class Input(Op):
    """A tensor that is given when the graph runs."""

    form: Form

    def infer(self, *inputs: Form) -> Form:
        return self.form

    def reference(self, *inputs: Array) -> Array:
        raise InputError("an input has no value until the graph runs")


@dataclass(frozen=True)
class Constant(Op):
    """A fixed array, known by a digest of its content or else by a unique token."""

    digest: bytes
    array: Array = field(compare=False, repr=False)

    def infer(self, *inputs: Form) -> Form:
        return Form(self.array.shape, self.array.dtype)

    def reference(self, *inputs: Array) -> Array:
        return self.array


@dataclass(frozen=True)
class Require(Op):
    """Passes its first input on if its second, a 0-d bool, is true; else the run is refused."""

    message: str

    def infer(self, *inputs: Form) -> Form:
        return inputs[0]

    def reference(self, *inputs: Array) -> Array:
        if not inputs[1]:
            raise InputError(self.message)
        return inputs[0]


@dataclass(frozen=True)
class Host(Op):
    """A step whose work depends on its data, such as NMS. It runs in NumPy, as `profile` shows."""

    label: str
    function: Callable[..., Array]
    form: Form
    #: Its function has no size in it, other than those of the arrays that it is given.
    takes_any_size: bool = False

    @property
    def name(self) -> str:
        return self.label

    def infer(self, *inputs: Form) -> Form:
        return self.form

    def reference(self, *inputs: Array) -> Array:
        return np.reshape(self.function(*inputs), self.form.shape)
