"""`tw.InferenceSession` beside ONNX Runtime's, and what `Model` gains for the same users."""

import queue

import numpy as np
import onnx
import onnxruntime
import pytest
from support.onnx_models import assert_close, parsed
from support.operators import leaves

import tilework as tw

DENSE = """g (float[batch,3] x, int64[?] k) => (float[batch,3] y, int64[?] twice, float[] top) {
  y = Relu(x)  twice = Add(k, k)  top = ReduceMax <keepdims=0> (x)
}"""
FEED = {"x": np.float32([[1, -2, 3], [-4, 5, 0]]), "k": np.int64([7, 8])}
META = ("producer_name", "graph_name", "domain", "description", "graph_description", "version")


def with_metadata(text):
    model = parsed(text)
    onnx.helper.set_model_props(model, {"character": "a\nb", "stride": "32"})
    return model


def both(text, device="reference"):
    data = with_metadata(text).SerializeToString()
    options = onnxruntime.SessionOptions(), ["CPUExecutionProvider"]
    ours = tw.InferenceSession(data, *options, device=device)
    return ours, onnxruntime.InferenceSession(data, *options)


def described(arguments):
    return [(x.name, x.type, x.shape) for x in arguments]


def assert_same(got, want):
    for ours, theirs in leaves(got, want):
        if theirs is not None:
            assert_close([ours], [theirs])


def test_it_describes_a_file_as_onnx_runtime_does():
    ours, theirs = both(DENSE)
    for method in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        assert described(getattr(ours, method)()) == described(getattr(theirs, method)())
    for method in ("get_providers", "get_provider_options", "end_profiling"):
        assert getattr(ours, method)() == getattr(theirs, method)()
    for name in (*META, "custom_metadata_map"):
        assert getattr(ours.get_modelmeta(), name) == getattr(theirs.get_modelmeta(), name)


def test_it_runs_as_onnx_runtime_does(one_device):
    ours, theirs = both(DENSE, one_device)
    wrapped = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in FEED.items()}
    for feed in (FEED, wrapped, {name: x.tolist() for name, x in FEED.items()}):
        for names in (None, [], ["top", "y"]):
            assert_same(ours.run(names, feed), theirs.run(names, feed))


def test_bindings_values_and_callbacks():
    results = []
    for session in both(DENSE):
        binding = session.io_binding()
        for name, x in FEED.items():
            binding.bind_cpu_input(name, x)
        target = onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros((2, 3), "float32"))
        binding.bind_output("twice")
        binding.bind_ortvalue_output("y", target)
        session.run_with_iobinding(binding)
        values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in FEED.items()}
        (value,) = session.run_with_ort_values(["y"], values)
        assert (value.shape(), value.data_type()) == ([2, 3], "tensor(float)")
        results.append([*binding.copy_outputs_to_cpu(), target.numpy().copy(), value.numpy()])
    assert_same(*results)
    ours, replies = both(DENSE)[0], queue.Queue()
    for feed in (FEED, FEED | {"x": FEED["k"]}):
        ours.run_async(["twice"], feed, lambda *reply: replies.put(reply), "mine")
    (twice,), data, error = replies.get(timeout=60)
    assert (twice.tolist(), data, error) == ([14, 16], "mine", "")
    assert "expected float32" in replies.get(timeout=60)[2]
    with pytest.raises(ValueError, match="missing"):
        ours.run_async(None, {}, print, None)


def test_the_host_s_memory_is_bound_by_its_address():
    results = []
    for session in both(DENSE):
        binding, x, y = (
            session.io_binding(),
            np.zeros((2, 3), "float32"),
            np.ones((2, 3), "float32"),
        )
        binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
        binding.bind_cpu_input("k", FEED["k"])
        binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
        x[:] = FEED["x"]
        session.run_with_iobinding(binding)
        (value,) = binding.get_outputs()
        assert (value.element_type(), value.tensor_size_in_bytes()) == (1, 24)
        results.append([y, value.numpy().copy()])
    assert_same(*results)
    ours = both(DENSE)[0]
    (value,) = ours.run_with_ort_values(["y"], FEED)
    assert_same([np.asarray(value), np.from_dlpack(value)], results[1])
    with pytest.raises(tw.UnsupportedError, match="cuda"):
        ours.io_binding().bind_input("x", "cuda", 0, np.float32, (2, 3), x.ctypes.data)
    with pytest.raises(tw.InputError, match="address"):
        ours.io_binding().bind_input("x", "cpu", 0, np.float32, (2, 3), 0)


def test_a_result_is_fed_back_by_its_address():
    results = []
    for session in both("g (float[2,3] x) => (float[2,3] y) { y = Add(x, x) }"):
        first, second = session.io_binding(), session.io_binding()
        first.bind_cpu_input("x", FEED["x"])
        first.bind_output("y")
        session.run_with_iobinding(first)
        second.bind_input("x", "cpu", 0, np.float32, (2, 3), first.get_outputs()[0].data_ptr())
        others = [np.full((2, 3), 9, "float32") for _ in range(9)]
        target = onnxruntime.OrtValue.ortvalue_from_numpy(others[0])
        second.bind_ortvalue_output("y", target)
        session.run_with_iobinding(second)
        assert second.get_outputs()[0].data_ptr() == target.data_ptr()
        results.append(second.copy_outputs_to_cpu())
    assert_same(*results)


def test_options_name_the_folder_of_the_weights(tmp_path):
    model = parsed("g (float[2,3] x) => (float[2,3] y) { y = Mul(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(FEED["x"], "w"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    options, feed = onnxruntime.SessionOptions(), {"x": FEED["x"]}
    key = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(key, str(tmp_path))
    data = (tmp_path / "m.onnx").read_bytes()
    ours = tw.InferenceSession(data, options, device="reference")
    assert_same(ours.run(None, feed), onnxruntime.InferenceSession(data, options).run(None, feed))


def test_calls_that_onnx_runtime_lets_pass():
    ours, theirs = both("g (float[3] x, float k) => (float[3] y) { y = Mul(x, k) }")
    for shape in ((), (1,), ()):
        feed = {"x": FEED["x"][0], "k": np.full(shape, 2, "float32")}
        assert_same(ours.run(iter("y"), feed), theirs.run(["y"], feed))
    ours.set_providers([("CPUExecutionProvider", None)])
    for name in ("_providers", "_provider_options", "_model_path"):
        assert getattr(ours, name) == getattr(theirs, name)
    with pytest.raises(tw.InputError, match="providers"):
        ours.set_providers([3])
    defaults = tw.InferenceSession(with_metadata(DENSE), device="reference").get_session_options()
    for name, value in vars(defaults).items():
        assert value == getattr(theirs.get_session_options(), name)


@pytest.mark.parametrize(
    ("kind", "labels"), [("int64", "int64s=[5, 2, 9]"), ("string", 'strings=["z", "b", "c"]')]
)
def test_dicts_have_their_labels_in_order(kind, labels):
    data = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 1]>
      g (float[n,3] x) => (seq(map({kind}, float)) y) {{
        unused = ai.onnx.ml.ZipMap <classlabels_{labels}> (x)
        y = ai.onnx.ml.ZipMap <classlabels_{labels}> (x)
      }}""").SerializeToString()
    pair = tw.InferenceSession(data, device="reference"), onnxruntime.InferenceSession(data)
    got, want = ([[*row.items()] for row in x.run(None, {"x": FEED["x"]})[0]] for x in pair)
    assert got == want
    assert len({*pair[0].get_inputs(), *pair[0].get_outputs()}) == 2


def test_sequences_go_in_and_out_as_lists(device):
    ours, theirs = both(
        """g (seq(float[?,2]) parts) => (seq(float[?,2]) rows, int64 count) {
          all = ConcatFromSequence <axis=0> (parts)  active = Relu(all)
          rows = SplitToSequence (active)  count = SequenceLength(parts)
        }""",
        device,
    )
    assert described(ours.get_inputs()) == described(theirs.get_inputs())
    assert described(ours.get_outputs()) == described(theirs.get_outputs())
    rng = np.random.default_rng(0)
    for lengths in ([2, 1], [1, 1, 2], [3, 1], [2, 1]):
        feed = {"parts": [rng.standard_normal((n, 2), "float32") for n in lengths]}
        assert_same(ours.run(None, feed), theirs.run(None, feed))
    with pytest.raises(tw.InputError, match="'parts': expected float32"):
        ours.run(None, {"parts": [np.ones((1, 2), "int32")]})


def test_an_optional_input_may_be_left_out(one_device):
    ours, theirs = both(
        """g (float[2] x, optional(float[2]) more) => (float[2] y, optional(float[2]) same) {
          has = OptionalHasElement(more)  same = Identity(more)
          y = If(has) <
            then_branch = a () => (float[2] s) { m = OptionalGetElement(more) s = Add(x, m) },
            else_branch = b () => (float[2] n) { n = Neg(x) }>
        }""",
        one_device,
    )
    assert described(ours.get_inputs()) == described(theirs.get_inputs())
    x = np.float32([1, 2])
    for feed in ({"x": x}, {"x": x, "more": 3 * x}, {"x": x, "more": None}):
        assert_same(ours.run(None, feed), theirs.run(None, feed))


@pytest.mark.parametrize(
    ("names", "feed", "words"),
    [
        (["z"], FEED, "outputs"),
        ("y", FEED, "outputs"),
        (None, {"x": FEED["x"]}, "'k'.* missing"),
        (None, FEED | {"z": 1}, "'z'.* unknown"),
        (None, FEED | {"x": [[1], [2, 3]]}, "not an array"),
        (None, [1], "dict"),
    ],
)
def test_a_bad_call_says_why(names, feed, words):
    with pytest.raises(tw.InputError, match=words):
        both(DENSE)[0].run(names, feed)


def test_a_model_proto_is_a_source_with_metadata():
    model = tw.load(with_metadata(DENSE), device="reference")
    assert (model.metadata, model.signatures) == ({"character": "a\nb", "stride": "32"}, {})
    assert model.run(FEED)["top"] == 5
    with pytest.raises(tw.InputError, match="only TFLite has signatures"):
        tw.load(with_metadata(DENSE), device="reference", signature="serve")


class Capsule:
    """Speaks nothing but DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_dlpack_goes_in_and_out(one_device):
    x = FEED["x"]
    tensor = tw.tensor(Capsule(x.T), device=one_device)
    np.testing.assert_array_equal(np.from_dlpack(tensor + Capsule(x.T)), 2 * x.T)
    np.from_dlpack(tensor)[:] = 0
    np.testing.assert_array_equal(tensor.numpy(), x.T)
    with pytest.raises(BufferError):
        tensor.__dlpack__(copy=False)
    results = tw.load(with_metadata(DENSE), device="reference")(*map(Capsule, FEED.values()))
    np.testing.assert_array_equal(results[0], np.maximum(x, 0))
    shifted = tw.compile(lambda y: y + Capsule(x), device="reference")
    np.testing.assert_array_equal(shifted(x), 2 * x)
