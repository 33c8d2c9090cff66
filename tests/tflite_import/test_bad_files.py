"""Damaged, unsupported and oversized TFLite files, and the names and inputs that they carry."""

import tracemalloc

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers
from support.tflite_cases_layers import applying, body, loop
from support.tflite_catalogue import CASES
from support.tflite_fuzz import damaged, survives
from support.tflite_models import (
    Graph,
    Op,
    Tensor,
    chain,
    constant,
    file_of,
    given,
    options,
    packed,
    result,
    unpacked,
)
from support.tflite_oracle import run

import tilework as tw

X = np.float32([[1, -2, 3], [-4, 5, -6]])
IMAGE = np.ones((1, 4, 4, 1), np.float32)


def load(*graphs, device="reference"):
    return tw.load(file_of(*graphs), device=device)


def one(name, *inputs, settings=None, output=None):
    return chain(Op(name, list(inputs), [output or result()], settings))


def run_graph(graph, *others, device="reference"):
    return run(load(graph, *others, device=device), [tensor.data for tensor in graph.inputs])


def test_no_prefix_of_a_file_raises_another_error():
    data, inputs = next(case for case in CASES if case.op == "CONV_2D").model(0)
    assert survives(data, inputs, "reference")
    ran = [survives(data[:length], inputs, "reference") for length in range(0, len(data), 3)]
    assert not any(ran[: -len(ran) // 10])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "seeds",
    [
        range(1000),
        *(
            pytest.param(range(n, n + 5000), marks=pytest.mark.slow)
            for n in range(1000, 20_000, 5000)
        ),
    ],
    ids=str,
)
def test_damaged_files_run_or_are_refused(seeds):
    ran = [survives(*damaged(seed), "reference") for seed in seeds]
    assert 0.2 < np.mean(ran) < 0.8


@pytest.mark.parametrize("count", [15, pytest.param(600, marks=pytest.mark.slow)])
def test_damaged_files_leave_the_device_usable(device, count):
    for seed in range(count):
        survives(*damaged(seed), device)
    np.testing.assert_array_equal(run_graph(one("NEG", given(X)), device=device)[0], -X)


def test_the_format_is_known_from_the_content(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(file_of(one("NEG", given(X))))
    np.testing.assert_array_equal(tw.load(path, device="reference")(X), -X)


def test_weights_behind_the_flatbuffer():
    model = unpacked(one("ADD", given(X), constant(X)))
    model.buffers[1] = schema.BufferT(offset=1024, size=X.nbytes)
    data = packed(model).ljust(1024, b"\0") + X.tobytes()
    np.testing.assert_array_equal(tw.load(data, device="reference")(X), 2 * X)
    with pytest.raises(tw.ModelError, match="truncated"):
        tw.load(data[:-1], device="reference")


def cycle():
    a, b = result(), result()
    return chain(Op("ADD", [given(X), b], [a]), Op("NEG", [a], [b]))


def defined_twice():
    y = result()
    return chain(Op("NEG", [given(X)], [y]), Op("ABS", [given(X)], [y]))


CODES = given(np.int8([1, 2]), 0.1)
BRANCHES = options("If", then_subgraph_index=0, else_subgraph_index=7)
SLOPE = options("LeakyRelu", alpha=np.inf)
BROKEN = {
    "part of a cycle": cycle(),
    "defined twice": defined_twice(),
    "never defined": one("ADD", given(X), result(shape=(2, 3))),
    "its shape needs 28": one("ADD", given(X), Tensor("float32", (7,), X[0], is_constant=True)),
    "negative size": one("NEG", Tensor("float32", (-3,), X)),
    "do not broadcast": one("ADD", given(X), constant(X.T)),
    "not positive and finite": one("DEQUANTIZE", given(CODES.data, -0.5)),
    "zero points": one("DEQUANTIZE", given(CODES.data, 0.5, 300)),
    "subgraph 7": one("IF", given([True]), settings=BRANCHES),
    "out of range": one("GATHER", given(X), [2]),
    "does not suit": one("MAX_POOL_2D", given(IMAGE), settings=options("Pool2D")),
    "options are damaged": one("AudioSpectrogram", given(X), settings=b"\x24"),
    "no stride": one("AudioSpectrogram", given(X), settings=flexbuffers.Dumps({"window_size": 2})),
    "its slope is inf": one("LEAKY_RELU", CODES, settings=SLOPE, output=result("int8", 0.1)),
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_file_is_refused_at_load_with_the_cause(message):
    with pytest.raises(tw.ModelError, match=message):
        load(BROKEN[message])


def test_one_error_lists_all_that_is_unsupported():
    a, b, c = (result(name=name, shape=X.shape) for name in "abc")
    sign_bit = options("Add", fused_activation_function=5)
    graph = chain(
        Op("FlexErf", [given(X)], [a]),
        Op("ADD", [a, a], [b], sign_bit),
        Op("CAST", [b], [wide := result("uint64", name="wide")]),
        Op("LSH_PROJECTION", [b, wide], [c]),
    )
    with pytest.raises(tw.UnsupportedError) as raised:
        load(graph)
    for part in ["FlexErf", "'a'", "activation number 5", "'b'", "uint64", "LSH_PROJ", "'c'"]:
        assert part in str(raised.value)


def test_what_a_branch_lacks_is_found_at_load():
    x, settings = given(X), options("If", then_subgraph_index=1, else_subgraph_index=2)
    main = chain(Op("IF", [constant([True]), x], body(x), settings))
    with pytest.raises(tw.UnsupportedError, match="Mystery"):
        load(main, applying("ADD", x, constant(X)), applying("Mystery", x, constant(X)))


def test_a_type_that_an_operator_lacks_is_refused():
    x = given(np.int16([1, 2]), 0.1)
    with pytest.raises(tw.UnsupportedError, match="HARD_SWISH: the type int16"):
        load(one("HARD_SWISH", x, output=result("int16", 0.1)))


def test_names_are_only_text(device, sources):
    names = ['"); */ }} {{ 7*7 }}\n#error', "[bold]输出\\ {% raw %}'"]
    model = load(one("NEG", given(X, name=names[0]), output=result(name=names[1])), device=device)
    assert [*model.inputs, *model.outputs] == names
    np.testing.assert_array_equal(model.run({names[0]: X})[names[1]], -X)
    assert model.profile({names[0]: X})[0].layers == (names[1],)
    load(one("NEG", given(X, name="a"), output=result(name="b")), device=device)(X)
    hostile, plain = sources
    assert hostile == plain


def test_repeated_and_missing_names_are_told_apart():
    x, y = given(X, name="x"), given(X, name="x")
    model = load(one("SUB", x, y, output=result(name="")))
    assert (list(model.inputs), list(model.outputs)) == (["x", "x_1"], ["_0"])
    np.testing.assert_array_equal(model(3 * X, X), 2 * X)


def recursion():
    x, settings = given(X), options("If", then_subgraph_index=0, else_subgraph_index=0)
    return [chain(Op("IF", [constant([True]), x], body(x), settings))]


def folding(count):
    """A shape that is the sum of very many constants."""
    ones, twos, total = (result("int32") for _ in range(3))
    return chain(
        Op("FILL", [[count], 1], [ones]),
        Op("ADD", [ones, ones], [twos]),
        Op("SUM", [twos, [0]], [total], options("Reducer", keep_dims=True)),
        Op("RESHAPE", [given(X), total], [result()]),
    )


OVERSIZED = {
    "elements": [one("TILE", given(X), [2**16, 2**16])],
    "axes": [one("RESHAPE", given(X), [1] * 16 + [6])],
    "range": [one("RANGE", 0, 2**31 - 1, 1, output=result("int32"))],
    "resize": [one("RESIZE_BILINEAR", given(IMAGE), [1, 2**30])],
    "one-hot": [one("ONE_HOT", given(np.int32(1)), 2**30, np.float32(1), np.float32(0))],
    "transform": [one("RFFT2D", given(X), [1, 2**21], output=result("complex64"))],
    "nesting": recursion(),
    "trips": loop(constant(np.int32(0)), given(X), 1, step=0),
    "trips by data": loop(given(np.float32(0)), given(X), np.float32(1), np.float32(0)),
}


@pytest.mark.parametrize("kind", OVERSIZED)
def test_limits(kind):
    with pytest.raises(tw.UnsupportedError, match=r"limit| over "):
        run_graph(*OVERSIZED[kind])


def test_loading_does_not_fold_a_huge_constant():
    tracemalloc.start()
    try:
        load(folding(2**31 - 1))
        assert tracemalloc.get_traced_memory()[1] < 2**27
    finally:
        tracemalloc.stop()


def test_a_window_far_beyond_the_image_costs_nothing():
    window = options("Pool2D", stride_w=1, stride_h=1, filter_width=1, filter_height=10**8)
    (means,) = run_graph(one("AVERAGE_POOL_2D", given(IMAGE), settings=window))
    np.testing.assert_array_equal(means, IMAGE)


def test_a_long_chain_does_not_exhaust_the_stack():
    tensors = [given(X), *(result() for _ in range(3001))]
    graph = chain(*map(Op, ["NEG"] * 3001, ([x] for x in tensors), ([y] for y in tensors[1:])))
    np.testing.assert_array_equal(run_graph(graph)[0], -X)


WHOLE = result("int32")
BAD_VALUES = {
    "index past the end": one("GATHER", given(X), given(np.int32([2]))),
    "negative index": one("GATHER", given(X), given(np.int64([-1]))),
    "tuple": one("GATHER_ND", given(X), given(np.int32([[0, 3]]))),
    "token": one("EMBEDDING_LOOKUP", given(np.int32([5])), constant(X)),
    "start": one("SLICE", given(X), given(np.int32([0, 2])), [1, 2]),
    "divisor": one("FLOOR_DIV", given(np.int32([4])), given(np.int32([0])), output=WHOLE),
    "root": one("RSQRT", given(np.int8([-3]), 0.1), output=result("int8", 0.1)),
}


@pytest.mark.parametrize("kind", BAD_VALUES)
def test_values_that_litert_refuses_are_input_errors(kind):
    with pytest.raises(tw.InputError):
        run_graph(BAD_VALUES[kind])


def test_an_index_out_of_range_on_the_device(device):
    with pytest.raises(tw.InputError, match="out of range"):
        run_graph(BAD_VALUES["tuple"], device=device)


def test_an_output_may_be_an_input_or_a_constant(device):
    x, fixed = given(X), constant(2 * X)
    got = run_graph(Graph([], [x], [x, fixed, x]), device=device)
    np.testing.assert_array_equal(got, [X, 2 * X, X])


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_listing_what_is_unsupported_raises_no_warning():
    settings = {"max_detections": 1, "max_classes_per_detection": 1, "num_classes": 1}
    builder = flexbuffers.Builder()
    with builder.Map():
        for key, value in settings.items():
            builder.Int(key, value)
        builder.Float("nms_iou_threshold", 1e300, 8)
    graph = one(
        "TFLite_Detection_PostProcess", *map(given, [X] * 3), settings=bytes(builder.Finish())
    )
    with pytest.raises(tw.ModelError, match="overlap"):
        load(graph)


def test_a_layer_that_fails_at_any_size_is_a_model_error():
    graph = one(
        "TRANSPOSE", given(X, fields={"shapeSignature": [-1, 3]}), constant(np.int32([0, 0]))
    )
    with pytest.raises(tw.ModelError, match="TRANSPOSE"):
        run_graph(graph)
