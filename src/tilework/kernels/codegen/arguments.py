"""A kernel's integer arguments: all that differs between layers which share its program."""

from collections import Counter
from collections.abc import Sequence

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
        self._names: dict[tuple[str, int, object], str] = {}
        self._uses: Counter[str] = Counter()

    def argument(self, hint: str, value: int, key: object = None) -> str:
        """The name of a run-time `int`. Equal values under one hint and key share a name."""
        if not (Range(value, value).fits() or -(2**31) <= value < 2**31):
            raise DeviceError(
                f"a kernel's {hint}, {value!r}, is more than 32-bit indices can reach"
            )
        return self._named(hint, value, key)

    def _named(self, hint: str, value: int, key: object = None) -> str:
        if (hint, value, key) not in self._names:
            earlier = self._uses[hint]
            self._uses[hint] += 1
            name = self._names[hint, value, key] = f"{hint}_{earlier}" if earlier else hint
            self.arguments[name] = value
        return self._names[hint, value, key]

    def size(self, hint: str, value: int, fixed: bool) -> str:
        """A literal if `value` follows from the weights, else an argument."""
        return str(value) if fixed and not is_open(value) else self.argument(hint, value)

    def number(self, hint: str, value: int) -> str:
        """Modulo 2**32. It is a literal if it is common enough to be worth a kernel of its own."""
        value = wrapped(value)
        is_common = not is_open(value) and (abs(value) <= 4 or abs(value) in (8, 16))
        return str(value) if is_common else self._named(hint, value)

    def quotient(self, dividend: str, divisor: int, fixed: bool = False) -> str:
        """Divides an `int` that is not negative, without a division instruction."""
        if is_open(divisor):
            return self.any_quotient(dividend, divisor, divisor)
        if divisor == 1:
            return dividend
        if fixed:
            return f"to_int(to_uint({dividend}) / {divisor}u)"
        shift = (divisor - 1).bit_length()
        if divisor == 1 << shift and shift <= 4:
            return f"(({dividend}) >> {shift})"
        return self.any_quotient(dividend, divisor, divisor)

    def any_quotient(self, dividend: str, divisor: int, key: object) -> str:
        """The same text for every divisor, so that layers which differ in it share a program."""
        # An open divisor is 0 where a part of the step is empty.
        divisor = maximum(divisor, 1)
        shift = (divisor - 1).bit_length()
        magic = (((1 << shift) - divisor) << 32) // divisor + 1
        names = self._named("magic", wrapped(magic), key), self._named("shift", shift, key)
        return f"quotient({dividend}, {names[0]}, {names[1]})"

    def peel(self, counter: str, axes: Sequence[tuple[str, int]]) -> str:
        """Statements that define an `int` for each axis, fastest first, and leave the rest."""
        return "\n".join(
            f"int {name} = {counter};\n{counter} = {self.any_quotient(name, size, name)};\n"
            f"{name} -= {counter} * {self.argument(f'{name}_count', size)};"
            for name, size in axes
        )

    def scalar(self, array: Array) -> Vector:
        """A constant as an argument, so that layers which differ only in it share a program."""
        base = arithmetic_type(array.dtype, self.capabilities)
        if not any(array.tobytes()):
            return zero(base)
        if base == "float":
            bits = self.argument("scalar", array.astype(FLOAT32).view(INT32).item())
            return Vector(f"from_bits(to_uint({bits}))", base, 1)
        if base == "double":
            low, high = (self.argument("scalar", x) for x in array.reshape(1).view(INT32).tolist())
            return Vector(f"unpack_double(to_uint2(make_int2({low}, {high})))", base, 1)
        value = int(array.item())
        low = self.argument("scalar", wrapped(value))
        if base in ("long", "wide"):
            high = self.argument("scalar", value >> 32)
            return Vector(f"unpack_long(to_uint2(make_int2({low}, {high})))", base, 1)
        return Vector(f"to_uint({low})" if base == "uint" else low, base, 1)
