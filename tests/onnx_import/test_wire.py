"""Weights stay in the file's bytes, and the model is the one that protobuf would have read."""

import tracemalloc

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from onnx import ModelProto, helper, numpy_helper
from support.onnx_models import model_of

import tilework as tw
from tilework.importers.onnx.wire import without_weights


def returning(*arrays):
    names = [f"w{'x' * index}" for index in range(len(arrays))]
    nodes = [helper.make_node("Identity", [name], [f"y{name}"]) for name in names]
    outputs = [helper.make_empty_tensor_value_info(f"y{name}") for name in names]
    stored = list(map(numpy_helper.from_array, arrays, names))
    return helper.make_model(helper.make_graph(nodes, "g", [], outputs, stored))


def restored(data):
    structure, left_out = without_weights(data)
    model = ModelProto.FromString(structure)
    for tensor in model.graph.initializer:
        if tensor.raw_data in left_out:
            tensor.raw_data = bytes(left_out[tensor.raw_data])
    return model


def test_large_weights_of_every_kind_and_alignment_keep_their_values(device):
    kinds = ["float32", "int8", "float64", "bool", "int64", "float16", "float32", "float32"]
    arrays = [(np.arange(20_001) % (7 + i)).astype(kind) for i, kind in enumerate(kinds)]
    arrays.insert(2, np.ones(3, "float32"))
    results = tw.load(returning(*arrays).SerializeToString(), device=device)()
    for got, want in zip(results, arrays, strict=True):
        np.testing.assert_array_equal(got, want)


def holding(weights, place):
    model = returning(weights)
    graph, (tensor,) = model.graph, model.graph.initializer
    if place == "a list of floats":
        tensor.ClearField("raw_data")
        tensor.float_data.extend(weights)
    elif place == "a node":
        graph.node.insert(0, helper.make_node("Constant", [], ["w"], value=tensor))
        del graph.initializer[:]
    elif place == "a branch":
        zeros = returning(weights[:1] * 0).graph
        choice = helper.make_node("If", ["c"], ["y"], then_branch=graph, else_branch=zeros)
        model = model_of([choice], {}, constants={"c": np.array(True)})
    return model.SerializeToString()


@pytest.mark.parametrize("place", ["raw data", "a list of floats", "a node", "a branch"])
def test_loading_copies_no_weight(place):
    weights = np.arange(1 << 20, dtype="float32")
    data = holding(weights, place)
    np.testing.assert_array_equal(tw.load(data, device="reference")(), weights)
    tracemalloc.start()
    tw.load(data, device="reference")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(data) / 10


def test_large_weights_that_do_not_fill_their_shape_are_refused():
    model = returning(np.ones(20_000, "float32"))
    model.graph.initializer[0].dims[0] += 1
    with pytest.raises(tw.ModelError, match="'w' do not fill"):
        tw.load(model.SerializeToString(), device="reference")


def test_joined_and_damaged_files_read_as_protobuf_reads_them():
    rng = np.random.default_rng(0)
    one = returning(np.ones(5000, "float32"), np.ones(2, "int8")).SerializeToString()
    assert restored(one + one) == ModelProto.FromString(one + one)
    assert len(without_weights(one + one)[1]) == 2
    for _ in range(2000):
        data = bytearray(one)
        data[rng.integers(-120, 120)] = rng.integers(256)
        try:
            want = ModelProto.FromString(bytes(data))
        except DecodeError:
            with pytest.raises(DecodeError):
                restored(bytes(data))
        else:
            assert restored(bytes(data)) == want
