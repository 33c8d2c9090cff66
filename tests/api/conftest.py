"""A tiny model file, so that these tests need no published one."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper


@pytest.fixture(scope="session")
def weights():
    return np.linspace(-1, 1, 12, dtype="float32").reshape(4, 3)


@pytest.fixture
def model_path(tmp_path, weights):
    """`scores = x @ weights + state` and `next = -state`."""

    def batch(name, width):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", width])

    graph = helper.make_graph(
        [
            helper.make_node("MatMul", ["x", "weights"], ["product"], "dense"),
            helper.make_node("Add", ["product", "state"], ["scores"], "carry"),
            helper.make_node("Neg", ["state"], ["next"], "flip"),
        ],
        "step",
        [batch("x", 4), batch("state", 3)],
        [batch("scores", 3), batch("next", 3)],
        [numpy_helper.from_array(weights, "weights")],
    )
    path = tmp_path / "step.onnx"
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)
    return path
