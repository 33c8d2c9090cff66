"""The buffers that a kernel binds, and the one into which its constants are packed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilework.core.files import THREADS
from tilework.core.spec import Form
from tilework.core.threads import mapped
from tilework.core.types import INT64, UINT8, Array, DType
from tilework.graph.evaluate import known
from tilework.graph.fused import widens_halves
from tilework.graph.value import Value, apply
from tilework.ops.base import Op
from tilework.ops.movement import Reshape

# The widest vector, which is read whole even at a tensor's end: sixteen lanes of eight bytes.
_PART_ALIGNMENT = 128
_LONG, _COLUMNS = 256, 16
_SHARE_BYTES = 2 << 20
OUTPUT = "result"
_CONSTANTS = "constants"


class Storage(NamedTuple):
    """Where a tensor lies in one of the kernel's buffers, counted in its own elements."""

    buffer: str
    dtype: DType
    size: int
    offset: int = 0

    def retyped(self, dtype: DType) -> "Storage":
        size, offset = (n * self.dtype.itemsize // dtype.itemsize for n in self[2:])
        return Storage(self.buffer, dtype, size, offset)


@dataclass(frozen=True)
class Packed(Op):
    """The bytes of several constants, one after another, so that they take one binding."""

    only_stores = True

    def infer(self, *inputs: Form) -> Form:
        # In the widest elements, so that it has no more of them than an index can count.
        return Form((sum(map(_aligned_bytes, inputs)) // INT64.itemsize,), INT64)

    def reference(self, *inputs: Array) -> Array:
        raise NotImplementedError("halves must be packed as stored: use packed_bytes")


def packed_bytes(pack: Value) -> Array:
    arrays = list(map(known, pack.inputs))
    if [x.nbytes for x in arrays] == [pack.form.nbytes] and arrays[0].flags.c_contiguous:
        # A table, which may be most of a model, goes to the device from where it lies.
        return arrays[0].reshape(-1).view(UINT8)
    packed = np.zeros(pack.form.nbytes, UINT8)
    offset = 0
    for part, array in zip(pack.inputs, arrays, strict=True):
        place = packed[offset : offset + array.nbytes].view(part.dtype).reshape(part.shape)
        _copy(array.squeeze(), place.squeeze())
        offset += _aligned_bytes(part.form)
    return packed


def _copy(source: Array, target: Array) -> None:
    """A model's largest weights would hold up its start, so threads share each of them."""
    count = min(source.nbytes // _SHARE_BYTES, THREADS, *source.shape[:1])
    if count < 2:
        return _copy_part(source, target)
    shares = zip(np.array_split(source, count), np.array_split(target, count), strict=True)
    list(mapped(lambda share: _copy_part(*share), shares, count))


def _copy_part(source: Array, target: Array) -> None:
    """A long transposition takes a few columns at a time, which then stay in the cache."""
    if source.ndim == 2 and len(source) >= _LONG and source.strides[1] >= 4 * _LONG:
        for start in range(0, source.shape[1], _COLUMNS):
            target[:, start : start + _COLUMNS] = source[:, start : start + _COLUMNS]
    else:
        target[...] = source


class Buffers:
    def __init__(self, constants: Sequence[Value]) -> None:
        """Launches that are given the same `constants` share one buffer of them."""
        self._buffers: dict[Value, str] = {}
        self._constants: dict[bytes, tuple[Value, int]] = {}
        self._apart: dict[bytes, Value] = {}
        self._packed_bytes = 0
        self._reads_constants = False
        for constant in constants:
            self._offset(stored(constant))

    def set_apart(self, constant: Value) -> None:
        """Gives a constant a buffer of its own."""
        value = stored(constant)
        self._apart.setdefault(value.digest, apply(Packed(), value))

    def storage(self, value: Value) -> Storage:
        """Binds a constant, a step's parameter or an earlier launch's result."""
        value = stored(value)
        if not value.is_constant or value.digest in self._apart:
            buffer = self._apart.get(value.digest, value)
            name = self._buffers.setdefault(buffer, f"source{chr(ord('A') + len(self._buffers))}")
            return Storage(name, value.dtype, value.size)
        self._reads_constants = True
        return Storage(_CONSTANTS, value.dtype, value.size, self._offset(value))

    def bound(self) -> dict[Value, str]:
        """The tensors that are read, in the order of their bindings, with their names."""
        if not self._reads_constants:
            return self._buffers
        pack = apply(Packed(), *(part for part, _ in self._constants.values()))
        return self._buffers | {pack: _CONSTANTS}

    def _offset(self, constant: Value) -> int:
        if constant.digest not in self._constants:
            self._constants[constant.digest] = constant, self._packed_bytes
            self._packed_bytes += _aligned_bytes(constant.form)
        return self._constants[constant.digest][1] // constant.dtype.itemsize


def stored(value: Value) -> Value:
    """The tensor in memory behind reshapes and the widening of halves, which cost nothing."""
    while isinstance(value.op, Reshape) or widens_halves(value):
        value = value.inputs[0]
    return value


def _aligned_bytes(form: Form) -> int:
    return -(-form.nbytes // _PART_ALIGNMENT) * _PART_ALIGNMENT
