"""Files that ONNX Runtime runs, though they are old or say little about their inputs."""

import numpy as np
import pytest
from onnx import numpy_helper, parser
from support.onnx_models import (
    assert_close,
    assert_matches_runtime,
    one_node,
    run,
    session,
)

import tilework as tw


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def parsed(text, opset=21, ir=10, **weights):
    model = parser.parse_model(f'<ir_version: {ir}, opset_import: ["" : {opset}]>\n{text}')
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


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
