"""A model gives the answers of the source that it was loaded from, whatever becomes of that."""

import os
import pickle

import numpy as np
import onnx
import pytest
from onnx import helper
from support.onnx_models import model_of

import tilework as tw
from tilework.api.sources import FileSource, FunctionSource

X = np.ones((1, 4), "float32")


def dense(width):
    weights = {"w": np.arange(4 * width, dtype="float32").reshape(4, width)}
    return model_of([helper.make_node("MatMul", ["x", "w"], ["y"])], {"x": X}, constants=weights)


@pytest.fixture(params=[3, 2000], ids=["small", "large"])
def saved(request, tmp_path, monkeypatch):
    """A model loaded by a relative path, its answer, and the file of its weights."""
    monkeypatch.chdir(tmp_path)
    onnx.save(
        dense(request.param), "m.onnx", save_as_external_data=True, location="w", size_threshold=0
    )
    model = tw.load("m.onnx", device="reference")
    monkeypatch.chdir(tmp_path.parent)
    return model, X @ np.arange(4 * request.param).reshape(4, -1), tmp_path / "w"


@pytest.mark.parametrize("when", ["before pickling", "after pickling"])
def test_one_changed_byte_of_external_data_is_noticed(saved, when):
    model, wanted, weights = saved
    pickled = pickle.dumps(model) if when == "after pickling" else None
    original, times = weights.read_bytes(), weights.stat()
    weights.write_bytes(original[:-1] + b"\0")
    os.utime(weights, ns=(times.st_atime_ns, times.st_mtime_ns))
    np.testing.assert_array_equal(model(X), wanted)

    copy = pickle.loads(pickled or pickle.dumps(model))
    for suspect in (copy, copy, pickle.loads(pickle.dumps(copy))):
        with pytest.raises(tw.ModelError, match=r"external data of m\.onnx have changed"):
            suspect(X)
    weights.write_bytes(original)
    np.testing.assert_array_equal(copy(X), wanted)


def test_a_loaded_model_needs_no_file(saved):
    model, wanted, weights = saved
    for file in (weights, weights.with_name("m.onnx")):
        file.write_bytes(b"")
    np.testing.assert_array_equal(model(X), wanted)


@pytest.mark.parametrize("view", [lambda data: data, memoryview])
def test_a_buffer_may_be_reused_after_loading(view):
    data = bytearray(dense(2000).SerializeToString())
    model = tw.load(view(data), device="reference")
    data[:] = bytes(len(data))
    np.testing.assert_array_equal(model(X), X @ np.arange(8000).reshape(4, -1))


def test_pickles_of_version_0_1_open(saved, monkeypatch):
    model, wanted, _ = saved
    with monkeypatch.context() as patch:
        patch.setattr(FileSource, "__reduce__", lambda x: (FileSource, (x._file,)))
        patch.setattr(FunctionSource, "__reduce__", lambda x: (FunctionSource, (x._fn, x._given)))
        pickled = pickle.dumps((model, tw.compile(tw.relu, device="reference")))
    copy, relu = pickle.loads(pickled)
    np.testing.assert_array_equal(relu(copy(X)), wanted)
