"""The tensor that users hold: data on a device, or a value of the function being traced.

Its methods import the operators by name as they run. The package itself would not do: after an
interrupted first import, this module lives on, while the package is made anew.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tilework.api.shapes import TracedShape
from tilework.backends.device import Device
from tilework.core.errors import InputError
from tilework.core.spec import Quant, Spec
from tilework.core.symbols import is_open
from tilework.core.types import Array, DType, Scalar, Shape, array_of, unnarrowed
from tilework.graph.evaluate import known
from tilework.graph.value import Value
from tilework.runtime.resident import Resident

_DLPACK_HOST = (1, 0)


def _operator(name: str, *, swapped: bool = False) -> Callable[[Tensor, TensorLike], Tensor]:
    def method(self: Tensor, other: TensorLike) -> Tensor:
        is_plain = isinstance(other, np.generic | int | float | list | tuple)
        if not (is_plain or hasattr(other, "__dlpack__")):
            return NotImplemented
        operands = (other, self) if swapped else (self, other)
        from tilework.api.arithmetic import binary

        return binary(name, *operands)

    return method


def _operators(name: str) -> tuple[Callable[[Tensor, TensorLike], Tensor], ...]:
    return _operator(name), _operator(name, swapped=True)


class Tensor:
    """An immutable tensor on a device. `tw.tensor` and the operators make them.

    Inside a function given to `tw.compile`, a tensor has a shape and a type but no content yet.
    """

    __slots__ = ("__weakref__", "_data", "_quant", "_tracer")

    # NumPy defers to the reflected operators, so `array + tensor` stays on the device.
    __array_priority__ = 1000

    def __init__(
        self, data: Resident | Value, quant: Quant | None = None, tracer: object = None
    ) -> None:
        """`tracer` only tells apart the traces that values belong to."""
        if not isinstance(data, Resident | Value):
            raise InputError("make a Tensor with tw.tensor(array)")
        self._data = data
        self._quant = quant
        self._tracer = tracer

    @property
    def shape(self) -> Shape:
        shape = self._data.form.shape
        return TracedShape(shape) if self._tracer and any(map(is_open, shape)) else shape

    @property
    def dtype(self) -> DType:
        return self._data.form.dtype

    @property
    def quant(self) -> Quant | None:
        """What the integer codes stand for, if the tensor is quantized."""
        return self._quant

    @property
    def ndim(self) -> int:
        return len(self._data.form.shape)

    @property
    def size(self) -> int:
        return int(self._data.form.size)

    @property
    def device(self) -> Device | None:
        """Where the data is; `None` while tracing."""
        return self._data.device if isinstance(self._data, Resident) else None

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def numpy(self) -> Array:
        """A new array with the tensor's content; raw codes if it is quantized."""
        if isinstance(self._data, Resident):
            return self._data.download()
        if not self._data.is_constant:
            raise InputError(
                "a traced tensor has no values to read: return it from the compiled function, "
                "or choose between results with tw.where"
            )
        return np.array(known(self._data), order="C")

    def item(self) -> Scalar:
        """The only element, as a Python number."""
        if self.size != 1:
            raise InputError(f"a tensor of shape {self.shape} is not one number")
        return self.numpy().item()

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        """The same elements under another shape, with no copy."""
        from tilework.api.movement import reshape

        return reshape(self, _gathered(shape))

    def transpose(self, *axes: int | Sequence[int] | None) -> Tensor:
        from tilework.api.movement import transpose

        return transpose(self, _gathered(axes) if axes else None)

    def astype(self, dtype: DTypeLike) -> Tensor:
        """NumPy's conversion of what `numpy()` gives; `tw.dequantize` gives real values."""
        from tilework.api.arithmetic import astype

        return astype(self, dtype)

    def __getitem__(self, index: Any) -> Tensor:
        from tilework.api.indexing import select

        return select(self, index)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise InputError("a tensor cannot become an array without a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        """A copy on the host, for `torch.from_dlpack` and its like."""
        if copy is False:
            raise BufferError("a tensor cannot be exported without a copy")
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_HOST

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __repr__(self) -> str:
        place = "traced" if self.device is None else f"on {self.device.id}"
        quantized = ", quantized" if self.quant else ""
        return f"<Tensor {Spec(self.shape, self.dtype)}{quantized}, {place}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.numpy(), self.device and self.device.id, self.quant)

    def __pos__(self) -> Tensor:
        return self

    def __neg__(self) -> Tensor:
        from tilework.api.arithmetic import unary

        return unary("negative", self)

    def __abs__(self) -> Tensor:
        from tilework.api.arithmetic import unary

        return unary("abs", self)

    def __invert__(self) -> Tensor:
        from tilework.api.arithmetic import unary

        return unary("invert", self)

    def __matmul__(self, other: TensorLike) -> Tensor:
        from tilework.api.linear import matmul

        return matmul(self, other)

    def __rmatmul__(self, other: TensorLike) -> Tensor:
        from tilework.api.linear import matmul

        return matmul(other, self)

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("subtract")
    __mul__, __rmul__ = _operators("multiply")
    __truediv__, __rtruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__ = _operators("floor_divide")
    __mod__, __rmod__ = _operators("remainder")
    __pow__, __rpow__ = _operators("power")
    __lshift__, __rlshift__ = _operators("shift_left")
    __rshift__, __rrshift__ = _operators("shift_right")
    __and__, __rand__ = _operators("and")
    __or__, __ror__ = _operators("or")
    __xor__, __rxor__ = _operators("xor")
    __lt__, __gt__ = _operators("less")
    __le__, __ge__ = _operators("less_equal")
    __eq__ = _operator("equal")  # type: ignore[assignment]
    __ne__ = _operator("not_equal")  # type: ignore[assignment]


TensorLike = Tensor | ArrayLike


def as_doubles(operand: TensorLike) -> TensorLike:
    """Keeps an array, a list or a NumPy scalar of float64 from being narrowed."""
    if isinstance(operand, Tensor) or np.ma.is_masked(operand):
        return operand
    try:
        array = array_of(operand)
    except (TypeError, ValueError):
        # Whatever takes the operand says what is wrong with it.
        return operand
    return unnarrowed(array) if array.dtype.kind == "f" else operand


def _gathered(arguments: tuple[Any, ...]) -> Any:
    """NumPy's methods take `f(2, 3)` and `f((2, 3))` alike."""
    return arguments[0] if len(arguments) == 1 else arguments


def _restore(array: Array, device: str | None, quant: Quant | None) -> Tensor:
    from tilework.api.creation import tensor

    return tensor(unnarrowed(array), device=device, quant=quant)
