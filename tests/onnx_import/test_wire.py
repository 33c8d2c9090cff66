"""Weights stay in the file's bytes, and the model is the one that protobuf would have read."""

import tracemalloc

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from onnx import ModelProto, helper, numpy_helper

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
    for number, raw in left_out.items():
        model.graph.initializer[number].raw_data = bytes(raw)
    return model


def test_large_weights_of_every_kind_and_alignment_keep_their_values(device):
    kinds = ["float32", "int8", "float64", "bool", "int64", "float16", "float32", "float32"]
    arrays = [(np.arange(20_001) % (7 + i)).astype(kind) for i, kind in enumerate(kinds)]
    arrays.insert(2, np.ones(3, "float32"))
    results = tw.load(returning(*arrays).SerializeToString(), device=device)()
    for got, want in zip(results, arrays, strict=True):
        np.testing.assert_array_equal(got, want)


def test_loading_copies_no_weight():
    data = returning(np.ones(1 << 22, "float32")).SerializeToString()
    tw.load(data, device="reference")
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
    assert sorted(without_weights(one + one)[1]) == [0, 2]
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
