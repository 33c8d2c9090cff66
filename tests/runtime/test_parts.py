"""Tensors that no buffer holds are computed in parts. Tiny buffers make that cheap to try."""

import pickle

import numpy as np
import pytest
from onnx import TensorProto, helper
from support.environment import open_device
from support.generated import check_limits
from support.onnx_models import assert_close, graph_of, model_of, one_node, session
from support.operators import random_array
from support.pretend import with_buffers
from support.random_graphs import RandomGraph, check_answers
from support.steps import window
from support.tflite_oracle import assert_same, litert, run

import tilework as tw
from tilework.core.capabilities import Capabilities
from tilework.core.spec import Form
from tilework.graph import build as g
from tilework.graph.evaluate import evaluate
from tilework.graph.graph import Graph, substitute_all
from tilework.graph.parts import steps
from tilework.graph.passes import lower
from tilework.graph.value import file_constant, placeholder
from tilework.runtime.executor import Executor
from tilework.runtime.planning import Traced, make_plan
from tilework.runtime.resident import check_fits, padded
from tilework.runtime.routines import RoutineCache
from tilework.runtime.slabs import gathered, separated

slow, node = pytest.mark.slow, helper.make_node
LIMIT = 1 << 14


@pytest.fixture
def small(one_device):
    return with_buffers(one_device)


def floats(*shape, scale=1.0):
    return np.random.default_rng(shape).standard_normal(shape, np.float32) * np.float32(scale)


def check_model(model, inputs, device, precision="fp32", tolerance=1e-4):
    """Against ONNX Runtime. It gives the loaded model."""
    loaded = tw.load(model.SerializeToString(), device=device, precision=precision)
    assert_close(list(loaded.run(inputs).values()), session(model).run(None, inputs), tolerance)
    return loaded


def tiny_limit(case, seed, least):
    """The largest tensor of a random graph takes a few buffers."""
    largest = max(x.nbytes for x in case.arrays.values())
    return max(1 << largest.bit_length() >> 2 + seed % 2, least)


def in_numpy(graph, arrays, limit, precision="fp32"):
    """The results of a graph's parts, as the reference computes them."""
    device = Capabilities(int64=True, max_buffer_bytes=limit)
    (parted, refusals), wholes = steps.in_parts(lower(graph, device, precision), device, limit)
    for x in (*parted.inputs, *parted.nodes()):
        check_fits(x.form, device)
    feeds = dict(zip(parted.inputs, separated(arrays, limit), strict=True))
    outputs = parted.outputs[: len(parted.outputs) - len(refusals)]
    return gathered(evaluate(outputs, feeds), wholes, limit)


@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(40, 380), marks=slow)])
def test_the_parts_of_random_graphs_keep_the_answer(seeds):
    for seed in seeds:
        case = RandomGraph(seed)
        arrays, limit = list(case.feeds.values()), tiny_limit(case, seed, 1024)
        check_answers(case, in_numpy(case.graph, arrays, limit, case.precision))


@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 8), marks=slow)])
def test_random_graphs_run_in_parts(device, seeds):
    for seed in seeds:
        case = RandomGraph(seed)
        check_answers(case, run_in_parts(case, with_buffers(device, tiny_limit(case, seed, 4096))))


def run_in_parts(case, device):
    def trace(inputs):
        replacements = dict(zip(case.feeds, inputs.values(), strict=True))
        return dict(enumerate(substitute_all(case.graph.outputs, replacements)))

    inputs = {str(i): x for i, x in enumerate(case.feeds.values())}
    return list(Executor(trace, device, case.precision).run(inputs).values())


@pytest.mark.parametrize("monoid", ["argmax", "argmin", "max"])
def test_the_first_of_equals_and_of_nans_wins_across_parts(monoid):
    x = np.zeros((4, 3, 400), "float32")
    x[0, 1, [7, 390]], x[1, 2, [150, 399]], x[1, 0, 5] = 5, np.nan, 9
    x[2, 0, 399], x[2, 2, 0], x[3, [0, 2], 250] = -5, -5, np.nan
    given = placeholder(Form(x.shape, x.dtype))
    (got,) = in_numpy(Graph((given,), (g.reduce(monoid, given, (1, 2)),)), [x], 512)
    np.testing.assert_array_equal(got, getattr(np, monoid)(x.reshape(4, -1), 1))


def test_tensors_and_eager_operators(small):
    x, weights = floats(3, 50, 70), floats(70, 90)
    codes = random_array(np.random.default_rng(0), (70_001,), "int8")
    given = tw.tensor(x, device=small)
    np.testing.assert_array_equal(given.numpy(), x)
    np.testing.assert_array_equal(tw.relu(given).numpy(), x.clip(0))
    np.testing.assert_array_equal(given.reshape(35, 300).T.numpy(), x.reshape(35, 300).T)
    np.testing.assert_array_equal(tw.full((9000,), 7, "int32", device=small).numpy(), [7] * 9000)
    assert_close([(given @ weights).numpy()], [x @ weights])
    assert tw.sum(tw.tensor(codes, device=small)).item() == codes.sum(dtype="int64")
    moved = pickle.loads(pickle.dumps(tw.tensor(given, device="reference")))
    np.testing.assert_array_equal(moved.numpy(), x)


def test_integer_products_keep_their_bits(small):
    rng = np.random.default_rng(0)
    a, b = (random_array(rng, shape, "int8") for shape in ((3, 20_003), (20_003, 2)))
    got = tw.matmul_integer(tw.tensor(a, device=small), b).numpy()
    np.testing.assert_array_equal(got, a.astype("int32") @ b)


def image_network(height, width, channels):
    """It has what works across the borders of parts, and what sums over all of them."""
    pads = {"pads": [1] * 4}
    nodes = [
        node("Conv", ["x", "first"], ["a"], **pads),
        node("InstanceNormalization", ["a", "scale", "scale"], ["b"]),
        node("Relu", ["b"], ["skip"]),
        node("MaxPool", ["skip"], ["c"], kernel_shape=[3, 3], strides=[2, 2], **pads),
        node("Resize", ["c", "", "twice"], ["d"], mode="linear"),
        node("Concat", ["skip", "d"], ["e"], axis=1),
        node("Conv", ["e", "second"], ["f"], strides=[2, 2], **pads),
        node("GlobalAveragePool", ["skip"], ["means"]),
        node("DepthToSpace", ["f"], ["y"], blocksize=2, mode="CRD"),
    ]
    constants = {
        "first": floats(channels, 3, 3, 3, scale=0.2),
        "second": floats(16, 2 * channels, 3, 3, scale=0.1),
        "scale": floats(channels),
        "twice": np.array([1, 1, 2, 2], "float32"),
    }
    inputs = {"x": floats(1, 3, height, width)}
    return model_of(nodes, inputs, ["y", "means"], constants), inputs


@pytest.mark.parametrize("precision", ["fp32", pytest.param("fp16", marks=slow)])
def test_an_image_network(small, precision):
    model, inputs = image_network(40, 36, 8)
    loaded = check_model(model, inputs, small, precision, 2e-2 if precision == "fp16" else 1e-4)
    assert loaded.verify(inputs).ok
    assert sum(len(row.layers) > 0 for row in loaded.profile(inputs)) > 20
    assert loaded.memory(inputs).planned > LIMIT


@slow
def test_an_integer_model_keeps_its_bits(shared, one_device):
    data = (shared / "models" / "tflite" / "resnet8_cifar10_int8.tflite").read_bytes()
    model = tw.load(data, device=with_buffers(one_device, 1 << 13))
    inputs = [random_array(np.random.default_rng(0), (1, 32, 32, 3), "int8")]
    assert_same(run(model, inputs), litert(data, inputs), 0)


@slow
def test_a_layer_is_widened_if_one_of_its_parts_overflows(small):
    x, weights = floats(500, 40), floats(40, 40)
    x[400:] *= 1e4
    model = tw.compile(lambda x: tw.relu(x @ weights) @ weights, device=small, precision="fp16")
    assert_close([np.asarray(model(x))], [(x @ weights).clip(0) @ weights], 2e-3)


def language_model(words, width, dtype="float32"):
    """Its table is also its output projection."""
    table = floats(words, width, scale=0.3)
    nodes = [
        node("Gather", ["table", "ids"], ["rows"]),
        node("Transpose", ["table"], ["projection"]),
        node("MatMul", ["rows", "projection"], ["y"]),
    ]
    constants = {"table": table}
    if dtype == "int8":
        constants = {"codes": (table * 80).astype(dtype), "step": np.array(1 / 80, "float32")}
        nodes.insert(0, node("DequantizeLinear", ["codes", "step"], ["table"]))
    elif dtype == "float16":
        constants = {"halves": table.astype(dtype)}
        nodes.insert(0, node("Cast", ["halves"], ["table"], to=TensorProto.FLOAT))
    model = model_of(nodes, {"ids": np.zeros((1, 1), "int64")}, ["y"], constants)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "tokens"
    return model


@pytest.mark.parametrize(
    ("dtype", "precision"),
    [("float32", "fp16"), ("int8", "fp32"), pytest.param("float16", "fp32", marks=slow)],
)
def test_a_table_that_is_also_a_projection(small, dtype, precision):
    model, ids = language_model(301, 48, dtype), np.array([[0, 300, -1, 150, 149, 7]])
    loaded = check_model(
        model, {"ids": ids}, small, precision, 2e-3 if precision == "fp16" else 1e-5
    )
    with pytest.raises(tw.InputError, match="out of range"):
        loaded.run({"ids": ids + 1})


def test_sizes_stay_open_while_only_weights_are_in_parts(small):
    model, plans = language_model(301, 48), []
    loaded, oracle = tw.load(model.SerializeToString(), device=small), session(model)
    for tokens in (2, 3, 5, 9, 30, 4):
        inputs = {"ids": np.arange(tokens)[None] * 10}
        assert_close(list(loaded.run(inputs).values()), oracle.run(None, inputs))
        plans.append(loaded.stats().plans)
    # The logits of 30 tokens are in parts too.
    assert plans == [1, 2, 2, 2, 3, 3]


def test_plans_in_parts_are_stored_prepared_submitted_and_tuned(small, own_cache, tmp_path):
    model, inputs = one_node("Softmax", floats(40, 200))
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    first, want = tw.load(path, device=small), session(model).run(None, inputs)
    first.prepare({"x0": (40, 200)})
    assert_close(list(first.submit(inputs).result().values()), want)
    second = tw.load(path, device=small)
    assert_close(
        [x.numpy() for x in second.run({"x0": tw.tensor(inputs["x0"], device=small)}).values()],
        want,
    )
    assert (first.stats().plans, second.stats().plans) == (1, 0)
    second.tune(inputs, budget=0.2)
    assert_close(list(second.run(inputs).values()), want)


def test_steps_on_the_host_and_sizes_from_the_data(small):
    check_model(*one_node("NonZero", floats(70, 70).clip(0)), small)
    check_model(*one_node("Sqrt", np.abs(floats(50, 60)).astype("float64")), small, tolerance=1e-12)


@slow
def test_a_loop_carries_and_scans_tensors_in_parts(small):
    x = floats(50, 100)
    given = {"i": np.array(0), "going": np.array(True), "old": x}
    inner = [node("Add", ["old", "old"], ["new"]), node("Neg", ["old"], ["row"])]
    body = graph_of([*inner, node("Identity", ["going"], ["on"])], given, ["on", "new", "row"])
    inputs = {"count": np.array(3), "x": x}
    loop = node("Loop", ["count", "", "x"], ["last", "rows"], body=body)
    got = tw.load(model_of([loop], inputs, ["last", "rows"]).SerializeToString(), device=small)
    assert_close(list(got.run(inputs).values()), [8 * x, np.stack([-x, -2 * x, -4 * x])], 0)


@slow
@pytest.mark.parametrize(("steps", "batch"), [(90, 2), (3, 200)])
def test_a_recurrent_layer(small, steps, batch):
    weights = floats(1, 64, 8, scale=0.3), floats(1, 64, 16, scale=0.3)
    check_model(*one_node("LSTM", floats(steps, batch, 8), *weights, hidden_size=16), small)


def planned(function, *shapes, precision="fp32"):
    """For buffers of 128 MiB. No memory is behind it."""
    inputs = tuple(placeholder(Form(shape, np.dtype("float32"))) for shape in shapes)
    graph = Graph(inputs, (function(*inputs),))
    plan, routines = make_plan(Traced(graph), RoutineCache(Capabilities()), precision)
    for routine in routines:
        check_limits(routine)
    blocks = plan.layout.places(list(map(padded, plan.nbytes)), Capabilities().max_buffer_bytes)[1]
    return plan, sum(blocks)


def test_a_deep_network_takes_little_more_memory_than_two_of_its_images():
    def layers(x):
        for depth in (4, *[64] * 9):
            x = g.relu(g.conv(x, g.constant(floats(64, 3, 3, depth)), window(3, padding=1)))
        return g.reduce("max", x, -1)

    assert planned(layers, (1, 1080, 1920, 4))[1] < 2.5 * 1080 * 1920 * 64 * 4


def test_attention_scores_are_never_all_in_memory():
    def attend(queries, keys, values):
        return g.matmul(g.softmax(g.matmul(queries, g.move_axis(keys, -1, -2))), values)

    assert planned(attend, *[(2, 20_000, 64)] * 3)[1] < 4 << 27


def test_masked_attention_on_operands_in_parts_stays_fused():
    def attend(queries, keys, values, mask):
        return g.matmul(g.softmax(g.matmul(queries, g.move_axis(keys, -1, -2)) + mask), values)

    plan, _ = planned(attend, *[(64, 16, 2048, 64)] * 3, (2048, 2048))
    assert any("attention" in step.name for step in plan.steps)
    queries, keys, values, mask = arrays = [*(floats(3, 3, 2, 40, 8) * 0.5), floats(40, 40)]
    given = tuple(placeholder(Form(x.shape, x.dtype)) for x in arrays)
    powers = np.exp(queries @ keys.swapaxes(2, 3) + mask)
    want = powers / powers.sum(3, keepdims=True) @ values
    assert_close(in_numpy(Graph(given, (attend(*given),)), arrays, 4096), [want])


def test_groups_of_filters_are_cut_with_no_work_repeated(small):
    weights = file_constant(np.zeros((9000, 3, 3, 2000), "float32"))
    plan, _ = planned(lambda x: g.conv(x, weights, window(3), groups=3), (1, 3, 3, 6000))
    assert sum(step.operations for step in plan.steps) == 2 * weights.size
    model, inputs = one_node("Conv", floats(1, 48, 4, 4), floats(90, 16, 3, 3), group=3)
    check_model(model, inputs, small)


def test_plans_of_all_sizes_cut_a_table_alike():
    table = file_constant(np.zeros((150_000, 896), "float32"))

    def logits(x):
        return g.matmul(g.take(table, g.convert(x, "int32")), g.transpose(table))

    plans = [planned(logits, (1, tokens))[0] for tokens in (1, 100, 4000)]
    assert len({frozenset(x.digest for x in plan.weights.values()) for plan in plans}) == 1


def test_weights_that_pass_the_limit_only_once_they_are_padded():
    weights = file_constant(np.zeros((1 << 20, 31), "float32"))
    plan, _ = planned(lambda x: g.matmul(x, weights) + g.constant(floats(31)), (2, 1 << 20))
    assert sum(step.operations for step in plan.steps) == 2 * 2 * 31 << 20
    assert len(plan.weights) > 1


def test_a_step_of_too_many_parts_is_refused(small, monkeypatch):
    monkeypatch.setattr(steps, "MAX_PARTS", 4)
    with pytest.raises(tw.DeviceError, match=r"largest buffer.*over 4 parts"):
        tw.full((50_000,), 1, "float32", device=small)


def test_a_window_that_spans_more_than_a_buffer_is_refused():
    def layer(x):
        return g.conv(x, g.constant(floats(8, 2, 2, 2)), window(2, dilation=6000))

    with pytest.raises(tw.DeviceError, match=r"largest buffer.*conv cannot be computed in parts"):
        planned(layer, (1, 6004, 6004, 2))


@pytest.fixture(params=["gles", "vulkan"])
def real(request):
    """With buffers of 128 MiB, as Mesa's software drivers have anyway."""
    device = open_device(request.param)
    fits = device.capabilities.max_buffer_bytes == 1 << 27
    return device if fits else with_buffers(device, 1 << 27)


@slow
def test_a_tensor_beyond_128_mib(real):
    x = np.arange(-17_000_000, 17_000_000, dtype="int32").reshape(-1, 1000)
    positive = tw.relu(tw.tensor(x, device=real))
    np.testing.assert_array_equal(positive.numpy(), x.clip(0))
    np.testing.assert_array_equal(tw.sum(positive, 0).numpy(), x.clip(0).sum(0))


@slow
def test_a_table_beyond_128_mib(real):
    check_model(language_model(36_000, 1024), {"ids": np.array([[35_999, 0, 18_000]])}, real)


@slow
def test_a_1080p_activation(real):
    nodes = [
        node("Conv", ["x", "first"], ["a"]),
        node("Relu", ["a"], ["b"]),
        node("Conv", ["b", "second"], ["y"], strides=[4, 4], pads=[1] * 4),
    ]
    constants = {"first": floats(20, 1, 1, 1), "second": floats(4, 20, 3, 3)}
    inputs = {"x": floats(1, 1, 1080, 1920)}
    check_model(model_of(nodes, inputs, ["y"], constants), inputs, real)
