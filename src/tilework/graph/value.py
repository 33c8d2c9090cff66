"""A graph's nodes: immutable values, each the one output of a primitive operator."""

from __future__ import annotations

import functools
import hashlib
import math
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tilework.core.spec import Form
from tilework.core.symbols import as_size, has_open_sizes, is_integer, is_open
from tilework.core.types import (
    BOOL,
    FLOAT32,
    INT32,
    INT64,
    NUMBERS,
    Array,
    DType,
    Scalar,
    Shape,
    element_type,
    plain_array,
    quietly,
    typed_scalar,
    unnarrowed,
)
from tilework.ops.base import Constant, Input, Op
from tilework.ops.elementwise import Convert, Elementwise
from tilework.ops.sizes import Sizes

# A constant that grows beyond both of these is left to the device, and to its limits.
_FOLDED_ELEMENTS, _FOLDED_GROWTH = 2**24, 16
#: From this size on, a file's constant stays where it lies.
LARGE_BYTES = 1 << 14

_layers: ContextVar[tuple[str, ...]] = ContextVar("layers", default=())
_function = functools.cache(Elementwise)
_constants: weakref.WeakValueDictionary[bytes, Value] = weakref.WeakValueDictionary()


def _operator(function: str, *, swapped: bool = False) -> Callable[[Value, Operand], Value]:
    if swapped:
        return lambda self, other: elementwise(function, other, self)
    return lambda self, other: elementwise(function, self, other)


class Value:
    """A tensor in a graph. Python's operators build further values; `==` is identity.

    A value that follows from constants alone has a `digest` of how it was made and is computed
    only when asked for. So folding weights costs nothing until they are packed, and a later
    trace recognises the weights that an earlier one uploaded.
    """

    __slots__ = (
        *("__weakref__", "digest", "dtype", "form", "inputs", "is_constant", "layers"),
        *("memo", "ndim", "op", "origin", "shape", "size"),
    )
    __array_ufunc__ = None

    def __init__(self, op: Op, inputs: tuple[Value, ...], form: Form, folds: bool = True) -> None:
        """Unless it `folds`, the device computes it even if its inputs are constants."""
        self.op = op
        self.inputs = inputs
        self.form = form
        self.shape, self.dtype = form
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self.layers = _layers.get()
        self.memo: Array | None = None
        self.digest: bytes = (
            _digest(op, inputs) if folds and (not inputs or inputs[0].digest) else b""
        )
        #: The size of the largest array that a constant is made from.
        self.origin = 0
        if self.digest:
            self.origin = max([x.origin for x in inputs] or [self.size])
            most = max(_FOLDED_ELEMENTS, _FOLDED_GROWTH * self.origin)
            if self.size > most and not op.only_stores:
                self.digest = b""
        self.is_constant = bool(self.digest)

    def reading(self, inputs: tuple[Value, ...]) -> Value:
        """The same operator of the same layers, on other inputs of the same forms."""
        value = Value(self.op, inputs, self.form)
        value.layers = self.layers
        return value

    def __repr__(self) -> str:
        return f"<{self.op.name} {self.form}>"

    def __bool__(self) -> bool:
        raise TypeError("a graph value has no truth; use known() or where()")

    def __neg__(self) -> Value:
        return elementwise("negative", self)

    def __invert__(self) -> Value:
        return elementwise("xor", self, ~np.zeros((), self.dtype))

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swapped=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swapped=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swapped=True)
    __lshift__, __rlshift__ = _operator("shift_left"), _operator("shift_left", swapped=True)
    __rshift__, __rrshift__ = _operator("shift_right"), _operator("shift_right", swapped=True)
    __and__, __rand__ = _operator("and"), _operator("and", swapped=True)
    __or__, __ror__ = _operator("or"), _operator("or", swapped=True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", swapped=True)
    __lt__, __gt__ = _operator("less"), _operator("less", swapped=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swapped=True)


Operand = Value | Array | np.generic | Scalar


class layer:
    """Values made inside belong to these layers of the model, as `profile` and `verify` report."""

    def __init__(self, *names: str) -> None:
        self._names = names

    def __enter__(self) -> None:
        self._token = _layers.set(self._names)

    def __exit__(self, *exception: object) -> None:
        _layers.reset(self._token)


def apply(op: Op, *inputs: Value) -> Value:
    """The checked result of an operator. An empty result is a constant, so no kernel sees one."""
    form = op.infer(*[value.form for value in inputs])
    if 0 in form.shape:
        return constant(np.empty(form.shape, form.dtype), form.dtype)
    return Value(op, inputs, form)


def at_run_time(op: Op, *inputs: Value) -> Value:
    """A result that the device computes, even if it follows from constants alone."""
    return Value(op, inputs, op.infer(*(source.form for source in inputs)), folds=False)


def placeholder(form: Form) -> Value:
    return apply(Input(form))


def constant(data: Any, dtype: DTypeLike | None = None, shape: Shape | None = None) -> Value:
    """A private copy of `data`, converted to `dtype` if given. Equal arrays share one value.

    Without a `dtype`, float64 is narrowed. An open size, or a list with one, gives no constant but
    a value that follows the sizes of each call.
    """
    if is_open(data) or (isinstance(data, list | tuple) and any(map(is_open, data))):
        return _sizes(data, element_type(dtype or INT64), shape)
    if dtype is not None:
        data = unnarrowed(quietly(np.asarray, data, element_type(dtype)))
    array = plain_array(data)
    array = array if shape is None else array.reshape(shape)
    content = hashlib.sha1(f"{array.dtype.str}{array.shape}".encode(), usedforsecurity=False)
    content.update(array.reshape(-1).view(np.uint8).data)
    digest = content.digest()
    value = _constants.get(digest)
    if value is None:
        value = _constants[digest] = _holding(array.copy(), digest)
    return value


def file_constant(array: Array, digest: bytes | None = None) -> Value:
    """For an array that never changes. A large one is neither copied nor compared with others."""
    if array.nbytes < LARGE_BYTES or array.dtype not in NUMBERS or not array.flags.c_contiguous:
        return constant(unnarrowed(array))
    return _holding(array.view(element_type(array.dtype)), digest or os.urandom(20))


def _sizes(data: Any, dtype: DType, shape: Shape | None) -> Value:
    entries = (data,) if is_open(data) else tuple(data)
    if shape is None:
        shape = () if is_open(data) else (len(entries),)
    if not all(map(is_integer, entries)):
        return constant(np.array([float(x) for x in entries]), dtype, shape)
    form = Form(shape, dtype if dtype in (INT32, INT64) else INT32)
    sizes = apply(Sizes(tuple(map(as_size, entries)), form))
    return sizes if form.dtype == dtype else apply(Convert(dtype), sizes)


def _holding(array: Array, digest: bytes) -> Value:
    array.flags.writeable = False
    value = Value(Constant(digest, array), (), Form(array.shape, array.dtype))
    value.layers = ()
    return value


def as_values(*operands: Operand) -> list[Value]:
    """Scalars and arrays become constants of the type of the first value among the operands."""
    dtype = next((operand.dtype for operand in operands if isinstance(operand, Value)), None)
    return [as_value(operand, dtype) for operand in operands]


def as_value(operand: Operand, dtype: DType | None = None) -> Value:
    if isinstance(operand, Value):
        return operand
    if (
        not is_open(operand)
        and not isinstance(operand, list | tuple)
        and np.ndim(operand) == 0
        and dtype is not None
        and dtype != BOOL
        and dtype != FLOAT32
    ):
        return constant(typed_scalar(operand, dtype))
    return constant(operand, dtype)


def elementwise(function: str, *operands: Operand) -> Value:
    """Applies one of `ops.elementwise.FUNCTIONS`."""
    return apply(_function(function), *as_values(*operands))


def ancestry(
    outputs: Iterable[Value], stop: Callable[[Value], bool] = lambda _: False
) -> list[Value]:
    """`outputs` and all that they depend on, inputs first, not looking behind a `stop`."""
    order: list[Value] = []
    seen: set[Value] = set()
    # Each value waits here with the inputs that are still to be visited.
    path: list[tuple[Value | None, Iterator[Value]]] = [(None, iter(outputs))]
    while path:
        for value in path[-1][1]:
            if value not in seen:
                seen.add(value)
                if not stop(value) and value.inputs:
                    path.append((value, iter(value.inputs)))
                    break
                order.append(value)
        else:
            if (done := path.pop()[0]) is not None:
                order.append(done)
    return order


def _digest(op: Op, inputs: tuple[Value, ...]) -> bytes:
    if isinstance(op, Constant):
        return op.digest
    if not (inputs and all(digests := [value.digest for value in inputs])) or has_open_sizes(op):
        return b""
    recipe = repr(op).encode() + b"".join(digests)
    return hashlib.sha1(recipe, usedforsecurity=False).digest()
