"""Computing values in NumPy: constants, the reference device and the checks against it."""

from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from contextvars import ContextVar

import numpy as np

from tilework.core.context import setting
from tilework.core.errors import Error
from tilework.core.symbols import is_open
from tilework.core.types import FLOAT16, FLOAT32, INT64, Array, quietly
from tilework.graph.shape_arithmetic import MAX_ELEMENTS, ShapeArithmetic
from tilework.graph.value import Value, ancestry, apply
from tilework.ops.base import Op
from tilework.ops.elementwise import Convert

# Shape arithmetic is remembered; weights are not, so that the host keeps one copy of each.
_MEMO_ELEMENTS = 1024

#: Gives a value's content; and, for integers that are sizes, gives them as symbols.
Oracle = Callable[[Value], Array]
SizeOracle = Callable[[Value], list[int]]
#: Runs a `graph.loops.Loop` on its operands, and gives its results.
LoopOracle = Callable[..., list[Value]]
_oracles: ContextVar[tuple[Oracle, SizeOracle | None, LoopOracle | None] | None] = ContextVar(
    "oracles", default=None
)


class DependsOnDataError(Error):
    """The graph's structure depends on a value that is only known when it runs."""


def evaluate(outputs: Sequence[Value], feeds: Mapping[Value, Array]) -> list[Array]:
    """The reference's answers. Halves are carried as float32 and rounded once, at the end."""
    return quietly(Evaluation(outputs, feeds), feeds, {})


class Evaluation:
    """The order in which to compute some values from the `fed` ones, for any number of runs."""

    def __init__(self, outputs: Sequence[Value], fed: Container[Value]) -> None:
        self._outputs = outputs
        self._order = ancestry(outputs, lambda x: x in fed or x.memo is not None)
        self._readers = Counter(source for value in self._order for source in value.inputs)
        self._readers.update(outputs)

    def __call__(self, feeds: Mapping[Value, Array], ops: Mapping[Value, Op]) -> list[Array]:
        """`ops` take the place of those values' own, whose sizes are open."""
        readers = dict(self._readers)
        arrays: dict[Value, Array] = {}
        for value in self._order:
            if value in feeds:
                result = feeds[value]
            elif value.memo is not None:
                result = value.memo
            else:
                op, operands = ops.get(value, value.op), [arrays[x] for x in value.inputs]
                result = op.reference(*(operands if op.moves_halves else map(_widened, operands)))
                del operands
                for source in value.inputs:
                    readers[source] -= 1
                    if not readers[source]:
                        del arrays[source]
            if (result := np.asarray(result)).dtype != value.dtype:
                result = result.astype(
                    FLOAT32 if value.dtype == FLOAT16 else value.dtype, copy=False
                )
            arrays[value] = result
            if value.is_constant and value.size <= _MEMO_ELEMENTS:
                value.memo = arrays[value]
        return [arrays[value].astype(value.dtype, copy=False) for value in self._outputs]


def _widened(array: Array) -> Array:
    return array.astype(FLOAT32) if array.dtype == FLOAT16 else array


def known(value: Value) -> Array:
    """The content of a value that decides a shape, an axis or a branch. Do not change it.

    If it is not a constant, the graph being traced holds only for this content: the runtime
    supplies it, and traces again when it differs.
    """
    if value.memo is not None and value.memo.dtype == value.dtype:
        return value.memo
    if value.is_constant:
        return evaluate([value], {})[0]
    if (entries := ShapeArithmetic(known).of(value)) is not None:
        return entries.astype(value.dtype)
    return _asked()[0](value)


def known_sizes(value: Value) -> list[int]:
    """As `known`, in a flat list, for integers that the trace can leave open.

    Floats are truncated.
    """
    if value.dtype.kind == "f" and not value.is_constant:
        value = apply(Convert(INT64), value)
    if not value.is_constant and value.dtype.kind in "iu":
        if (entries := ShapeArithmetic(known).of(value)) is not None:
            return list(entries.flat)
        if (oracle := _asked()[1]) and not is_open(value.size) and value.size <= MAX_ELEMENTS:
            return oracle(value)
    return [int(number) for number in known(value).ravel().tolist()]


def loop_oracle() -> LoopOracle | None:
    return oracles[2] if (oracles := _oracles.get()) else None


def answering(
    oracle: Oracle, size_oracle: SizeOracle | None = None, loops: LoopOracle | None = None
) -> setting:
    """Lets these answer `known` and `known_sizes` for values that depend on the data."""
    return setting(_oracles, (oracle, size_oracle, loops))


def _asked() -> tuple[Oracle, SizeOracle | None, LoopOracle | None]:
    if (oracles := _oracles.get()) is None:
        raise DependsOnDataError("a shape, axis or branch depends on the values of the inputs")
    return oracles
