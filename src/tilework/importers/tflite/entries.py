"""Puts the subgraph that a view asks for first, under the names and sizes that it asks for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from flatbuffers import flexbuffers

from tilework.core.errors import InputError
from tilework.graph.build import Value
from tilework.importers.tflite.model import Node, Subgraph, Tensor
from tilework.importers.tflite.reader import UNKNOWN_OPTIONS, read, read_header
from tilework.importers.tflite.variables import copying, with_explicit_state, with_outer_state
from tilework.importers.view import Codes, Entry, Supplied, View

#: Tensors of a subgraph, each with the one that stands for it outside.
Pairs = Sequence[tuple[Tensor, Tensor]]


def viewed(data: bytes | memoryview, view: View) -> tuple[Subgraph, ...]:
    subgraphs = read(data)
    if view.operators:
        subgraphs = tuple(_with_supplied(each, view.operators) for each in subgraphs)
    if view.entry is None:
        return with_explicit_state(subgraphs)
    if isinstance(view.entry, Entry):
        return _entered(subgraphs[view.entry.subgraph], view.entry), *subgraphs[1:]
    signatures = read_header(data).signatures
    if view.entry not in signatures:
        raise InputError(f"the file has the signatures {list(signatures)}, not {view.entry!r}")
    index, *sides = signatures[view.entry]
    main = subgraphs[index]
    inputs, outputs = (
        [(main.tensors[at], replace(main.tensors[at], name=name)) for name, at in side.items()]
        for side in sides
    )
    stateless = with_explicit_state((main, *subgraphs[1:]))[0]
    return _behind(main, stateless, inputs, outputs), *subgraphs[1:]


def _entered(main: Subgraph, entry: Entry) -> Subgraph:
    ranks = entry.ranks
    inputs = [
        (x, replace(x) if ranks is None else replace(x, signature=(-1,) * ranks[place]))
        for place, x in enumerate(main.inputs)
    ]
    outputs = [(main.tensors[at], replace(main.tensors[at])) for at in entry.outputs]
    return _behind(main, with_outer_state(main).subgraph, inputs, outputs)


def _behind(main: Subgraph, stateless: Subgraph, inputs: Pairs, outputs: Pairs) -> Subgraph:
    """`stateless` is `main` with its variables as further inputs and outputs, which stay last."""
    before = (copying(outer, inner) for inner, outer in inputs)
    after = (copying(inner, outer) for inner, outer in outputs)
    given = (*(outer for _, outer in inputs), *stateless.inputs[len(main.inputs) :])
    made = (*(outer for _, outer in outputs), *stateless.outputs[len(main.outputs) :])
    return Subgraph(given, made, (*before, *stateless.nodes, *after))


def _with_supplied(subgraph: Subgraph, operators: Mapping[tuple[str, str], Supplied]) -> Subgraph:
    nodes = (
        replace(node, supplied=partial(_call, operators[key]))
        if (key := ("", node.operator)) in operators
        else node
        for node in subgraph.nodes
    )
    return replace(subgraph, nodes=tuple(nodes))


def _call(supplied: Supplied, node: Node, *values: Value) -> tuple[Value, ...]:
    inputs = [
        None if x is None else (value, x.quant if x.is_quantized else None)
        for x, value in zip(node.inputs, values, strict=True)
    ]
    codes: list[Codes] = [(x.dtype, x.quant) if x.is_quantized else None for x in node.outputs]
    return supplied(inputs, _attributes(node), codes)


def _attributes(node: Node) -> dict[str, Any]:
    if not node.custom_options:
        return {k: v for k, v in (node.options.fields or {}).items() if k != UNKNOWN_OPTIONS}
    try:
        return dict(flexbuffers.GetRoot(node.custom_options).AsMap.Value)
    except Exception:
        # A map is only the custom: an operator may give its bytes any meaning.
        return {"options": node.custom_options}
