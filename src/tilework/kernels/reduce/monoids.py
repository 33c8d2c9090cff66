"""What a reduction carries from element to element, and how two such states become one."""

from collections.abc import Sequence

import numpy as np

from tilework.core.types import FLOAT64, INT32, DType, extremes
from tilework.kernels.codegen.expression import Expression
from tilework.kernels.codegen.vector import Vector, ramp, suffix, zero
from tilework.ops.reduction import Reduce

State = tuple[Vector, ...]
#: Elements, each vector with its distance along the reduced axis from a common position.
Items = Sequence[tuple[Vector, int]]

#: A byte and its position share one `int` if the position is below this.
KEYED_POSITIONS = 1 << 23
# Two such exponents and a carry still fit an `int`.
_LARGEST_EXPONENT = 10**9
_FUNCTIONS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


class Monoid:
    """A sum, product or extremum: the state is the result so far."""

    #: Whether the state also has an `int`.
    is_paired = False

    def __init__(self, kind: str, dtype: DType) -> None:
        self.kind, self.dtype = kind, dtype

    def identity(self, code: Expression, lanes: int) -> State:
        capabilities = code.signature.capabilities
        lowest, highest = extremes(self.dtype)
        value = {"sum": 0, "prod": 1, "max": lowest, "min": highest}[self.kind]
        start = code.signature.scalar(np.array(value, self.dtype), "identity")
        if self.kind == "sum" and self.dtype.kind != "f" and capabilities.has_simd_compiler:
            # For AVX-512, LLVM 15 loops forever on adding up the bare lanes of a comparison.
            hidden = code.signature.argument("opaque_zero", 0)
            start = Vector(f"to_{start.base}({hidden})", start.base, 1)
        return (start.spread(lanes),)

    def absorb(self, code: Expression, state: State, items: Items, position: str) -> State:
        return self.merge(code, state, self._tree(code, [(vector,) for vector, _ in items]))

    def merge(self, code: Expression, a: State, b: State) -> State:
        return (code.combine(_FUNCTIONS[self.kind], self.dtype, a[0], b[0]),)

    def merge_shared(self, code: Expression, state: State, distance: int) -> State:
        """With the state that a later work-item has left in local memory."""
        theirs = (code.let(x.base, x.lanes, f"{x}shared[item_index() + {distance}]") for x in state)
        return self.merge(code, state, tuple(theirs))

    def merge_shuffled(self, code: Expression, state: State, distance: int) -> State:
        """With the state of a later work-item of the same sub-group."""
        return self.merge(code, state, self.shuffled(code, state, f"item_index() + {distance}"))

    def shuffled(self, code: Expression, state: State, item: str) -> State:
        def taken(x: Vector) -> str:
            put, get = (
                ("to_bits", "from_bits") if x.base == "float" else ("to_uint", f"to_{x.base}")
            )
            n = suffix(x.lanes)
            return f"{get}{n}(from_item{n}({put}{n}({x}), {item}))"

        return tuple(code.let(x.base, x.lanes, taken(x)) for x in state)

    def fold(self, code: Expression, state: State) -> State:
        """Merges lanes that ran through neighbouring elements of one row."""
        while (half := state[0].lanes // 2) > 0:
            named = [code.named(vector) for vector in state]
            low, high = (tuple(x.part(first, half) for x in named) for first in (0, half))
            state = self.merge(code, low, high)
        return state

    def finish(self, code: Expression, state: State, first: str) -> State:
        """The value and, if one is wanted, its index. Positions were counted from `first`."""
        return state

    def hand_over(self, code: Expression, state: State, first: str) -> State:
        """What a split leaves for the second launch."""
        return self.finish(code, state, first)

    def _tree(self, code: Expression, states: Sequence[State]) -> State:
        if len(states) == 1:
            return states[0]
        half = len(states) // 2
        return self.merge(code, self._tree(code, states[:half]), self._tree(code, states[half:]))


class Located(Monoid):
    """An extremum with its position. If nothing beats the identity, position 0 is right."""

    is_paired = True

    def identity(self, code: Expression, lanes: int) -> State:
        return (*super().identity(code, lanes), zero("int", lanes))

    def absorb(self, code: Expression, state: State, items: Items, position: str) -> State:
        for vector, distance in items:
            index = code.let("int", 1, f"{position} + {distance}" if distance else position, "i")
            state = self._chosen(code, self._beats(code, vector, state[0]), (vector, index), state)
        return state

    def merge(self, code: Expression, a: State, b: State) -> State:
        wins, loses = self._beats(code, b[0], a[0]), self._beats(code, a[0], b[0])
        earlier = code.combine("less", INT32, b[1], a[1])
        return self._chosen(
            code, code.let("int", wins.lanes, f"{wins} | ({earlier} & ~{loses})"), b, a
        )

    def fold(self, code: Expression, state: State) -> State:
        value, index = state
        return super().fold(
            code, (value, code.let("int", index.lanes, f"{index} + {ramp(index.lanes)}"))
        )

    def finish(self, code: Expression, state: State, first: str) -> State:
        return state[0], code.let("int", state[1].lanes, f"{state[1]} + {first}")

    def _beats(self, code: Expression, challenger: Vector, best: Vector) -> Vector:
        pair = (best, challenger) if self.kind == "max" else (challenger, best)
        if self.dtype.kind == "f" and "nan_tests" in code.signature.capabilities.features:
            # There a comparison is sure to fail for a NaN, which saves a test.
            loses = code.combine("less_equal", self.dtype, *pair[::-1])
            return code.let(
                "int", loses.lanes, f"({loses} | {code.combine('isnan', self.dtype, best)}) ^ 1"
            )
        better = code.combine("less", self.dtype, *pair)
        if self.dtype.kind != "f":
            return better
        new, old = (code.combine("isnan", self.dtype, x) for x in (challenger, best))
        return code.let("int", better.lanes, f"({better} | {new}) & ({old} ^ 1)")

    def _chosen(self, code: Expression, test: Vector, yes: State, no: State) -> State:
        return tuple(code.choose(test, *pair) for pair in zip(yes, no, strict=True))


class Keyed(Monoid):
    """An extremum of bytes with its position in the low bits, so one comparison finds both."""

    def __init__(self, kind: str) -> None:
        super().__init__(kind, INT32)
        # For a maximum the positions count down, so that the first of equals has the best key.
        self._sign, self._origin = (-1, KEYED_POSITIONS - 1) if kind == "max" else (1, 0)

    def absorb(self, code: Expression, state: State, items: Items, position: str) -> State:
        # A GPU multiplies beside its other integer work, and would turn a known factor into shifts.
        is_known = code.signature.capabilities.has_simd_compiler
        factor = code.signature.size("positions", KEYED_POSITIONS, is_known)
        keys = [
            (code.let("int", x.lanes, f"{x} * {factor} + {self._origin + self._sign * gap}"),)
            for x, gap in items
        ]
        (best,) = self._tree(code, keys)
        return self.merge(code, state, (self._moved(code, best, position),))

    def fold(self, code: Expression, state: State) -> State:
        # A lane that saw nothing must not wrap round from the worst key to the best.
        bound, limit = ("max", -(2**31) + 16) if self._sign < 0 else ("min", 2**31 - 17)
        (keys,) = state
        # With a scalar for the limit, Oclgrind sometimes computes other lanes wrongly.
        keys = code.let("int", keys.lanes, f"{bound}({keys}, make_{keys.type}({limit}))")
        return super().fold(code, (self._moved(code, keys, ramp(keys.lanes)),))

    def finish(self, code: Expression, state: State, first: str) -> State:
        (key,) = state
        position = f"({key} & {KEYED_POSITIONS - 1}) ^ {self._origin}"
        value = code.let("int", key.lanes, f"{key} >> {KEYED_POSITIONS.bit_length() - 1}")
        return value, code.let("int", key.lanes, f"({position}) + {first}")

    def _moved(self, code: Expression, keys: Vector, distance: object) -> Vector:
        return code.let("int", keys.lanes, f"{keys} {'-' if self._sign < 0 else '+'} {distance}")


class Scaled(Monoid):
    """A product of floats as a fraction and an exponent, so that no part of it overflows.

    Zeros, infinities and NaNs are fractions as they stand.
    """

    is_paired = True

    def identity(self, code: Expression, lanes: int) -> State:
        return (*super().identity(code, lanes), zero("int", lanes))

    def absorb(self, code: Expression, state: State, items: Items, position: str) -> State:
        # A work-item reads at most 64 at once, and each fraction is below 2.
        fractions, exponents = zip(*(self._split_any(code, x) for x, _ in items), strict=True)
        lanes = fractions[0].lanes
        product = code.let(fractions[0].base, lanes, " * ".join(map(str, fractions)))
        total = code.let("int", lanes, " + ".join(map(str, exponents)))
        return self.merge(code, state, (product, total))

    def merge(self, code: Expression, a: State, b: State) -> State:
        fraction, carry = self._split(code, code.combine("multiply", self.dtype, a[0], b[0]))
        return self.raised(code, (fraction, a[1]), code.combine("add", INT32, b[1], carry))

    def raised(self, code: Expression, state: State, exponent: Vector) -> State:
        total = code.combine("add", INT32, state[1], exponent)
        limited = _clamped(total, -_LARGEST_EXPONENT, _LARGEST_EXPONENT)
        return state[0], code.let("int", total.lanes, limited)

    def hand_over(self, code: Expression, state: State, first: str) -> State:
        return state

    def finish(self, code: Expression, state: State, first: str) -> State:
        fraction, exponent = state
        lanes, n = fraction.lanes, suffix(fraction.lanes)
        # A compiler may multiply the two factors first, and their infinity must not meet a zero.
        is_normal = self._field(code, fraction)[1]
        whole = code.let("int", lanes, f"{_clamped(exponent, -252, 254)} * {is_normal}")
        parts = (f"({whole} >> 1)", f"(({whole} + 1) >> 1)")
        low, high = (f"from_bits{n}(to_uint{n}(({part} + 127) << 23))" for part in parts)
        return (code.let("float", lanes, f"{fraction} * {low} * {high}"),)

    def _field(self, code: Expression, x: Vector) -> State:
        """The exponent's bits, and whether they are those of a normal number."""
        n = suffix(x.lanes)
        field = code.let("int", x.lanes, f"to_int{n}(to_bits{n}({x}) >> 23u) & 255")
        return field, code.let("int", x.lanes, f"min(({field} + 1) & 254, make_int{n}(1))")

    def _split(self, code: Expression, x: Vector) -> State:
        n, (field, is_normal) = suffix(x.lanes), self._field(code, x)
        exponent = code.let("int", x.lanes, f"({field} - 127) * {is_normal}")
        bits = f"to_bits{n}({x}) - (to_uint{n}({exponent}) << 23u)"
        return code.let("float", x.lanes, f"from_bits{n}({bits})"), exponent

    def _split_any(self, code: Expression, x: Vector) -> State:
        """Makes a denormal a normal number first."""
        is_normal = self._field(code, x)[1]
        lifted = code.choose(is_normal, x, code.let("float", x.lanes, f"{x} * 16777216.0f"))
        fraction, exponent = self._split(code, lifted)
        return fraction, code.let("int", x.lanes, f"{exponent} + ({is_normal} - 1) * 24")


class ScaledDoubles(Scaled):
    """The same for doubles, whose bits the dialect takes apart."""

    def finish(self, code: Expression, state: State, first: str) -> State:
        return (code.let("double", state[0].lanes, f"ldexp({state[0]}, {state[1]})"),)

    def _split(self, code: Expression, x: Vector) -> State:
        n = suffix(x.lanes)
        exponent = code.let("int", x.lanes, f"double_exponent{n}({x})")
        return code.let("double", x.lanes, f"double_fraction{n}({x}, {exponent})"), exponent

    def _split_any(self, code: Expression, x: Vector) -> State:
        size, least = code.combine("abs", FLOAT64, x), Vector("0x1p-1022", "double", 1)
        is_tiny = code.combine("less", FLOAT64, size, least)
        lifted = code.choose(is_tiny, code.let("double", x.lanes, f"{x} * 0x1p52"), x)
        fraction, exponent = self._split(code, lifted)
        return fraction, code.let("int", x.lanes, f"{exponent} - {is_tiny} * 52")


def monoid_of(op: Reduce, dtype: DType) -> Monoid:
    if op.monoid == "prod" and dtype.kind == "f":
        return (ScaledDoubles if dtype == FLOAT64 else Scaled)(op.monoid, dtype)
    if not op.gives_index:
        return Monoid(op.monoid, dtype)
    kind = op.monoid.removeprefix("arg")
    return Keyed(kind) if dtype.itemsize == 1 else Located(kind, dtype)


def _clamped(x: Vector, lowest: int, highest: int) -> str:
    return f"clamp({x}, make_{x.type}({lowest}), make_{x.type}({highest}))"
