"""Files that ONNX Runtime runs, though they are old or say little about their inputs."""

import numpy as np
import onnxruntime
import pytest
from support.onnx_models import (
    assert_close,
    assert_matches_runtime,
    one_node,
    parsed,
    run,
    session,
)
from support.operators import normal

import tilework as tw


def assert_each_feed_matches(model, feeds, device):
    with tw.load(model.SerializeToString(), device=device) as loaded:
        for feed in feeds:
            want = session(model).run(None, feed)
            assert_close(list(loaded.run(feed).values()), want)
            assert_close(list(loaded.submit(feed).result().values()), want)


def test_an_input_of_unknown_rank(device):
    model = parsed("g (float[] x) => (float[] y) { y = Softmax <axis=1> (x) }")
    assert_each_feed_matches(model, [{"x": normal(2, 3)}, {"x": normal(2, 3, 4)}], device)


def test_one_name_for_two_sizes():
    model = parsed("g (float[n] a, float[n] b) => (float[n] y) { y = Concat <axis=0> (a, b) }")
    assert_each_feed_matches(
        model, [{"a": normal(2), "b": normal(n)} for n in (5, 2, 3)], "reference"
    )
    tw.load(model.SerializeToString(), device="reference").prepare({"a": (2,), "b": (5,)})


DEFAULTS = "g (float[3] x, float[3] a, float[3] b) => (float[3] y) { p = Mul(x, a) y = Add(p, b) }"


def test_a_feed_overrides_an_initializer_for_one_call(device):
    x, other = normal(3), np.float32([5, 6, 7])
    feeds = [{"x": x}, {"b": other, "x": x}, {"x": x, "a": other, "b": x}, {"x": x}]
    assert_each_feed_matches(parsed(DEFAULTS, a=x + 1, b=x + 2), feeds, device)


@pytest.mark.parametrize(
    ("ir", "feed"), [(3, {"a": normal(3)}), (10, {"a": normal(4)}), (10, {"c": normal(3)})]
)
def test_a_bad_override_is_refused(ir, feed):
    with pytest.raises(tw.InputError):
        run(parsed(DEFAULTS, 8, ir, a=normal(3), b=normal(3)), {"x": normal(3)} | feed)


def test_an_old_operator_set():
    text = """g (float[2,3,4] x) => (float[2,12] y) {
      c = Clip <min=0.0, max=1.0> (x)
      p = Pad <pads=[0,0,0,0,0,0]> (c)
      f = Flatten(p)
      y = Softmax(f) }"""
    assert_matches_runtime(parsed(text, 6), {"x": normal(2, 3, 4)})


def test_old_operators_that_broadcast_from_an_axis():
    text = """g (float[2,3,3] x) => (float[2,9] y) {
      s = Add <broadcast=1, axis=1, consumed_inputs=[0,0]> (x, b)
      p = PRelu(s, b)
      d = Dropout <is_test=1> (p)
      y = Reshape <shape=[0,-1]> (d) }"""
    x, b = normal(2, 3, 3), normal(3)
    total = x + b[:, None]
    want = np.where(total < 0, total * b[:, None], total).reshape(2, 9)
    assert_close(run(parsed(text, 4, b=b), {"x": x}), [want])


def test_files_for_one_runtime_say_what_to_do():
    with pytest.raises(tw.UnsupportedError, match=r"load the \.onnx file"):
        tw.load(b"\x14\0\0\0ORTM" + bytes(64), device="reference")
    model = parsed("g (float[8] x) => (float[8] y) { y = com.microsoft.nchwc.ReorderInput(x) }")
    with pytest.raises(tw.UnsupportedError, match="ORT_ENABLE_EXTENDED"):
        run(model, {"x": normal(8)})


@pytest.mark.parametrize("has_sinks", [True, False], ids=["sinks", "smooth"])
def test_attention_with_a_logit_that_has_no_value(has_sinks):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((1, 5, width), np.float32) for width in (64, 32, 32))
    sinks = [None] * 4 + [np.float32([-1, 0, 1, 3])] if has_sinks else []
    operands = q, k, v, None, None, np.int32([4]), np.int32(5), *sinks
    settings = {"num_heads": 4, "kv_num_heads": 2, "smooth_softmax": int(not has_sinks)}
    name = "com.microsoft.GroupQueryAttention"
    assert_matches_runtime(*one_node(name, *operands, fed=4, outputs=3, **settings))


def test_a_file_that_onnx_runtime_has_optimised(tmp_path):
    text = """g (float[1,2,6,6] x) => (float[1,4] y) {
      c = Conv(x, w)  r = Relu(c)  f = Flatten(r)  p = MatMul(f, m)  s = Add(p, b)  t = Tanh(s)
      turned = Transpose(t)  square = MatMul(turned, t)  y = MatMul(t, square) }"""
    model = parsed(text, 17, w=normal(3, 2, 3, 3) / 9, m=normal(48, 4), b=normal(4))
    options, saved = onnxruntime.SessionOptions(), tmp_path / "saved.onnx"
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath, x = str(saved), normal(1, 2, 6, 6)
    want = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"x": x})
    assert b"FusedConv" in saved.read_bytes()
    assert_close([tw.load(saved, device="reference")(x)], want)


@pytest.mark.parametrize(("queries", "values"), [(2, 2), (4, 2), (2, 4)])
def test_linear_attention_under_its_first_name(queries, values):
    q, k, v = normal(2, 5, 3 * queries), normal(2, 5, 6)[::-1] / 3, normal(2, 5, 4 * values)
    gate = np.abs(normal(2, 5, values))
    operands = q, k, v, normal(2, values, 3, 4), -gate, gate / 3
    settings = {"q_num_heads": queries, "kv_num_heads": values, "state_window": 0, "scale": 0.0}
    name = "com.microsoft.LinearAttention"
    assert_matches_runtime(*one_node(name, *operands, fed=6, outputs=2, **settings))


def test_a_causal_convolution_under_its_first_name(one_device):
    name = "com.microsoft.CausalConvWithState"
    operands = normal(2, 4, 5), normal(4, 1, 3), normal(4), normal(2, 4, 2)
    node = one_node(name, *operands, outputs=2, ndim=1, activation="silu")
    assert_matches_runtime(*node, one_device)
    with pytest.raises(tw.UnsupportedError, match="channels_last=1"):
        run(*one_node(name, *operands, outputs=2, channels_last=1))
