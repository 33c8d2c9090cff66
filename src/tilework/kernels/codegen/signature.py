"""What one kernel takes: its buffers, its packed constants and its integer arguments."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilework.core.capabilities import Capabilities
from tilework.core.errors import DeviceError
from tilework.core.kernel import KernelText
from tilework.core.spec import Form
from tilework.core.symbols import is_open, maximum
from tilework.core.templates import Vocabulary, template
from tilework.core.types import FLOAT32, INT32, INT64, UINT8, Array, DType
from tilework.graph.evaluate import known
from tilework.graph.fused import widens_halves
from tilework.graph.value import Value, apply, at_run_time
from tilework.kernels.codegen.ranges import Range, wrapped
from tilework.kernels.codegen.vector import Vector, arithmetic_type, zero
from tilework.kernels.codegen.views import View
from tilework.ops.base import Op
from tilework.ops.movement import Reshape

# The widest vector, which is read whole even at a tensor's end: sixteen lanes of eight bytes.
_PART_ALIGNMENT = 128
_OUTPUT = "result"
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


@dataclass(frozen=True, eq=False)
class Kernel(Op):
    """One launch. Its inputs are bound to its buffers in order, and then its output."""

    text: KernelText
    groups: int
    arguments: tuple[int, ...]
    form: Form

    @property
    def name(self) -> str:
        return self.text.name

    def infer(self, *inputs: Form) -> Form:
        return self.form

    def reference(self, *inputs: Array) -> Array:
        raise NotImplementedError("a launch is checked through the step that it belongs to")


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
    packed = np.zeros(pack.form.nbytes, UINT8)
    offset = 0
    for part in pack.inputs:
        array = known(part)
        packed[offset : offset + array.nbytes].view(part.dtype).reshape(part.shape)[...] = array
        offset += _aligned_bytes(part.form)
    return packed


class Signature:
    """Collects what a kernel needs while its template is filled in."""

    def __init__(self, capabilities: Capabilities, constants: Sequence[Value] = ()) -> None:
        """Launches that are given the same `constants` share one buffer of them."""
        self.capabilities = capabilities
        #: The values that have been asked whether they are strided views of a parameter.
        self.views: dict[Value, View | None] = {}
        self.writes_unaligned = False
        self._buffers: dict[Value, str] = {}
        self._constants: dict[bytes, tuple[Value, int]] = {}
        self._apart: dict[bytes, Value] = {}
        self._packed_bytes = 0
        self._arguments: dict[tuple[str, int, object], tuple[str, int]] = {}
        for constant in constants:
            self.storage(constant)

    def argument(self, hint: str, value: int, key: object = None) -> str:
        """The name of a run-time `int`. Equal values under one hint and key share a name."""
        if not (Range(value, value).fits() or -(2**31) <= value < 2**31):
            raise DeviceError(
                f"a kernel's {hint}, {value!r}, is more than 32-bit indices can reach"
            )
        return self._named(hint, value, key)

    def _named(self, hint: str, value: int, key: object = None) -> str:
        if argument := self._arguments.get((hint, value, key)):
            return argument[0]
        earlier = sum(other[0] == hint for other in self._arguments)
        name = f"{hint}_{earlier}" if earlier else hint
        self._arguments[hint, value, key] = name, value
        return name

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
        if value.digest not in self._constants:
            self._constants[value.digest] = value, self._packed_bytes
            self._packed_bytes += _aligned_bytes(value.form)
        offset = self._constants[value.digest][1] // value.dtype.itemsize
        return Storage(_CONSTANTS, value.dtype, value.size, offset)

    def output(self, form: Form) -> Storage:
        return Storage(_OUTPUT, form.dtype, form.size)

    def launch(
        self, path: str, name: str, form: Form, groups: int, group_size: int, **fields: object
    ) -> Value:
        """Fills in a template. Its lines that start with `GROUP_SHARED` declare local memory."""
        rendered = template(f"kernels/{path}").render(
            signature=self, result=self.output(form), groups=groups, group_size=group_size, **fields
        )
        lines = [line.strip() for line in rendered.splitlines()]
        body = "\n".join(line for line in lines if line and not line.startswith("GROUP_SHARED"))
        local_memory = "\n".join(line for line in lines if line.startswith("GROUP_SHARED"))
        buffers = dict(self._buffers)
        if f"{_CONSTANTS}_" in body or f"{_CONSTANTS}," in body:
            buffers[apply(Packed(), *(part for part, _ in self._constants.values()))] = _CONSTANTS
        arguments = dict(self._arguments.values())
        names, values = tuple(arguments), tuple(arguments.values())
        functions = _prelude(self.capabilities.features).definitions(body)
        text = KernelText(
            name,
            (*buffers.values(), _OUTPUT),
            names,
            group_size,
            functions,
            local_memory,
            body,
            writes_unaligned=self.writes_unaligned,
        )
        return at_run_time(Kernel(text, groups, values, form), *buffers)


def stored(value: Value) -> Value:
    """The tensor in memory behind reshapes and the widening of halves, which cost nothing."""
    while isinstance(value.op, Reshape) or widens_halves(value):
        value = value.inputs[0]
    return value


@functools.cache
def _prelude(features: frozenset[str]) -> Vocabulary:
    parts = ("integer", "wide", "float", "transcendental")
    paths = (f"kernels/prelude/{part}.jinja" for part in parts)
    return Vocabulary(*paths, features=features, accurate_math="accurate_math" in features)


def _aligned_bytes(form: Form) -> int:
    return -(-form.nbytes // _PART_ALIGNMENT) * _PART_ALIGNMENT
