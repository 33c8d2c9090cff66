"""`tilework inspect`."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tilework.cli.inputs import made_up, with_shapes
from tilework.cli.metadata import read_metadata
from tilework.cli.output import scaled, show, show_fields, show_table
from tilework.core.errors import Error, UnsupportedError
from tilework.core.spec import Form, Quant
from tilework.core.types import Array
from tilework.graph.blueprint import Blueprint
from tilework.graph.evaluate import answering, evaluate
from tilework.graph.graph import Graph
from tilework.graph.value import Value, ancestry, placeholder
from tilework.importers import ModelFile
from tilework.ops.blocks import BlockMatMul
from tilework.ops.contraction import Conv, MatMul

if TYPE_CHECKING:
    import onnx


def describe_model(path: Path, shapes: Sequence[str]) -> None:
    file = ModelFile.read(path)
    fields: dict[str, object] = {"file": f"{path.name}, {scaled(len(file.data), 'B')}"}
    try:
        blueprint = file.blueprint()
    except UnsupportedError as error:
        show_fields(fields | {"unsupported": error})
    else:
        specs = with_shapes(blueprint.inputs, shapes)
        if labels := read_metadata(file.data).labels:
            fields["labels"] = f"{len(labels)}, in the file"
        show_fields(fields | _costs(blueprint, made_up(specs)))
        rows = [
            (role, name, spec, _quantization(spec.quant))
            for role, group in (("input", blueprint.inputs), ("output", blueprint.outputs))
            for name, spec in group.items()
        ]
        show()
        show_table(["tensor", "name", "type", "quantization"], rows)
    show()
    show_table(["operator", ">count"], Counter(_operators(file.data)).most_common())


def _quantization(quant: Quant | None) -> str:
    if quant is None:
        return "none"
    if quant.axis is not None:
        return f"{np.size(quant.scale)} scales along axis {quant.axis}"
    return f"scale {quant.scale:.6g}, zero point {quant.zero_point}"


def _costs(blueprint: Blueprint, arrays: Mapping[str, Array]) -> dict[str, object]:
    inputs = {name: placeholder(Form(array.shape, array.dtype)) for name, array in arrays.items()}
    feeds = dict(zip(inputs.values(), arrays.values(), strict=True))
    try:
        with answering(lambda value: evaluate([value], feeds)[0]):
            graph = Graph(tuple(feeds), tuple(blueprint.trace(inputs).values()))
    except Error as error:
        return {"arithmetic": f"unknown, because the model refuses the made-up inputs: {error}"}
    nodes = graph.nodes()
    constants = [v for v in ancestry(graph.outputs) if v.is_constant and not v.inputs]
    passed_on = [
        source
        for node in nodes
        for source in node.inputs
        if source.layers != node.layers and not source.is_constant
    ]
    largest = max(value.form.nbytes for value in (*passed_on, *graph.outputs))
    weights = sum(value.form.nbytes for value in constants)
    return {
        "arithmetic": f"{sum(map(_multiply_adds, nodes)) / 1e6:,.1f} million multiply-adds",
        "memory": f"{scaled(weights, 'B')} of weights; largest tensor {scaled(largest, 'B')}",
    }


def _multiply_adds(node: Value) -> int:
    if isinstance(node.op, Conv):
        return node.size * math.prod(node.inputs[1].shape[1:])
    return node.size * node.inputs[0].shape[-1] if isinstance(node.op, MatMul | BlockMatMul) else 0


def _operators(data: bytes | memoryview) -> Iterator[str]:
    """The file's own names for its operators, with those inside its control flow."""
    if data[4:8] == b"TFL3":
        from tilework.importers.tflite.reader import read

        return (node.operator for subgraph in read(data) for node in subgraph.nodes)
    import onnx

    from tilework.importers.onnx.wire import without_weights

    return _onnx_operators(onnx.ModelProto.FromString(without_weights(data)[0]).graph)


def _onnx_operators(graph: "onnx.GraphProto") -> Iterator[str]:
    for node in graph.node:
        yield node.op_type
        for attribute in node.attribute:
            yield from _onnx_operators(attribute.g)
