"""The table of operators, and what happens around every call of one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from tilework.core.errors import ModelError, UnsupportedError
from tilework.core.types import FLOAT16, FLOAT32, Shape
from tilework.graph.build import Value, convert
from tilework.importers.tflite import consistency
from tilework.importers.tflite.model import PACKED, Node, Tensor
from tilework.importers.tflite.reader import UNKNOWN_OPTIONS

Types = tuple[str, ...]

FLOAT: Types = ("float32",)
CODES: Types = ("int8", "uint8")
SIXTEEN: Types = ("int16",)
INDICES: Types = ("int32", "int64")
BOOLEAN: Types = ("bool",)
COMPLEX: Types = ("complex64",)
INTEGERS: Types = (*CODES, "int16", "uint16", *INDICES, "uint32")
NUMBERS: Types = (*FLOAT, "float16", *INTEGERS)
REAL: Types = (*NUMBERS, "float64", *BOOLEAN)
ANY: Types = REAL + COMPLEX

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Complex:
    """A complex64 tensor, which the graph holds as two of float32."""

    real: Value
    imaginary: Value

    @property
    def shape(self) -> Shape:
        return self.real.shape


@dataclass(frozen=True)
class Operator:
    """`build(node, *inputs)` gives a value, or a tuple of them.

    `types` are those that the input at `typed_by` may have. An operator that `moves` only
    rearranges elements, so it is applied to each part of a complex tensor.
    """

    build: Callable[..., Any]
    types: Types
    typed_by: int
    moves: bool


OPERATORS: dict[str, Operator] = {}


def operator(
    name: str, types: Types, *, typed_by: int = 0, moves: bool = False
) -> Callable[[Function], Function]:
    def register(build: Function) -> Function:
        OPERATORS[name] = Operator(build, types, typed_by, moves)
        return build

    return register


def movement(name: str, *, typed_by: int = 0) -> Callable[[Function], Function]:
    return operator(name, ANY, typed_by=typed_by, moves=True)


def find(node: Node) -> Operator:
    """The node's operator, if Tilework has it for these tensors."""
    if node.supplied:
        return Operator(node.supplied, ANY, 0, moves=False)
    if node.operator not in OPERATORS:
        raise UnsupportedError("no such operator")
    found = OPERATORS[node.operator]
    if unknown := (node.options.fields or {}).get(UNKNOWN_OPTIONS):
        raise UnsupportedError(f"the option {', '.join(unknown)}")
    for tensor in filter(None, node.inputs + node.outputs):
        if tensor.needs:
            raise UnsupportedError(tensor.needs)
    if not node.inputs or (kind := node.input(found.typed_by).type) in found.types:
        return found
    if kind == "float16" and "float32" in found.types and node.operator != "BITCAST":
        return replace(found, build=partial(_in_float32, found))
    raise UnsupportedError(f"the type {kind}")


def build(node: Node, *inputs: Any) -> tuple[Any, ...]:
    found = find(node)
    if not node.supplied:
        consistency.check(node)
    if found.moves and any(isinstance(x, Complex) for x in inputs):
        real = _results(found, node, [x.real if isinstance(x, Complex) else x for x in inputs])
        imaginary = [x.imaginary if isinstance(x, Complex) else x for x in inputs]
        results = tuple(map(Complex, real, _results(found, node, imaginary)))
    else:
        results = _results(found, node, inputs)
    if len(results) != len(node.outputs):
        raise ModelError(f"it has {len(results)} outputs, not {len(node.outputs)}")
    for result, tensor in zip(results, node.outputs, strict=True):
        _check_type(node, result, tensor)
    return results


def _results(found: Operator, node: Node, inputs: Sequence[Any]) -> tuple[Any, ...]:
    built = found.build(node, *inputs)
    return built if isinstance(built, tuple) else (built,)


def _in_float32(found: Operator, node: Node, *inputs: Any) -> tuple[Any, ...]:
    """An operator on halves computes in float32, and rounds its results."""

    def wide(tensors: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(replace(x, type="float32") if _is_half(x) else x for x in tensors)

    pairs = zip(inputs, node.inputs, strict=True)
    widened = [convert(x, FLOAT32) if _is_half(tensor) else x for x, tensor in pairs]
    stand_in = replace(node, inputs=wide(node.inputs), outputs=wide(node.outputs))
    pairs = zip(_results(found, stand_in, widened), node.outputs, strict=True)
    return tuple(convert(x, FLOAT16) if _is_half(tensor) else x for x, tensor in pairs)


def _is_half(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.type == "float16"


def _check_type(node: Node, result: Value | Complex, tensor: Tensor) -> None:
    made = "complex64" if isinstance(result, Complex) else result.dtype.name
    # Narrower codes are held in int8. Arithmetic on them would saturate at the wrong ends.
    if made == "int8" and tensor.type in PACKED:
        source = node.input(find(node).typed_by)
        made = tensor.type if source.type == tensor.type or node.operator == "CAST" else made
    if made != tensor.type:
        raise UnsupportedError(f"an output of type {tensor.type}, where {made} is the rule")
