"""Plans as bytes, and back. Reading builds only plain data, and runs no code that it is given.

The bytes are a table in JSON, and then the elements of the arrays. A row is a number, a text or
the like, or else a list: the name of what to make, and the earlier rows to make it from.
"""

import dataclasses
import functools
import importlib
import json
import re
import struct
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np

from tilework.core.expressions import Expression
from tilework.core.guards import Scope
from tilework.core.spec import Form
from tilework.core.symbols import Symbolic
from tilework.core.types import SUPPORTED, Array
from tilework.graph.value import Value
from tilework.ops.base import Constant
from tilework.runtime.reference import ReferencePlan

#: Of the table, and again of the arrays.
MAX_BYTES = 32 << 20

#: Where a named tuple or a frozen dataclass may come from. No other class is ever called.
_RECORDS = re.compile(r"tilework\.(core|ops|graph|kernels|runtime)(\.[a-z_]+)+:\w+")
_ATOMS = (int, str, bool, float, type(None))
_TYPES = {dtype.name: dtype for dtype in SUPPORTED}
_LENGTH = struct.Struct("<Q")

Parts = tuple[str, Iterable[Any]]


class NotStorableError(Exception):
    """Something is not plain data, or is too large."""


class Weights(Protocol):
    """The files that hold a model's large constants, which are stored only as places in them."""

    @property
    def places(self) -> Mapping[bytes, tuple[Any, int]]: ...

    def bytes_at(self, extent: Any, offset: int) -> Array: ...


@dataclasses.dataclass(frozen=True)
class Codec:
    weights: Weights | None = None
    #: Further records, and the functions of host steps, as "module:name".
    allowed: frozenset[str] = frozenset()

    def encode(self, root: Any) -> bytes:
        arrays = bytearray()
        table = json.dumps(_rows(root, functools.partial(self._parts, arrays))).encode()
        if max(len(table), len(arrays)) > MAX_BYTES:
            raise NotStorableError("it is too large")
        packed = zlib.compress(table, 1)
        return b"".join([_LENGTH.pack(len(packed)), packed, arrays])

    def spelled(self, key: Any) -> bytes:
        """The same for equal keys, in every process."""
        arrays = bytearray()
        return json.dumps(_rows(key, functools.partial(self._parts, arrays))).encode() + arrays

    def decode(self, data: bytes) -> Any:
        """For bytes that `encode` did not give, it may raise any `Exception`."""
        end = _LENGTH.size + _LENGTH.unpack_from(data)[0]
        rows = json.loads(zlib.decompressobj().decompress(data[_LENGTH.size : end], MAX_BYTES))
        arrays = np.frombuffer(data, np.uint8, offset=end)
        makers: dict[str, Callable[..., Any]] = _MAKERS | {
            "array": lambda form, start: _frozen(_viewed(arrays[start:], form).copy()),
            "weight": self._weight,
            "function": self._function,
        }
        made: list[Any] = []
        for row in rows:
            if type(row) is list:
                name, *places = row
                maker = makers.get(name) or makers.setdefault(name, self._record(name))
                row = maker(*map(made.__getitem__, places))
            made.append(row)
        return made[-1]

    def _parts(self, arrays: bytearray, item: Any) -> Parts:
        """What to make, and from what."""
        kind: Any = type(item)
        if kind in _SPLITTERS:
            return kind.__name__, _SPLITTERS[kind](item)
        if kind is Constant and self.weights and item.digest in self.weights.places:
            return "weight", (item.digest, item.infer(), self.weights.places[item.digest])
        if isinstance(item, np.dtype):
            return "dtype", (item.name if item in SUPPORTED else _refuse(item),)
        if isinstance(item, np.generic):
            return "number", (item.dtype, item.item())
        if isinstance(item, np.ndarray):
            start = len(arrays)
            arrays += item.tobytes() if start + item.nbytes <= MAX_BYTES else _refuse(item.shape)
            return "array", (Form(item.shape, item.dtype), start)
        if (name := _name(kind)) in self.allowed or _RECORDS.fullmatch(name):
            if (fields := _fields(kind)) is not None:
                return name, [getattr(item, field) for field in fields]
        elif _name(item) in self.allowed:
            return "function", (_name(item),)
        return _refuse(kind)

    def _record(self, name: str) -> Callable[..., Any]:
        if not (name in self.allowed or _RECORDS.fullmatch(name)):
            _refuse(name)
        kind = _named(name)
        return kind if _name(kind) == name and _fields(kind) is not None else _refuse(name)

    def _weight(self, digest: bytes, form: Form, place: tuple[Any, int]) -> Constant:
        assert self.weights
        return Constant(digest, _frozen(_viewed(self.weights.bytes_at(*place), form)))

    def _function(self, name: str) -> Any:
        return _named(name) if name in self.allowed else _refuse(name)


def _rows(root: Any, parts_of: Callable[[Any], Parts]) -> list[Any]:
    """It does not recurse, because the recipe of a constant can be very deep."""
    rows: list[Any] = []
    by_content: dict[Hashable, int] = {}
    # Each item is kept, so that no other takes its id.
    by_id: dict[int, tuple[int, Any]] = {}
    path: list[tuple[Any, list[Any], Iterator[Any]]] = [(None, [], iter([root]))]

    def place_of(key: Any, row: Any) -> int:
        if (place := by_content.setdefault(key, len(rows))) == len(rows):
            rows.append(row)
        return place

    while True:
        whole, row, parts = path[-1]
        for item in parts:
            if type(item) in _ATOMS:
                # Python takes 1, 1.0 and True for one key, and 0.0 and -0.0 too.
                row.append(place_of(item if type(item) in (int, str) else (repr(item),), item))
            elif id(item) in by_id:
                row.append(by_id[id(item)][0])
            else:
                name, its = parts_of(item)
                path.append((item, [name], iter(its)))
                break
        else:
            path.pop()
            if not path:
                return rows
            # Equal inputs of a graph, for one, are still different things.
            has_identity = type(whole).__eq__ is object.__eq__ or type(whole) in (list, dict)
            by_id[id(whole)] = place_of((id(whole),) if has_identity else tuple(row), row), whole
            path[-1][1].append(by_id[id(whole)][0])


def _refuse(what: object) -> Any:
    raise NotStorableError(f"{what} is not plain data")


def _name(thing: Any) -> str:
    return f"{getattr(thing, '__module__', '')}:{getattr(thing, '__qualname__', '')}"


def _named(name: str) -> Any:
    module, attribute = name.split(":")
    return getattr(importlib.import_module(module), attribute)


@functools.cache
def _fields(kind: Any) -> tuple[str, ...] | None:
    """Those of a named tuple or of a frozen dataclass."""
    if isinstance(kind, type) and issubclass(kind, tuple):
        return getattr(kind, "_fields", None)
    if dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen:  # type: ignore[union-attr]
        return tuple(field.name for field in dataclasses.fields(kind) if field.init)
    return None


def _viewed(raw: Array, form: Form) -> Array:
    return raw[: form.nbytes].view(form.dtype).reshape(form.shape)


def _frozen(array: Array) -> Array:
    array.flags.writeable = False
    return array


def _value(
    op: Any, form: Form, digest: str, origin: int, layers: tuple[str, ...], *inputs: Value
) -> Value:
    """Deriving the digests again would take longer than all the rest of reading a plan."""
    value = Value(op, inputs, form, folds=False)
    value.digest, value.is_constant = bytes.fromhex(digest), bool(digest)
    value.origin, value.layers = origin, layers
    return value


def _flat(pairs: Mapping[Any, Any]) -> list[Any]:
    return [part for pair in pairs.items() for part in pair]


def _paired(*parts: Any) -> dict[Any, Any]:
    return dict(zip(parts[::2], parts[1::2], strict=True))


_SPLITTERS: dict[type, Callable[[Any], Iterable[Any]]] = {
    tuple: iter,
    list: iter,
    # In one order, so that equal keys have equal bytes in every process.
    frozenset: lambda x: sorted(x, key=repr),
    dict: _flat,
    bytes: lambda x: [x.hex()],
    # Without their `dict`, which has an identity, equal ones are one row.
    Expression: lambda x: _flat(x.terms),
    Symbolic: lambda x: [x.expression, x.hint, x.scope],
    Scope: lambda x: [x.sizes, x.guards()],
    Value: lambda x: [x.op, x.form, x.digest.hex(), x.origin, x.layers, *x.inputs],
    ReferencePlan: lambda x: [x.graph],
}
_MAKERS: dict[str, Callable[..., Any]] = {
    "tuple": lambda *parts: parts,
    "list": lambda *parts: list(parts),
    "frozenset": lambda *parts: frozenset(parts),
    "dict": _paired,
    "bytes": bytes.fromhex,
    "dtype": _TYPES.__getitem__,
    "number": lambda dtype, number: _TYPES[dtype.name].type(number),
    "Value": _value,
    "Expression": lambda *parts: Expression(_paired(*parts)),
    **{kind.__name__: kind for kind in (Symbolic, Scope, ReferencePlan)},
}
