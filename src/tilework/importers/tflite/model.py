"""What a TFLite file says, as plain frozen values."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
from flatbuffers import flexbuffers

from tilework.core.errors import INCONSISTENCIES, ModelError, UnsupportedError
from tilework.core.spec import Quant
from tilework.core.types import SUPPORTED, Array, DType, Shape, extremes
from tilework.graph.build import Value

#: The bits of the types that share bytes. They are widened to int8 as they are read.
PACKED = {"int4": 4, "int2": 2}
#: By the schema's names, in lower case.
DTYPES = {dtype.name: dtype for dtype in SUPPORTED}
DTYPES |= dict.fromkeys(PACKED, np.dtype("int8"))


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """`signature` is `shape` with -1 for each size that may change. Tensors compare by identity."""

    name: str
    type: str
    shape: Shape
    signature: Shape
    scales: Array
    zero_points: Array
    quantized_axis: int
    is_variable: bool
    content: Array | None
    #: What Tilework lacks to read this tensor, if anything.
    needs: str | None
    #: Of a matrix that is quantized in blocks along its rows: their size, and their scales.
    blocks: tuple[int, Array] | None = None

    def __repr__(self) -> str:
        return repr(self.name)

    @property
    def dtype(self) -> DType:
        if self.type not in DTYPES:
            raise UnsupportedError(f"the type {self.type}")
        return DTYPES[self.type]

    @property
    def is_quantized(self) -> bool:
        return self.dtype.kind in "iu" and bool(self.scales.any())

    @property
    def is_coded(self) -> bool:
        """Whether arithmetic takes it for codes. An int16 may also be a plain number."""
        return self.type in ("int8", "uint8", *PACKED) or (
            self.type == "int16" and self.is_quantized
        )

    @cached_property
    def quant(self) -> Quant:
        """The checked quantization, for the operators that need one."""
        if self.blocks:
            raise UnsupportedError("blockwise quantization")
        if not self.is_quantized:
            raise UnsupportedError(f"{self.type} without quantization")
        if not np.all(np.isfinite(self.scales) & (self.scales > 0)):
            raise ModelError(f"the tensor {self} has a scale that is not positive and finite")
        lowest, highest = extremes(self.dtype)
        zeros = self.zero_points
        if zeros.size not in (1, self.scales.size) or np.any((zeros < lowest) | (zeros > highest)):
            raise ModelError(f"the zero points of the tensor {self} do not suit it")
        if self.scales.size == 1:
            return Quant(self.scales, zeros)
        if self.shape[self.quantized_axis :][:1] != self.scales.shape or self.quantized_axis < 0:
            raise ModelError(f"the tensor {self} does not have one scale for each channel")
        return Quant(self.scales, zeros, self.quantized_axis)

    @property
    def scale(self) -> np.float32:
        """A float32, so that arithmetic on it rounds as LiteRT's tables and float steps do."""
        return np.float32(self._whole()[0].item())

    @property
    def step(self) -> float:
        """The scale as a float64, which LiteRT works out fixed-point multipliers in."""
        return float(self.scale)

    @property
    def zero(self) -> int:
        return self._whole()[1].item()

    def _whole(self) -> tuple[Array, Array]:
        if self.quant.axis is not None:
            raise UnsupportedError("an activation with a scale for each channel")
        return self.quant.arrays(0)


@dataclass(frozen=True)
class Options:
    """An operator's options under the schema's names. With no table, each is 0, as in LiteRT."""

    fields: Mapping[str, Any] | None

    def __getattr__(self, name: str) -> Any:
        if self.fields is None:
            return 0
        if name not in self.fields:
            raise ModelError(f"its options have no {name}")
        return self.fields[name]


class Function(Protocol):
    """A subgraph that is ready to trace."""

    subgraph: Subgraph

    def __call__(self, inputs: Sequence[Value]) -> list[Value]: ...


@dataclass(frozen=True)
class Node:
    """One use of an operator. An absent optional input is `None`."""

    operator: str
    name: str
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor, ...]
    intermediates: tuple[Tensor, ...]
    options: Options
    custom_options: bytes
    #: For control flow: the subgraphs that the options name, each as a function of values.
    bodies: Mapping[str, Function] = field(default_factory=dict)
    #: Whether an integer depends on the last bit of a float result.
    is_exact: bool = False
    #: For a recurrent layer: whether its variables count only in a call that takes one step.
    forgets_sequences: bool = False
    #: The user's own function for it, which takes the node and its inputs.
    supplied: Callable[..., Any] | None = None

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    def input(self, position: int = 0) -> Tensor:
        tensor = self.inputs[position] if position < len(self.inputs) else None
        if tensor is None:
            raise ModelError(f"its input {position} is missing")
        return tensor

    def setting(self, name: str, default: float | None = None) -> Any:
        """A number among the options of a custom operator, which are a flexbuffer map."""
        try:
            entry = flexbuffers.GetRoot(self.custom_options).AsMap[name]
            if entry.IsBool or entry.IsNumeric:
                return entry.Value
        except KeyError:
            if default is not None:
                return default
        except (struct.error, AssertionError, *INCONSISTENCIES) as error:
            raise ModelError(f"its options are damaged: {error}") from error
        raise ModelError(f"its options have no {name}")


@dataclass(frozen=True)
class Subgraph:
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    nodes: tuple[Node, ...]
    #: All of them by their indices, in a subgraph that is as the file has it.
    tensors: tuple[Tensor, ...] = ()


class Signature(NamedTuple):
    """A subgraph's index, and its tensors' indices under the signature's own names."""

    subgraph: int
    inputs: dict[str, int]
    outputs: dict[str, int]


class Header(NamedTuple):
    signatures: dict[str, Signature]
    #: The entries that are text.
    metadata: dict[str, str]
    operators: list[str]
