"""Damage to ONNX models, and what a damaged model may do."""

import math

import numpy as np
from onnx import AttributeProto, ModelProto, numpy_helper

import tilework as tw
from tilework.importers.onnx.registry import HANDLERS

AWKWARD = (0, 1, -1, 2, 3, -5, 17, 4096, 2**16, 2**31 - 1, 2**31, -(2**31), 2**63 - 1, -(2**63))
REALS = (0.0, -1.0, 1e-30, 0.5, 1e9, 3e38, math.inf, -math.inf, math.nan)
# A damaged model may be valid and large. Then it is loaded, but not run.
_RUN_ELEMENTS = 2**18


def damaged_bytes(model, draw):
    data = bytearray(model.SerializeToString())
    for _ in range(draw.int(1, 3)):
        data[draw.int(0, len(data) - 1)] ^= 1 << draw.int(0, 7)
    return bytes(data[: draw.int(1, len(data))] if draw.int(0, 9) == 0 else data)


def damaged_fields(model, draw):
    """Still a protocol buffer, with one or two numbers, names or types changed."""
    model = ModelProto.FromString(model.SerializeToString())
    graph = model.graph
    for _ in range(draw.int(1, 2)):
        node, value = draw.pick(*graph.node), draw.pick(*graph.input, *graph.output)
        tensor, kind = value.type.tensor_type, draw.int(0, 9)
        if kind < 3 and node.attribute:
            _damage_attribute(draw.pick(*node.attribute), draw)
        elif kind < 5 and graph.initializer:
            _damage_tensor(draw.pick(*graph.initializer), draw)
        elif kind < 7 and tensor.shape.dim:
            draw.pick(*tensor.shape.dim).dim_value = draw.pick(*AWKWARD)
        elif kind == 7 and node.input:
            node.input[draw.int(0, len(node.input) - 1)] = draw.pick("", *node.input, *node.output)
        elif kind == 8:
            node.domain, node.op_type = draw.pick(*HANDLERS)
        elif draw.flag():
            tensor.elem_type = draw.int(0, 12)
        else:
            del tensor.shape.dim[-1:]
    return model.SerializeToString()


def _damage_attribute(attribute, draw):
    if attribute.ints:
        attribute.ints[draw.int(0, len(attribute.ints) - 1)] = draw.pick(*AWKWARD)
    elif attribute.type == AttributeProto.FLOAT:
        attribute.f = draw.pick(*REALS)
    else:
        attribute.i = draw.pick(*AWKWARD)


def _damage_tensor(tensor, draw):
    array = numpy_helper.to_array(tensor).copy()
    if array.size and draw.int(0, 3):
        number = np.array(draw.pick(*(REALS if array.dtype.kind == "f" else AWKWARD)))
        with np.errstate(all="ignore"):
            array.flat[draw.int(0, array.size - 1)] = number.astype(array.dtype)
    else:
        array = draw.pick(array.ravel(), array.ravel()[1:], array[None], array.astype(np.int32))
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def try_model(data, inputs, device):
    """`"refused"`, `"loaded"` or `"ran"`. Any other end is an exception."""
    try:
        model = tw.load(data, device=device)
    except (tw.ModelError, tw.UnsupportedError):
        return "refused"
    shapes = {
        name: [size if isinstance(size, int) else 2 for size in spec.shape]
        for name, spec in [*model.outputs.items(), *model.inputs.items()]
    }
    if any(math.prod(max(size, 1) for size in shape) > _RUN_ELEMENTS for shape in shapes.values()):
        return "loaded"
    with np.errstate(all="ignore"):
        feeds = {
            name: np.resize(inputs.get(name, 1), shapes[name]).astype(spec.dtype)
            for name, spec in model.inputs.items()
        }
    try:
        model.run(feeds)
    except (tw.ModelError, tw.UnsupportedError, tw.InputError):
        return "refused"
    return "ran"
