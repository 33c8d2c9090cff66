"""Reads a node's attributes as the annotations of its operator's function ask."""

from collections.abc import Callable
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from onnx import AttributeProto, SparseTensorProto, TensorProto, TypeProto, helper

from tilework.core.errors import ModelError, UnsupportedError
from tilework.core.types import DType
from tilework.graph.value import Value
from tilework.importers.onnx.arguments import Floats, Ints, Strings, TypeCode
from tilework.importers.onnx.body import Subgraph
from tilework.importers.onnx.narrow import NARROW, PACKED
from tilework.importers.onnx.tensors import tensor_type


def _text(raw: bytes) -> str:
    return raw.decode(errors="replace")


def _unchanged(raw: Any) -> Any:
    return raw


def _type_code(code: int) -> int | None:
    if code and code not in (*NARROW, *PACKED):
        tensor_type(code)
    return code or None


# An annotation, the kinds of attribute that it takes, and how their content is converted.
_READERS: dict[Any, tuple[tuple[int, ...], Callable[[Any], Any]]] = {
    int: ((AttributeProto.INT,), int),
    bool: ((AttributeProto.INT,), bool),
    DType: ((AttributeProto.INT,), lambda code: tensor_type(code) if code else None),
    TypeCode: ((AttributeProto.INT,), _type_code),
    float: ((AttributeProto.FLOAT,), float),
    str: ((AttributeProto.STRING,), _text),
    Ints: ((AttributeProto.INTS,), tuple),
    Floats: ((AttributeProto.FLOATS,), tuple),
    Strings: ((AttributeProto.STRINGS,), lambda items: tuple(map(_text, items))),
    Value: ((AttributeProto.TENSOR, AttributeProto.SPARSE_TENSOR), _unchanged),
    Subgraph: ((AttributeProto.GRAPH,), _unchanged),
    TypeProto: ((AttributeProto.TYPE_PROTO,), _unchanged),
}


def plain_attribute(attribute: AttributeProto, read: Callable[[Any], Any]) -> Any:
    """For a user's function: numbers, text, the arrays that `read` gives, and lists of them."""

    def plain(item: Any) -> Any:
        if isinstance(item, list):
            return list(map(plain, item))
        if isinstance(item, TensorProto | SparseTensorProto):
            return read(item)
        if not isinstance(item, int | float | bytes):
            raise UnsupportedError(f"a custom operator's attribute {attribute.name!r}")
        return _text(item) if isinstance(item, bytes) else item

    return plain(helper.get_attribute_value(attribute))


def read_attribute(attribute: AttributeProto, annotation: Any) -> Any:
    """Its content as plain Python values; a tensor or a graph is left for the parser."""
    optional = get_origin(annotation) in (Union, UnionType)
    if optional:
        annotation = get_args(annotation)[0]
    choices = get_args(annotation) if get_origin(annotation) is Literal else ()
    kinds, convert = _READERS[type(choices[0]) if choices else annotation]
    if attribute.type not in kinds:
        raise ModelError(f"the attribute {attribute.name!r} has the wrong type")
    if annotation in (DType, TypeCode) and not optional and attribute.i == TensorProto.UNDEFINED:
        raise ModelError(f"the attribute {attribute.name!r} names no type")
    content = convert(helper.get_attribute_value(attribute))
    if choices and content not in choices:
        raise UnsupportedError(f"{attribute.name}={content!r}")
    return content
