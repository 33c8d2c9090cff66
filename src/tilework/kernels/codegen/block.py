"""A run of statements that computes indices, loads and stores, each distinct one only once."""

from __future__ import annotations

import itertools
import math
import string
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

from tilework.core.symbols import gcd, is_open, same, surely_at_most
from tilework.core.types import DType
from tilework.kernels.codegen.arithmetic import Term, literal_term, signed_sum, wrapping_sum
from tilework.kernels.codegen.buffers import Storage
from tilework.kernels.codegen.gathers import picked_from_runs
from tilework.kernels.codegen.index import Atom, Index, Variable, variable
from tilework.kernels.codegen.packing import pack, unpack
from tilework.kernels.codegen.ranges import (
    ANY_INT,
    Range,
    adds_safely,
    depth,
    held,
    ranged,
    wrapped,
)
from tilework.kernels.codegen.signature import Signature
from tilework.kernels.codegen.vector import Vector, arithmetic_type, join, zero

# What a flat index counts after each division by the length of an axis.
_QUOTIENTS = ("row", "plane", "volume", "block")
_NEAR = 128
_UNALIGNED_READS = {1: "read_uchars", 2: "read_ushorts", 4: "read_uints", 8: "read_ulongs"}


class _Statement(NamedTuple):
    text: str
    #: It needs a word that has been read.
    waits: bool


class Block:
    """Templates call its methods, and then `flush` to place the statements that those needed."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        #: How many consecutive elements the work-item reads, so one wide access can serve several.
        self.span = 1
        #: Some lanes may lie past the end of the tensor, so single elements are clamped into it.
        self.ragged = False
        #: Near offsets are literals, which a read's instruction may hold, and not arguments.
        self.spells_offsets = False
        self._widest = max(signature.capabilities.vector_lanes, 4)
        self._statements: list[_Statement] = []
        self._known: MutableMapping[Hashable, Any] = {}
        self._known_from_values: dict[Hashable, Any] = {}
        self._waits = False
        self._numbers: Iterator[int] = itertools.count()

    def nested(self, span: int = 1, ragged: bool = False, spells_offsets: bool = False) -> Self:
        """A block inside braces: it sees what this one has computed, and not the other way."""
        inner = type(self)(self.signature)
        inner.span, inner.ragged, inner.spells_offsets = span, ragged, spells_offsets
        inner._known, inner._numbers = dict(self._known), self._numbers
        return inner

    def flush(self) -> str:
        statements, self._statements = self._statements, []
        return "\n".join(x.text for x in statements)

    def flush_loads(self) -> str:
        """Only the indices and the reads, so that other work can go on while the words arrive.

        A read whose address is computed from a value, as a table's is, waits for `flush`.
        """
        statements, self._statements = self._statements, [x for x in self._statements if x.waits]
        return "\n".join(x.text for x in statements if not x.waits)

    @contextmanager
    def addressing_by_values(self) -> Iterator[None]:
        """What is computed inside waits for `flush`, so nothing outside may build on it."""
        outside = self._known, self._waits
        if not self._waits:
            self._known, self._waits = ChainMap(self._known_from_values, self._known), True
        yield
        self._known, self._waits = outside

    def pinned(self, index: Index, extent: int | None = None, unit: int = 1) -> Index:
        """A multiple of `unit` as one variable that later indices build on.

        `extent` is for a caller who knows, better than the index does, that it lies below that.
        """
        if not index.terms:
            return index
        units = index // unit
        name = self.named(Vector(self._sum(units), "int", 1), "i").text
        if extent is None:
            return ranged(name, held(units)) * unit
        return variable(name, -(-extent // unit)) * unit

    def ahead(
        self, expression: str, distance: int, extent: int | None = None, lowest: int = 0
    ) -> Index:
        """An `int` of the template, from `lowest` to below `extent`, plus a literal.

        With no `extent` it may hold anything, which suits an index that is about to be clamped.
        """
        values = ANY_INT if extent is None else Range(lowest + distance, extent - 1 + distance)
        terms = [Term((expression,)), *[literal_term(distance)] * (distance != 0)]
        text, values = (
            (signed_sum(terms), values) if values.fits() else (wrapping_sum(terms), ANY_INT)
        )
        name = expression if expression.isidentifier() else "i"
        return ranged(self.named(Vector(text, "int", 1), name).text, values)

    def literal(self, value: int) -> Index:
        """A number that stays in the text, so that all its multiples share one argument."""
        return ranged(str(value), Range(value, value))

    def clamped(self, index: Index, extent: int, unit: int = 1) -> Index:
        """As `pinned`, for an index that may be past the end: that reads the last again."""
        noun = _noun(*index.terms) if len(index.terms) == 1 else ""
        last = self.signature.argument("last", extent // unit - 1, name=_joined("last", noun))
        name = self.let("int", 1, f"min({self._sum(index // unit)}, {last})", noun or "i").text
        return variable(name, extent // unit) * unit

    def quad_sum(self, x: Vector) -> Vector:
        """Of four floats, in pairs."""
        return self.let("float", 1, f"({x}.x + {x}.y) + ({x}.z + {x}.w)")

    def let(self, base: str, lanes: int, expression: str, hint: str = "v") -> Vector:
        key = (base, lanes, expression)
        vector: Vector | None = self._known.get(key)
        if vector is None:
            vector = self._known[key] = Vector(f"{hint}{next(self._numbers)}", base, lanes)
            text = f"{vector.type} {vector} = {expression};"
            self._statements.append(_Statement(text, self._waits or hint == "v"))
        return vector

    def named(self, vector: Vector, hint: str = "v") -> Vector:
        simple = vector.text.isidentifier()
        return vector if simple else self.let(vector.base, vector.lanes, vector.text, hint)

    def integer(self, index: Index) -> str:
        """An `int` that holds an index which is the same in every lane."""
        text = self._sum(index)
        return text if same(index.constant, 0) else f"({text})"

    def unsigned(self, index: Index) -> str:
        """As `integer`, for one comparison that also fails where the index is negative."""
        return f"to_uint({self._sum(index)})"

    def _sum(self, index: Index, buffer: str = "") -> str:
        """The index as an expression with no brackets round it, for a place in `buffer`.

        Its terms can be far larger than their sum: those of a transposed image pass 2**31 from a
        side of 168. Unless they are sure to fit, they are added modulo 2**32, which gives the same
        sum wherever that fits. Signed terms let a compiler turn a loop's index into a pointer.
        """
        if all(same(factor, 1) for factor in index.terms.values()) and len(index.terms) <= 1:
            terms = [Term((self._atom(atom),)) for atom in index.terms]
        else:
            is_safe = adds_safely(Index(index.terms))
            terms = [self._term(atom, factor, is_safe) for atom, factor in index.terms.items()]
            text = signed_sum(terms) if is_safe else wrapping_sum(terms)
            terms = [Term((self.let("int", 1, text, "i").text,))]
        if same(index.constant, 0):
            return signed_sum(terms) if terms else "0"
        is_safe = adds_safely(index)
        offset = index.constant if is_safe else wrapped(index.constant)
        # GLSL refuses a negative literal as an index, even where it is never read.
        is_near = self.spells_offsets and not is_open(offset) and abs(offset) < _NEAR
        if (is_near or _is_common(offset)) and (terms or offset >= 0):
            last = literal_term(offset)
        else:
            last = Term((self.signature.word("offset", offset, _joined(buffer, "offset")),))
        return (signed_sum if is_safe or not terms else wrapping_sum)([*terms, last])

    def _term(self, atom: Atom, factor: int, is_safe: bool) -> Term:
        name, is_subtracted = self._atom(atom), surely_at_most(factor, 0)
        factor = -factor if is_subtracted else factor
        factor = factor if is_safe else wrapped(factor)
        if _is_common(factor):
            return Term((name,) if factor == 1 else (name, str(factor)), is_subtracted)
        label = _joined(_noun(atom), "stride")
        return Term(
            (name, self.signature.word("stride", factor, label, is_subtracted)), is_subtracted
        )

    def load(self, storage: Storage, address: Index, lanes: int, guard: str = "") -> Vector:
        """The element at `address` in each lane. Nothing is read unless `guard` holds."""
        if not address.has_lane:
            return self.load_run(storage, address, 1, guard)
        start = address.run_start(lanes)
        if start is not None:
            return self.load_run(storage, start, lanes, guard)
        places = [address.at_lane(lane) for lane in range(lanes)]
        return self.named(
            picked_from_runs(self, storage, places, guard)
            or join([self.load_run(storage, place, 1, guard) for place in places])
        )

    def load_run(self, storage: Storage, start: Index, lanes: int, guard: str = "") -> Vector:
        """Consecutive elements, in the widest accesses that their alignment allows."""
        size = storage.dtype.itemsize
        base = arithmetic_type(storage.dtype, self.signature.capabilities)
        is_aligned, is_too_wide = start.alignment(lanes) == lanes, lanes * size > 4 * self._widest
        is_readable = size == 4 if self.ragged else lanes * size >= 4
        if not (is_aligned or is_too_wide) and is_readable and self.moves_freely(start):
            read = self._unaligned_words(storage, start, lanes, guard)
            return self.let(base, lanes, unpack(read.text, storage.dtype, lanes))
        if not is_aligned or is_too_wide:
            piece = 1 if self.ragged and not is_aligned else lanes // 2
            offsets = range(0, lanes, piece)
            return self.named(
                join([self.load_run(storage, start + i, piece, guard) for i in offsets])
            )
        if self.ragged and lanes == 1 and not held(start).within(Range(0, storage.size - 1)):
            last = self.signature.argument("last_element", storage.size - 1)
            clamped = self.let("int", 1, f"clamp({self._sum(start)}, 0, {last})", "i")
            start = variable(clamped.text, storage.size)
        start += storage.offset
        varying = [*start.terms.values(), *filter(is_open, [start.constant])]
        access = max(lanes, gcd(self.span, max(16 // size, 1), *varying))
        if access * size < 4:
            per_word = 4 // size
            at = self.integer(start)
            word = self.words(storage.buffer, f"{at} >> {per_word // 2}", 1, guard)
            words = f"{word} >> to_uint(({at} & {per_word - 1}) * {8 * size})"
        else:
            whole = self.words(
                storage.buffer,
                self._sum(start // access, storage.buffer),
                access * size // 4,
                guard,
            )
            first, spare = divmod(start.constant % access * size, 4)
            words = whole.part(first, max(lanes * size // 4, 1)).text
            words += f" >> {8 * spare}u" if spare else ""
        return self.let(base, lanes, unpack(words, storage.dtype, lanes))

    def moves_freely(self, start: Index) -> bool:
        """Whether a vector is read whole wherever it starts. Fixed sizes are aligned instead."""
        can = "unaligned" in self.signature.capabilities.features
        return self.signature.writes_unaligned or (can and start.is_open)

    def _unaligned_words(self, storage: Storage, start: Index, lanes: int, guard: str) -> Vector:
        size, at = storage.dtype.itemsize, self._sum(start + storage.offset, storage.buffer)
        if self.ragged:
            last = self.signature.argument("last_element", storage.offset + storage.size - 1)
            read = f"read_clamped{lanes}({storage.buffer}, {at}, {last})"
        else:
            read = f"{_UNALIGNED_READS[size]}{lanes}({storage.buffer}, {at})"
        return self.guarded(read, lanes * size // 4, guard)

    def words(self, buffer: str, position: str, count: int, guard: str = "") -> Vector:
        """The `position`-th group of `count` words in a buffer."""
        return self.guarded(f"{self.signature.accessor(buffer, count)}({position})", count, guard)

    def guarded(self, read: str, count: int, guard: str) -> Vector:
        return self.let(
            "uint", count, f"{guard} ? {read} : {zero('uint', count)}" if guard else read, "words"
        )

    def store(self, storage: Storage, start: Index, vectors: Sequence[Vector]) -> str:
        """The statements that write consecutive vectors, which fill whole, aligned words.

        They are returned rather than kept, so that a template can put them under a condition.
        """
        size = storage.dtype.itemsize
        per_access = 4 * self._widest // size
        packed = [
            self.packed(
                self.named(vector).part(first, min(vector.lanes, per_access)), storage.dtype
            )
            for vector in vectors
            for first in range(0, vector.lanes, per_access)
        ]
        each = packed[0].lanes
        count = max(each, math.gcd(each * len(packed), start.alignment(16) * size // 4, 4))
        elements, together = count * 4 // size, count // each
        write = self.signature.writer(storage.buffer, count)
        return "\n".join(
            f"{write}({self._sum(start // elements + i, storage.buffer)}, "
            f"{join(packed[i * together :][:together])});"
            for i in range(len(packed) // together)
        )

    def packed(self, vector: Vector, dtype: DType) -> Vector:
        """For a write to memory."""
        return pack(vector, dtype, self.signature.capabilities.features)

    def store_element(self, storage: Storage, at: Index, element: Vector) -> str:
        """For one that is less than a word. All the kernel's writes must be of this kind."""
        size = self.signature.written_bytes = storage.dtype.itemsize
        assert self.signature.capabilities.stores_singly(size)
        word = self.packed(self.named(element).spread(4 // size), storage.dtype)
        write = self.signature.accessor(storage.buffer, 1)
        return f"{write}({self._sum(at, storage.buffer)}, {word});"

    def store_unaligned(self, storage: Storage, start: Index, vector: Vector) -> str:
        """For elements of at most a word, which together fill whole words."""
        assert self.signature.writes_unaligned
        self.signature.written_bytes = storage.dtype.itemsize
        words = self.packed(vector, storage.dtype)
        write = self.signature.accessor(storage.buffer, words.lanes)
        return f"{write}({self._sum(start, storage.buffer)}, {words});"

    def together_or_by_lane(
        self,
        test: str,
        lanes: int,
        together: Callable[[Self], Vector],
        by_lane: Callable[[Self, Index], Vector],
    ) -> Vector:
        """A vector that is computed at once where `test` holds, and else in a loop over lanes."""
        number = next(self._numbers)
        fast, slow = self.nested(self.span, self.ragged), self.nested(1, self.ragged)
        whole = together(fast).spread(lanes)
        part = by_lane(slow, variable(f"lane{number}", lanes))
        parts = join([part._replace(text=f"lanes{number}[{i}]") for i in range(lanes)])
        text = (
            f"{whole.type} v{number};\nif ({test}) {{\n{fast.flush()}\nv{number} = {whole};\n"
            f"}} else {{\n{part.type} lanes{number}[{lanes}];\n"
            f"for (int lane{number} = 0; lane{number} < {lanes}; lane{number}++) {{\n"
            f"{slow.flush()}\nlanes{number}[lane{number}] = {part};\n}}\nv{number} = {parts};\n}}"
        )
        self._statements.append(_Statement(text, waits=True))
        return whole._replace(text=f"v{number}")

    def inside(self, index: Index, limit: int, guard: str = "") -> str:
        """A `bool` for `guard` and `0 <= index < limit`; empty if that is sure to hold."""
        if index.within(limit):
            return guard
        bound = self.signature.argument("limit", limit)
        test = f"{self.unsigned(index)} < to_uint({bound})"
        return self.let("bool", 1, f"{guard} && {test}" if guard else test, "inside").text

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Variable):
            return atom.name
        if atom not in self._known:
            noun = _noun(atom)
            text = self.signature.quotient(self._sum(atom.dividend), atom.divisor, name=noun)
            self._known[atom] = self.let("int", 1, text, noun).text
        return self._known[atom]


def _is_common(number: int) -> bool:
    """Whether it is worth a kernel of its own, as a literal."""
    return not is_open(number) and (abs(number) <= 4 or abs(number) in (8, 16))


def _noun(atom: Atom) -> str:
    """What it counts, if that is known. It names the arguments that go with it."""
    if not isinstance(atom, Variable):
        return _QUOTIENTS[min(depth(atom), len(_QUOTIENTS)) - 1]
    noun = atom.name.rstrip(string.digits + "_")
    return noun if noun.isidentifier() and len(noun) > 1 else ""


def _joined(*words: str) -> str:
    return "_".join(filter(None, words))
