"""Branches, loops, functions and shapes that follow from the data, against ONNX Runtime."""

import numpy as np
import pytest
from support.onnx_models import assert_close, one_node, parsed, session

import tilework as tw


def check(model, device, *feeds):
    """One loaded model takes every feed, so a plan made for one must not serve another."""
    loaded, oracle = tw.load(model.SerializeToString(), device=device), session(model)
    for feed in feeds:
        inputs = dict(zip(loaded.inputs, map(np.asarray, feed), strict=True))
        assert_close(list(loaded.run(inputs).values()), oracle.run(None, inputs))
    return loaded


def test_nested_branches_follow_the_data_and_read_outer_tensors(device):
    model = parsed("""g (float[N] x) => (float[M] y) <float zero = {0}> {
        total = ReduceSum <keepdims = 0> (x)
        least = ReduceMin <keepdims = 0> (x)
        positive = Greater (total, zero)
        y = If (positive) <
            then_branch = a () => (float[M] t) {
                mixed = Less (least, zero)
                t = If (mixed) <
                    then_branch = b () => (float[M] u) { u = Concat <axis = 0> (x, x) },
                    else_branch = c () => (float[M] v) { v = Div (x, total) }>
            },
            else_branch = d () => (float[M] e) { e = Neg (x) }>
    }""")
    check(model, device, *([np.float32(x)] for x in ([1, 2], [-1, 2], [-3, 2], [4, 2], [1, 2, 3])))


COUNTDOWN = """
g (float x, int64 most) => (float y, float[N] all) <float one = {1}, float zero = {0}> {
    start = Greater (x, zero)
    y, all = Loop (most, start, x) <
        body = b (int64 i, bool going, float left) => (bool more, float less, float seen) {
            less = Sub (left, one)
            more = Greater (less, zero)
            seen = Mul (less, less)
        }>
}"""


def test_a_loop_ends_at_its_condition_or_its_count():
    feeds = [(x, most) for x in (1, 8, 9, 10, 11, 20, 21, 22, 700) for most in (2**62, 9, 15)]
    check(parsed(COUNTDOWN), "reference", *((np.float32(x), most) for x, most in feeds))


def test_a_loop_runs_on_the_device(device):
    check(parsed(COUNTDOWN), device, (np.float32(3), 9), (np.float32(13), 2**31 - 1))


def test_a_trip_that_never_happens_raises_nothing():
    model = parsed("""g (float[N] x) => (int64 y) <bool yes = {1}, int64 first = {0}> {
        y = Loop (, yes, first) <
            body = b (int64 i, bool going, int64 at) => (bool more, int64 next) {
                one = Constant <value_int = 1> ()
                next = Add (at, one)
                item = Gather (x, at)
                more = Cast <to = 9> (item)
            }>
    }""")
    # The index reaches the end of x exactly, whether it is a constant or follows from the data.
    check(model, "reference", [np.arange(13, dtype=np.float32)[::-1].copy()])
    model.graph.input.append(model.graph.output[0])
    model.graph.input[1].name = model.graph.initializer.pop().name
    check(model, "reference", *([np.arange(n, dtype=np.float32)[::-1].copy(), 0] for n in (13, 30)))


def test_a_loop_may_grow_a_sequence(device):
    model = parsed("""g (float[3] x, int64 n) => (float[N, 3] y) {
        empty = SequenceEmpty ()
        rows = Loop (n, , empty) <
            body = b (int64 i, bool going, seq(float[3]) old) => (bool more, seq(float[3]) new) {
                more = Identity (going)
                factor = Cast <to = 1> (i)
                row = Mul (x, factor)
                new = SequenceInsert (old, row)
            }>
        y = ConcatFromSequence <axis = 0, new_axis = 1> (rows)
    }""")
    check(model, device, *((np.float32([1, 2, 3]), n) for n in (1, 5)))


def test_functions_take_attributes_defaults_and_other_functions(device):
    model = parsed("""g (float[4] x) => (float[4] y) {
        t = my.Twice <slope = 0.5> (x)
        y = my.Leaky (t)
    }
    <domain: "my", opset_import: ["": 21, "my": 1]>
    Twice <slope> (a) => (c) {
        b = my.Leaky <amount: float = @slope> (a)
        c = my.Leaky <amount: float = @slope> (b)
    }
    <domain: "my", opset_import: ["": 21]>
    Leaky <amount: float = 0.25> (a) => (b) { b = LeakyRelu <alpha: float = @amount> (a) }
    """)
    x = np.float32([-16, -1, 0, 2])
    np.testing.assert_array_equal(
        tw.load(model.SerializeToString(), device=device)(x), [-1, -1 / 16, 0, 2]
    )


def test_only_the_choosing_of_elements_is_a_host_step(device):
    model = parsed("""g (float[N] x) => (float[M] y) <float zero = {0}> {
        positive = Greater (x, zero)
        places = NonZero (positive)
        tuples = Transpose (places)
        chosen = GatherND (x, tuples)
        y = Sqrt (chosen)
    }""")
    feeds = [[np.float32(x)] for x in ([1, -2, 3], [-1, 2, 4], [-1, -2, -3], [1, 2, 3])]
    steps = check(model, device, *feeds).profile({"x": feeds[0][0]})
    assert [step.layers for step in steps if step.device == "host"] == [("places",)]


@pytest.mark.parametrize("centred", [0, 1])
def test_suppression_keeps_what_onnx_runtime_keeps(device, centred):
    rng = np.random.default_rng(0)
    feeds = [[rng.random(s, np.float32) for s in ((2, 40, 4), (2, 3, 40))] for _ in range(3)]
    limits = [7], np.float32([0.3]), np.float32([0.6])
    model, _ = one_node("NonMaxSuppression", *feeds[0], *limits, fed=2, center_point_box=centred)
    check(model, device, *feeds, [feeds[0][0], feeds[0][1] / 2])


@pytest.mark.parametrize("version", [11, 13])
def test_softmax_means_what_its_operator_set_says(version):
    model = parsed("g (float[2,3,4] x) => (float[2,3,4] y) { y = Softmax <axis = 1> (x) }", version)
    check(model, "reference", [np.random.default_rng(0).random((2, 3, 4), np.float32)])


def test_the_standard_backend_runs_models_and_nodes(device):
    x = np.float32([-1, 2])
    model, _ = one_node("Relu", x)
    backend = tw.onnx_backend
    assert backend.supports_device("CPU") and not backend.supports_device("CUDA:7")
    assert backend.is_compatible(model) and not backend.is_compatible(one_node("Nothing", x)[0])
    for results in (
        backend.prepare(model, device.id).run({"x0": x}),
        backend.run_model(model, x, device.id),
        backend.run_node(model.graph.node[0], [x], device.id),
    ):
        assert results[0].tolist() == results["y0"].tolist() == [0, 2]
    with pytest.raises(tw.InputError, match="expected 1 inputs"):
        backend.run_model(model, [x, x], device.id)


@pytest.mark.parametrize("limit", [0, 150, 1000])
def test_suppression_of_many_boxes(limit):
    rng = np.random.default_rng(0)
    boxes = rng.random((1, 700, 4), np.float32) * np.float32([1, 1, 0.2, 0.2])
    feed = [boxes, rng.random((1, 2, 700), np.float32)]
    limits = [limit], np.float32([0.2])
    model, _ = one_node("NonMaxSuppression", *feed, *limits, fed=2, center_point_box=1)
    check(model, "reference", feed)
