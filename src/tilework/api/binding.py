"""ONNX Runtime's `OrtValue` and `IOBinding`, for arrays on the host."""

import ctypes
import math
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
from onnx import helper

from tilework.core.errors import InputError, UnsupportedError
from tilework.core.types import Array

_SPELLINGS = {"float32": "float", "float64": "double"}


class OrtValue:
    """A result, which a later call takes as an input too."""

    def __init__(self, content: Any) -> None:
        self._content = content

    def numpy(self) -> Any:
        return self._content

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        array = np.asarray(self._content, dtype)
        return array.copy() if copy else array

    def __dlpack__(self, **options: Any) -> Any:
        return self._content.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._content.__dlpack_device__()

    def data_ptr(self) -> int:
        return int(self._content.ctypes.data)

    def tensor_size_in_bytes(self) -> int:
        return int(self._content.nbytes)

    def element_type(self) -> int:
        return helper.np_dtype_to_tensor_dtype(self._content.dtype)

    def update_inplace(self, array: Any) -> None:
        self._content[...] = array

    def shape(self) -> list[int]:
        return list(self._content.shape)

    def data_type(self) -> str:
        name = self._content.dtype.name
        return f"tensor({_SPELLINGS.get(name, name)})"

    def device_name(self) -> str:
        return "cpu"

    def is_tensor(self) -> bool:
        return isinstance(self._content, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._content, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def has_value(self) -> bool:
        return self._content is not None


def unwrapped(item: Any) -> Any:
    """The array in an `OrtValue`, ours or ONNX Runtime's. Anything else stays as it is."""
    return item.numpy() if type(item).__name__ == "OrtValue" else item


class IOBinding:
    """Inputs and outputs that stay bound from one run to the next."""

    def __init__(self) -> None:
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, Any] = {}
        self._results: list[Any] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self._inputs[name] = ortvalue

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Any,
        buffer_ptr: int,
    ) -> None:
        self._inputs[name] = _memory(name, device_type, element_type, shape, buffer_ptr)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Any = None,
        buffer_ptr: int | None = None,
    ) -> None:
        place = name, device_type, element_type, shape, buffer_ptr
        self._outputs[name] = OrtValue(_memory(*place)) if buffer_ptr else None

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self._outputs[name] = ortvalue

    def run(self, run: Callable[[list[str], dict[str, Any]], list[Any]]) -> None:
        if not self._outputs:
            raise InputError("no output is bound")
        results = run(list(self._outputs), self._inputs)
        self._results = list(map(_delivered, self._outputs, self._outputs.values(), results))

    def get_outputs(self) -> list[Any]:
        """No copies: the binding holds each until its next run, so its address may be bound."""
        if not self._results:
            raise InputError("there are no outputs yet: call run_with_iobinding first")
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [deepcopy(value.numpy()) for value in self.get_outputs()]

    def synchronize_inputs(self) -> None:
        """There is nothing to wait for."""

    def synchronize_outputs(self) -> None:
        """There is nothing to wait for."""

    def clear_binding_inputs(self) -> None:
        self._inputs = {}

    def clear_binding_outputs(self) -> None:
        self._outputs, self._results = {}, []


def _delivered(name: str, target: Any, result: Any) -> Any:
    if target is None:
        return OrtValue(result)
    array = target.numpy()
    if (array.shape, array.dtype) != (result.shape, result.dtype):
        raise InputError(f"output {name!r} is {result.dtype} of shape {result.shape}")
    target.update_inplace(result)
    return target


def _memory(name: str, device_type: str, element_type: Any, shape: Any, address: Any) -> Array:
    """A view of the caller's memory, which must outlast the binding, as in ONNX Runtime."""
    if device_type != "cpu":
        raise UnsupportedError(f"{name!r} is in {device_type}'s memory: bind the host's instead")
    try:
        is_code = isinstance(element_type, int)
        dtype = helper.tensor_dtype_to_np_dtype(element_type) if is_code else np.dtype(element_type)
        size = math.prod(shape) * dtype.itemsize
        if element_type is None or dtype.kind not in "biuf" or (size and not address > 0):
            raise ValueError
        memory = (ctypes.c_char * size).from_address(address) if size else bytearray()
        return np.ndarray(tuple(shape), dtype, memory)
    except (KeyError, TypeError, ValueError, OverflowError):
        raise InputError(f"{name!r} needs a type of numbers, a shape and an address") from None
