"""Files that are damaged, hostile or beyond Tilework get a clear error, and harm nothing."""

import itertools
import pickle
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from support.onnx_draws import Draw
from support.onnx_fuzzing import damaged_bytes, damaged_fields, try_model
from support.onnx_models import model_of, one_node, run

import tilework as tw
from tilework.ops.elementwise import Elementwise

X = np.float32([[1, -2, 3]])
HOSTILE = [
    "a\"b'c",
    "*/ x /*",
    "{{ 7 * 7 }} {% if %}",
    "two\nlines\\",
    "名前 ☃",
    "[red]",
    "#define",
]


def load(model):
    return tw.load(model.SerializeToString(), device="reference")


def scaled():
    return one_node("Mul", X, np.float32([2, 3, 4]))[0]


def small_network():
    draw = Draw(0)
    inputs = {"x": draw.floats(1, 2, 6, 6)}
    nodes = [
        helper.make_node("Conv", "xw", "c", pads=[1, 1, 1, 1], strides=[1, 2], group=1),
        helper.make_node("AveragePool", "c", "p", kernel_shape=[2, 2], pads=[0, 1, 0, 0]),
        helper.make_node("Resize", ["p", "", "scales"], "r", mode="linear"),
        helper.make_node("Reshape", ["r", "shape"], "f"),
        helper.make_node("Gather", ["f", "picks"], "g", axis=1),
        helper.make_node("Softmax", "g", "y", axis=-1),
    ]
    constants = {
        "w": draw.floats(2, 2, 3, 3),
        "scales": np.float32([1, 1, 2, 1]),
        "shape": np.int64([2, -1]),
        "picks": np.int64([0, 7, -1]),
    }
    return model_of(nodes, inputs, constants=constants), inputs


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html></html>", "web page"),
        (b"\x08" + bytes(range(255, 0, -1)), "damaged"),
    ],
)
def test_what_is_no_model_is_called_by_its_name(tmp_path, content, cause):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(tw.ModelError, match=cause):
        tw.load(tmp_path / "model.onnx", device="reference")


def test_the_suffix_does_not_matter(tmp_path):
    (tmp_path / "model.tflite").write_bytes(scaled().SerializeToString())
    assert tw.load(tmp_path / "model.tflite", device="reference")(X).tolist() == [[2, -6, 12]]


def test_a_file_cut_anywhere_is_refused_or_still_right():
    data = scaled().SerializeToString()
    for length in range(len(data)):
        try:
            model = tw.load(data[:length], device="reference")
        except tw.ModelError:
            continue
        assert model(X).tolist() == [[2, -6, 12]]


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ([("Add", "xb", "y"), ("Relu", "y", "b")], "cycle"),
        ([("Add", "xb", "y")], "'b' is used but never defined"),
        ([("Relu", "x", "z")], "'y' is used but never defined"),
        ([("Relu", "x", "y"), ("Neg", "x", "y")], "defined twice"),
        ([("Add", "x", "y")], "Add"),
        ([("MatMul", "xx", "y")], "do not multiply"),
    ],
)
def test_an_inconsistent_graph_is_a_model_error(nodes, cause):
    with pytest.raises(tw.ModelError, match=cause):
        load(model_of([helper.make_node(*node) for node in nodes], {"x": X}))


@pytest.mark.parametrize("size", [8, 13, 16])
def test_weights_must_fill_their_shape(size):
    model = scaled()
    model.graph.initializer[0].raw_data = bytes(size)
    with pytest.raises(tw.ModelError, match="do not fill"):
        load(model)


def test_one_error_lists_all_that_is_unsupported():
    nodes = [
        helper.make_node("Mystery", "x", "a", name="first"),
        helper.make_node("Resize", ["a", "", "x"], "b", name="second", mode="lanczos"),
        helper.make_node("Cast", "b", "c", name="third", to=TensorProto.STRING),
        helper.make_node("Relu", "c", "y", name="fourth", tilt=1),
    ]
    pattern = "Mystery.*'first'.*lanczos.*'second'.*STRING.*'third'.*tilt.*'fourth'"
    with pytest.raises(tw.UnsupportedError, match=pattern):
        load(model_of(nodes, {"x": X}))


def test_a_name_is_only_text(device, sources):
    def network(names):
        pairs = itertools.pairwise(names)
        nodes = [helper.make_node("Softsign", [old], [new], name=new) for old, new in pairs]
        model = model_of(nodes, {names[0]: X}, names[-2:])
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = names[2]
        return tw.load(model.SerializeToString(), device=device)

    model, plain = network(HOSTILE), network("abcdefg")
    assert (list(model.inputs), list(model.outputs)) == (HOSTILE[:1], HOSTILE[-2:])
    assert model.inputs[HOSTILE[0]].shape == (HOSTILE[2], 3)
    got, hostile_sources = model(X), sources[:]
    np.testing.assert_array_equal(got, plain(X))
    assert hostile_sources and sources == 2 * hostile_sources
    steps = model.profile({HOSTILE[0]: X})
    assert {name for step in steps for name in step.layers} == set(HOSTILE[1:])
    assert [step.kernel for step in steps] == [step.kernel for step in plain.profile({"a": X})]


def test_a_layer_name_that_is_not_utf_8_is_still_text():
    model = scaled()
    model.graph.node[0].name = "????"
    loaded = tw.load(model.SerializeToString().replace(b"????", b"\xff\xfe?!"), device="reference")
    assert [type(name) for step in loaded.profile({"x0": X}) for name in step.layers] == [str]


@pytest.fixture
def external(tmp_path):
    """Saves a model in `inner/` whose weights are in `inner/weights`, and edits their entry."""
    path = tmp_path / "inner" / "model.onnx"
    path.parent.mkdir()
    onnx.save(scaled(), path, save_as_external_data=True, location="weights", size_threshold=0)
    (tmp_path / "outside").write_bytes((path.parent / "weights").read_bytes())

    def edited(**changes):
        model = onnx.load(path, load_external_data=False)
        for entry in model.graph.initializer[0].external_data:
            entry.value = str(changes.get(entry.key, entry.value))
        path.write_bytes(model.SerializeToString())
        return path

    return edited


def test_external_data_are_read_from_beside_the_model(external):
    model = tw.load(external(), device="reference")
    assert model(X).tolist() == pickle.loads(pickle.dumps(model))(X).tolist() == [[2, -6, 12]]
    with pytest.raises(tw.ModelError, match="by its path"):
        tw.load(external().read_bytes(), device="reference")


def test_a_model_and_its_data_may_be_links_into_one_folder(external, tmp_path):
    (tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "weights"):
        (tmp_path / "snapshot" / name).symlink_to(external().parent / name)
    model = tw.load(tmp_path / "snapshot" / "model.onnx", device="reference")
    assert model(X).tolist() == [[2, -6, 12]]


def test_external_data_outside_the_folder_are_refused(external, tmp_path):
    (tmp_path / "inner" / "link").symlink_to(tmp_path / "outside")
    (tmp_path / "inner" / "up").symlink_to(tmp_path)
    for location in ("../outside", tmp_path / "outside", "link", "up/outside"):
        with pytest.raises(tw.ModelError, match="outside the model's folder"):
            tw.load(external(location=location), device="reference")


@pytest.mark.parametrize(
    "changes",
    [
        *({"location": location} for location in ("absent", "", ".", "a\0b")),
        *({"offset": offset} for offset in (4, -4, 2**70, "four")),
        {"length": 8},
    ],
)
def test_external_data_that_do_not_fit_are_a_model_error(external, changes):
    with pytest.raises(tw.ModelError):
        tw.load(external(**changes), device="reference")


def fuzz(seeds, device):
    model, inputs = small_network()
    ends = Counter()
    for seed in seeds:
        data = (damaged_bytes, damaged_fields)[seed % 2](model, Draw(seed))
        ends[try_model(data, inputs, device)] += 1
    assert ends["refused"] and ends["ran"]
    assert run(scaled(), {"x0": X}, device)[0].tolist() == [[2, -6, 12]]


def test_a_damaged_model_is_refused_or_runs():
    fuzz(range(600), "reference")


@pytest.mark.slow
def test_a_damaged_model_never_upsets_a_driver(device):
    fuzz(range(400), device)


def with_open_rows(model):
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    return model


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize(
    ("operator", "constants", "attributes"),
    [
        ("Transpose", [], {"perm": [0, 0]}),
        ("Softmax", [], {"axis": 9}),
        ("Slice", [[0], [2], [1], [0]], {}),
        ("Gather", [[7]], {"axis": 1}),
        ("Add", [[1]], {}),
    ],
)
def test_a_layer_that_fails_at_any_size_is_a_model_error(operator, constants, attributes, rows):
    model, _ = one_node(operator, X, *constants, **attributes)
    with pytest.raises(tw.ModelError, match=operator):
        load(with_open_rows(model))(X.repeat(rows, 0))


def test_a_size_that_a_layer_cannot_take_is_an_input_error():
    model = load(with_open_rows(one_node("Reshape", X, [15])[0]))
    assert model(X.repeat(5, 0)).shape == (15,)
    for rows in (1, 2, 3):
        with pytest.raises(tw.InputError, match="Reshape"):
            model(X.repeat(rows, 0))


def test_an_input_longer_than_a_table_of_positions_is_an_input_error():
    nodes = [
        helper.make_node("Shape", ["x"], ["shape"]),
        helper.make_node("Gather", ["shape", "one"], ["length"]),
        helper.make_node("Range", ["zero", "length", "one"], ["positions"]),
        helper.make_node("Gather", ["table", "positions"], ["y"]),
    ]
    constants = {"zero": np.array(0), "one": np.array(1), "table": X[0]}
    model = model_of(nodes, {"x": X}, constants=constants)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "length"
    np.testing.assert_array_equal(load(model)(X), X[0])
    with pytest.raises(tw.InputError, match="out of range"):
        load(model)(X.repeat(2, 1))


@pytest.mark.skipif(not onnx.defs.has("Pack"), reason="this onnx is older than the operator")
def test_an_attribute_that_onnx_s_own_definition_rejects_is_a_model_error():
    with pytest.raises(tw.ModelError, match="bits must be"):
        load(one_node("Pack", np.uint8([1, 2]), bits=17, version=29)[0])


def test_a_response_window_far_wider_than_the_channels_costs_no_more():
    x = Draw(0).floats(1, 3, 2, 2)
    (got,) = run(*one_node("LRN", x, size=2**62, alpha=2.0**62, beta=1.0))
    np.testing.assert_allclose(got, x / (1 + (x * x).sum(1)), 1e-5)


@pytest.mark.filterwarnings("error")
def test_an_infinite_attribute_gives_nan_and_no_warning():
    model, inputs = one_node("Resize", X, None, None, [1, 7], mode="cubic", cubic_coeff_a=np.inf)
    assert np.isnan(run(model, inputs)[0]).any()


def test_the_reference_device_runs_out_of_memory_as_others_do(monkeypatch):
    model = load(one_node("Exp", X)[0])
    monkeypatch.setattr(Elementwise, "reference", lambda *_: np.empty(2**62, np.uint8))
    with pytest.raises(tw.DeviceError, match="out of memory"):
        model(X)
