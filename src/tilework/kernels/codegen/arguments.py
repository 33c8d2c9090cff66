"""A kernel's integer arguments: all that differs between layers which share its program."""

from collections import Counter
from collections.abc import Hashable, Sequence

from tilework.core.capabilities import Capabilities
from tilework.core.errors import DeviceError
from tilework.core.symbols import is_open, maximum
from tilework.core.types import FLOAT32, INT32, Array
from tilework.kernels.codegen.ranges import Range, wrapped
from tilework.kernels.codegen.vector import Vector, arithmetic_type, zero


class Arguments:
    def __init__(self, capabilities: Capabilities) -> None:
        self.capabilities = capabilities
        #: By name, in the order in which the kernel takes them.
        self.arguments: dict[str, int] = {}
        #: Statements for the top of the kernel, which make each divisor of its two arguments.
        self.divisors: list[str] = []
        self._names: dict[Hashable, str] = {}
        self._uses: Counter[str] = Counter()

    def argument(self, role: str, value: int, key: object = None, name: str = "") -> str:
        """The name of a run-time `int`. Equal values with one role and key are one argument."""
        if not (Range(value, value).fits() or -(2**31) <= value < 2**31):
            raise DeviceError(
                f"a kernel's {role}, {value!r}, is more than 32-bit indices can reach"
            )
        return self._argument((role, value, key), value, name or role)

    def _argument(self, key: Hashable, value: int, name: str) -> str:
        if key not in self._names:
            self.arguments[self._named(key, name)] = value
        return self._names[key]

    def _named(self, key: Hashable, name: str) -> str:
        self._uses[name] += 1
        self._names[key] = name if self._uses[name] == 1 else f"{name}_{self._uses[name]}"
        return self._names[key]

    def size(self, role: str, value: int, fixed: bool) -> str:
        """A literal if `value` follows from the weights, else an argument."""
        return str(value) if fixed and not is_open(value) else self.argument(role, value)

    def word(self, role: str, value: int, name: str, key: object = None) -> str:
        """An argument that the caller has proved, or wrapped, to be within 32 bits."""
        return self._argument((role, value, key), value, name)

    def quotient(self, dividend: str, divisor: int, fixed: bool = False, name: str = "row") -> str:
        """Divides an `int` that is not negative, without a division instruction."""
        if not is_open(divisor):
            if divisor == 1:
                return dividend
            if fixed:
                return f"to_int(to_uint({dividend}) / {divisor}u)"
            if divisor in (2, 4, 8, 16):
                return f"({dividend} >> {divisor.bit_length() - 1})"
        return f"quotient({dividend}, {self._divisor(divisor, None, name)})"

    def any_quotient(self, dividend: str, divisor: int, name: str) -> str:
        """The same text for every divisor, so that layers which differ in it share a program."""
        return f"quotient({dividend}, {self._divisor(divisor, name, name)})"

    def _divisor(self, divisor: int, key: object, name: str) -> str:
        key = "divisor", divisor, key
        if key not in self._names:
            # An open divisor is 0 where a part of the step is empty.
            divisor = maximum(divisor, 1)
            shift = (divisor - 1).bit_length()
            multiplier = wrapped((((1 << shift) - divisor) << 32) // divisor + 1)
            parts = (
                self._argument((key, part), value, f"{name}_{part}")
                for part, value in (("multiplier", multiplier), ("shift", shift))
            )
            declared = self._named(key, f"{name}_divisor")
            self.divisors.append(f"int2 {declared} = make_int2({', '.join(parts)});")
        return self._names[key]

    def peel(self, counter: str, axes: Sequence[tuple[str, int]]) -> str:
        """Statements that define an `int` for each axis, fastest first, and leave the rest."""
        return "\n".join(
            f"int {name} = {counter};\n{counter} = {self.any_quotient(name, size, name)};\n"
            f"{name} -= {counter} * {self.argument(f'{name}_count', size)};"
            for name, size in axes
        )

    def scalar(self, array: Array, role: str = "scalar") -> Vector:
        """A constant as an argument, so that layers which differ only in it share a program."""
        base = arithmetic_type(array.dtype, self.capabilities)
        if not any(array.tobytes()):
            return zero(base)
        if base == "float":
            bits = self.argument(role, array.astype(FLOAT32).view(INT32).item())
            return Vector(f"from_bits(to_uint({bits}))", base, 1)
        if base == "double":
            low, high = (self.argument(role, x) for x in array.reshape(1).view(INT32).tolist())
            return Vector(f"unpack_double(to_uint2(make_int2({low}, {high})))", base, 1)
        value = int(array.item())
        low = self.argument(role, wrapped(value))
        if base in ("long", "wide"):
            high = self.argument(role, value >> 32)
            return Vector(f"unpack_long(to_uint2(make_int2({low}, {high})))", base, 1)
        return Vector(f"to_uint({low})" if base == "uint" else low, base, 1)
