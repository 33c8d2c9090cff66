"""LiteRT's answers, and how Tilework's are held to them."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from support.tflite_models import packed


def litert(data, inputs, resolver=OpResolverType.BUILTIN_REF):
    """The outputs of a fresh interpreter, in the file's order."""
    interpreter = Interpreter(model_content=data, experimental_op_resolver_type=resolver)
    details = interpreter.get_input_details()
    for detail, array in zip(details, inputs, strict=True):
        if tuple(detail["shape"]) != array.shape:
            interpreter.resize_tensor_input(detail["index"], array.shape)
    interpreter.allocate_tensors()
    for detail, array in zip(details, inputs, strict=True):
        interpreter.set_tensor(detail["index"], array)
    interpreter.invoke()
    return [
        interpreter.get_tensor(detail["index"])
        if detail["shape"].all()
        else np.empty(detail["shape"], detail["dtype"])
        for detail in interpreter.get_output_details()
    ]


def with_every_tensor(data):
    """The same model, with the result of each of its layers as an output."""
    model = schema.ModelT.InitFromPackedBuf(data, 0)
    graph = model.subgraphs[0]
    graph.outputs = [int(index) for node in graph.operators for index in node.outputs]
    return packed(model)


def run(model, inputs):
    return list(model.run(dict(zip(model.inputs, inputs, strict=True))).values())


def relative_error(got, want):
    difference = np.linalg.norm(got.astype(np.float64) - want)
    return difference and difference / np.linalg.norm(want.astype(np.float64))


def assert_same(got, want, tolerance):
    """Integers bit for bit, and floats within `tolerance`."""
    for position, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        forms = (ours.shape, ours.dtype), (theirs.shape, theirs.dtype)
        assert forms[0] == forms[1], f"output {position}: {forms}"
        if theirs.dtype.kind == "f":
            error = relative_error(ours, theirs)
            assert error <= tolerance, f"output {position} is off by {error}"
        else:
            np.testing.assert_array_equal(ours, theirs, f"output {position}")
