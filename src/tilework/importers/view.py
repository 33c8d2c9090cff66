"""Which part of a file a model runs, and with which of the user's operators."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilework.core.spec import Quant
from tilework.core.types import DType
from tilework.graph.value import Value

#: A value, and what its codes stand for. An absent input is `None`.
Operand = tuple[Value, Quant | None] | None
#: The type and the quantization that a file wants of a result, if it is quantized.
Codes = tuple[DType, Quant] | None
#: A user's operator. It takes the inputs, the attributes by name, and each output's `Codes`.
Supplied = Callable[[Sequence[Operand], Mapping[str, Any], Sequence[Codes]], tuple[Value, ...]]


@dataclass(frozen=True)
class Entry:
    """A TFLite subgraph as an interpreter runs it. Its caller keeps the resource variables."""

    subgraph: int
    #: The indices of the tensors to give.
    outputs: tuple[int, ...]
    #: With these, the inputs have so many axes each, all of open size.
    ranks: tuple[int, ...] | None = None


@dataclass(frozen=True)
class View:
    #: A TFLite signature's name, or an interpreter's entry.
    entry: str | Entry | None = None
    #: By ONNX's domain and name. TFLite's have no domain.
    operators: Mapping[tuple[str, str], Supplied] = field(default_factory=dict)


WHOLE = View()
