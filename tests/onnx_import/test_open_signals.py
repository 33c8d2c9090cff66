"""Images of any size, and counts that come from the data, are served by one plan."""

import itertools

import numpy as np
import pytest
from support.onnx_models import assert_close, parsed, session
from support.varying import DEVICES, Traces

import tilework as tw

IMAGES = [(2, 12, 17), (3, 15, 10)], [(4, 9, 9), (2, 16, 32), (5, 11, 23), (3, 33, 8), (2, 14, 13)]
SMALL_IMAGES = [(1, 4, 5), (2, 3, 3), (0, 6, 6)]
WEIGHTS = "float[2, 2, 3, 3] w = {" + ", ".join(str(n % 7 - 3) for n in range(36)) + "}"


def resize(attributes, scales="1.5, 0.6"):
    return f'<float[4] s = {{1, 1, {scales}}}> {{ y = Resize <{attributes}> (x, "", s) }}'


def resize_to(attributes, arithmetic):
    """`arithmetic` makes the floats `wanted` from the image's height and width, `given`."""
    return f"""<float half = {{0.5}}, float three = {{3}}, float odd = {{1.3}}> {{
        whole = Shape <start = 2> (x)
        given = Cast <to = 1> (whole)
        {arithmetic}
        sizes = Cast <to = 7> (wanted)
        outer = Shape <end = 2> (x)
        all = Concat <axis = 0> (outer, sizes)
        y = Resize <{attributes}> (x, "", "", all) }}"""


def layer(operator, attributes):
    if "Conv" in operator:
        return f"<{WEIGHTS}> {{ y = {operator} <{attributes}> (x, w) }}"
    return f"{{ y = {operator} <kernel_shape = [3, 2], {attributes}> (x) }}"


MODE = "coordinate_transformation_mode"
ON_IMAGES = {
    "same convolution": layer("Conv", 'auto_pad = "SAME_UPPER", strides = [2, 3]'),
    "transposed": layer("ConvTranspose", "strides = [2, 3], pads = [1, 0, 1, 2]"),
    "same transposed": layer("ConvTranspose", 'auto_pad = "SAME_LOWER", strides = [2, 2]'),
    "same pool": layer("AveragePool", 'auto_pad = "SAME_LOWER", strides = [2, 2]'),
    "ceiling": layer("MaxPool", "ceil_mode = 1, strides = [2, 3], pads = [1, 0, 1, 1]"),
    "ceiling with pads counted": layer(
        "AveragePool", "ceil_mode = 1, count_include_pad = 1, strides = [2, 2], pads = [1, 1, 1, 0]"
    ),
    "dilated pool": layer("AveragePool", "dilations = [1, 2], pads = [2, 1, 1, 1]"),
    "nearest": resize(f'{MODE} = "asymmetric", nearest_mode = "floor"', "2, 4"),
    "nearest at halves": resize('nearest_mode = "round_prefer_ceil"', "0.5, 1.5"),
    "linear": resize('mode = "linear"', "1.5, 0.75"),
    "cubic": resize(f'mode = "cubic", exclude_outside = 1, {MODE} = "align_corners"', "2, 2"),
    "antialiased": resize('mode = "linear", antialias = 1', "0.5, 0.5"),
    "to a fixed size": """<int64[2] s = {7, 12}> {
        y = Resize <mode = "linear", axes = [2, 3]> (x, "", "", s) }""",
    "by a floor": resize_to('mode = "linear"', "part = Mul (given, half) wanted = Floor (part)"),
    "by a ceiling": resize_to(
        'mode = "linear"', "a = Div (given, three) b = Ceil (a) wanted = Mul (b, three)"
    ),
    "by a rounded product": resize_to('mode = "linear"', "wanted = Mul (given, odd)"),
    "sampled": """<int64[1] two = {2}, float[1, 2, 3] m = {0.9, 0.2, 0.1, -0.3, 1.1, 0}> {
        batch = Shape <end = 1> (x)
        rest = Constant <value_ints = [2, 3]> ()
        each = Concat <axis = 0> (batch, rest)
        theta = Expand (m, each)
        size = Shape (x)
        grid = AffineGrid (theta, size)
        y = GridSample <padding_mode = "reflection"> (x, grid) }""",
}


def checker(traces, text, feed):
    model = parsed(text)
    loaded, oracle = tw.load(model.SerializeToString(), device=traces.device), session(model)

    def check(size):
        inputs = feed(np.random.default_rng(0), *size)
        assert_close(list(loaded.run(inputs).values()), oracle.run(None, inputs), 2e-5)

    return check


@pytest.fixture(params=DEVICES)
def traces(request, monkeypatch):
    return Traces(monkeypatch, request.param)


def image(rng, batch, height, width):
    return {"x": rng.standard_normal((batch, 2, height, width), np.float32)}


@pytest.mark.parametrize("name", ON_IMAGES)
def test_an_image_may_have_any_size(traces, name):
    text = f"g (float[N, 2, H, W] x) => (float[N, 2, A, B] y) {ON_IMAGES[name]}"
    special = SMALL_IMAGES[1:2] if name == "sampled" else SMALL_IMAGES[:2]
    traces.follow(checker(traces, text, image), *IMAGES, special)


def tensor(name, *shape):
    numbers = np.random.default_rng(0).normal(0, 0.2, shape).round(3).ravel()
    return f"float{list(shape)} {name} = {{{', '.join(map(str, numbers))}}}"


VOCODER = f"""g (float[1, 4, T] x) => (float[1, 1, S] y)
    <{tensor("w", 8, 4, 3)}, {tensor("up", 8, 16, 8)}, {tensor("b", 16)},
     {tensor("last", 1, 16, 7)}, int64[6] past = {{0, 0, 4, 0, 0, 0}}> {{
    padded = Pad (x, past)
    causal = Conv <dilations = [2]> (padded, w)
    long = ConvTranspose <strides = [4], pads = [2, 2]> (causal, up, b)
    leaky = LeakyRelu (long)
    wave = Conv <pads = [3, 3]> (leaky, last)
    y = Tanh (wave) }}"""


def frames(rng, length):
    return {"x": rng.standard_normal((1, 4, length), np.float32)}


def test_a_vocoder_takes_any_number_of_frames(traces):
    traces.follow(checker(traces, VOCODER, frames), [(9,), (14,)], [(2,), (16,), (301,)], [(1,)])


@pytest.mark.parametrize("second", [14, 24])
def test_padding_to_a_multiple_and_cutting_back_serves_every_length(traces, second):
    text = f"""g (float[1, 4, T] x) => (float[1, 8, S] y)
        <{tensor("w", 8, 4, 1)}, int64[1] unit = {{8}}, int64[5] none = {{0, 0, 0, 0, 0}},
         int64[1] start = {{0}}, int64[1] axis = {{2}}> {{
        length = Shape <start = 2> (x) rest = Mod (length, unit) gap = Sub (unit, rest)
        missing = Mod (gap, unit) widths = Concat <axis = 0> (none, missing)
        mixed = Conv (x, w) padded = Pad (mixed, widths)
        y = Slice (padded, start, length, axis) }}"""
    traces.follow(checker(traces, text, frames), [(9,), (second,)], [(16,), (8,), (3,), (21,)])


def test_groups_of_channels_are_normalised_at_any_length(traces):
    text = f"""g (float[1, 4, T] x) => (float[1, 4, T] y)
        <{tensor("w", 32, 4, 3)}, {tensor("s", 2)}, {tensor("b", 2)}, {tensor("v", 4, 32, 3)},
         int64[3] groups = {{0, 2, -1}}> {{
        wide = Conv <pads = [1, 1]> (x, w) shape = Shape (wide) flat = Reshape (wide, groups)
        normal = InstanceNormalization (flat, s, b) back = Reshape (normal, shape)
        y = Conv <pads = [1, 1]> (back, v) }}"""
    traces.follow(checker(traces, text, frames), [(9,), (14,)], [(2,), (700,)])


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 2e-5), ("fp16", 5e-3)])
def test_a_vocoder_at_one_length(device, precision, tolerance):
    model, inputs = parsed(VOCODER), frames(np.random.default_rng(0), 11)
    got = tw.load(model.SerializeToString(), device=device, precision=precision).run(inputs)
    assert_close(list(got.values()), session(model).run(None, inputs), tolerance)


@pytest.mark.parametrize("mode", ["edge", "wrap", "reflect", "symmetric"])
def test_a_border_of_copies_may_be_longer_than_its_axis(traces, mode):
    model = tw.compile(lambda x: tw.pad(x, (7, 4), mode), device=traces.device)

    def check(length):
        x = np.arange(length, dtype=np.float32)
        np.testing.assert_array_equal(model(x), np.pad(x, (7, 4), mode))

    traces.follow(check, [9, 12], [2, 3, 7, 8, 64], [1])


def test_sizes_that_pass_through_exact_floats_ask_nothing(monkeypatch):
    traces = Traces(monkeypatch, "reference")
    monkeypatch.delattr("tilework.runtime.staging.StagedTrace._ask")
    for name in ("by a floor", "by a ceiling"):
        text = f"g (float[N, 2, H, W] x) => (float[N, 2, A, B] y) {ON_IMAGES[name]}"
        traces.follow(checker(traces, text, image), *IMAGES)


def test_a_size_beyond_a_floats_digits_is_rounded_as_the_float_is(monkeypatch):
    text = """g (float[N] x) => (int64[1] y) <float big = {1048577}> {
        size = Shape (x) real = Cast <to = 1> (size) more = Mul (real, big) y = Cast <to = 7> (more)
    }"""
    traces = Traces(monkeypatch, "opencl")
    check = checker(traces, text, lambda _, length: {"x": np.zeros(length, np.float32)})
    traces.follow(check, [(3,), (5,)], [(7,)], [(17,)])


def masked(rng, length, count):
    """`count` elements are positive."""
    signs = rng.permutation(np.where(np.arange(length) < count, 1, -1))
    return {"x": np.float32(signs * rng.integers(1, 9, length))}


POSITIVE = "<float zero = {0}> { mask = Greater (x, zero)"
COUNTED = {
    "NonZero": f"(int64[1, C] y) {POSITIVE} y = NonZero (mask) }}",
    "Compress": f"(float[C] y) {POSITIVE} y = Compress (x, mask) }}",
    "Unique": "(float[C] y, int64[C] a, int64[N] b, int64[C] c) { y, a, b, c = Unique (x) }",
    "masked assignment": f"""(float[N] y) {POSITIVE} others = Not (mask)
        found = NonZero (mask) rows = Transpose (found)
        lost = NonZero (others) rest = Transpose (lost)
        chosen = GatherND (x, rows) roots = Sqrt (chosen)
        left = GatherND (x, rest) turned = Neg (left)
        half = ScatterND (x, rows, roots) y = ScatterND (half, rest, turned) }}""",
}


@pytest.mark.parametrize("name", COUNTED)
def test_a_count_from_the_data_costs_no_plan(traces, name):
    check = checker(traces, f"g (float[N] x) => {COUNTED[name]}", masked)
    served = [(20, 7), (9, 2), (64, 16), (33, 31), (100, 3)]
    traces.follow(check, [(12, 5), (17, 9)], served, [(6, 0), (6, 1), (6, 6), (1, 1), (0, 0)])


def test_a_mask_and_its_negation_are_counted_once(monkeypatch):
    text = f"g (float[N] x) => {COUNTED['masked assignment']}"
    model = tw.load(parsed(text).SerializeToString(), device="opencl")
    kernels = [row.kernel for row in model.profile(masked(np.random.default_rng(0), 200, 70))]
    assert sum("sum" in kernel for kernel in kernels) == 1


def test_the_places_of_a_mask_with_an_empty_negation_need_no_host_step(monkeypatch):
    text = f"""g (float[2, N] x) => (int64[2, A] lost, int64[2, B] found) {POSITIVE}
        others = Not (mask) lost = NonZero (others)
        shape = Shape (others) spread = Expand (mask, shape) found = NonZero (spread) }}"""
    traces = Traces(monkeypatch, "opencl")
    check = checker(traces, text, lambda _, length: {"x": np.ones((2, length), np.float32)})
    traces.follow(check, [(5,), (9,)], [(2,), (17,)], [(1,), (0,)])
    model = tw.load(parsed(text).SerializeToString(), device="opencl")
    assert all(row.device != "host" for row in model.profile({"x": np.ones((2, 5), np.float32)}))


SUPPRESSION = """g (float[1, N, 4] b, float[1, K, N] s, int64[1] most) => (int64[C, 3] y)
    <float iou = {0.3}, float least = {0.2}> { y = NonMaxSuppression (b, s, most, iou, least) }"""


def detections(rng, count, limit):
    corners = rng.random((1, count, 2), np.float32)
    boxes = np.concatenate([corners, corners + 0.2], 2)
    return {"b": boxes, "s": rng.random((1, 2, count), np.float32), "most": np.array([limit])}


def test_suppression_of_any_boxes_to_any_limit(traces):
    served = [(50, 4), (7, 30), (200, 200), (16, 3)]
    traces.follow(
        checker(traces, SUPPRESSION, detections), [(20, 5), (31, 9)], served, [(9, 0), (1, 1)]
    )


def test_nms_in_a_compiled_function(traces):
    def best(boxes, scores):
        return tw.nms(boxes, scores, iou=0.3, score=0.2, limit=25)

    model = tw.compile(best, device=traces.device)
    oracle = session(parsed(SUPPRESSION))

    def check(count):
        inputs = detections(np.random.default_rng(count), count, 25)
        inputs["s"] = inputs["s"][:, :1]
        got = np.asarray(model(inputs["b"][0], inputs["s"][0, 0]))
        np.testing.assert_array_equal(got, oracle.run(None, inputs)[0][:, 2])

    traces.follow(check, [20, 31], [8, 25, 26, 300], [1])


def ranked(rng, length, k):
    return {"x": np.float32(rng.integers(0, 50, (3, length))), "k": np.array([k])}


@pytest.mark.parametrize("length", ["N", 40, 3000])
def test_top_k_for_any_k(traces, length):
    text = f"""g (float[3, {length}] x, int64[1] k) => (float[3, K] y, int64[3, K] i) {{
        y, i = TopK (x, k) }}"""
    lengths = itertools.cycle([50, 70, 40, 64, 2000, 41] if length == "N" else [length])
    sizes = [(next(lengths), k) for k in (5, 9, 2, 40, 16, 33, 1, 0)]
    traces.follow(checker(traces, text, ranked), sizes[:2], sizes[2:6], sizes[6:])


def test_top_k_of_a_count_that_grows_far(traces):
    text = """g (float[3, N] x, int64[1] k) => (float[3, K] y, int64[3, K] i) {
        y, i = TopK (x, k) }"""
    served = [(2, 2), (2100, 300), (9000, 300)]
    traces.follow(checker(traces, text, ranked), [(700, 300), (105, 105)], served)


def test_random_draws_are_the_same_for_open_and_fixed_sizes(traces):
    text = "g (float[N] x) => (float[N] y) { y = RandomNormalLike <seed = 3.0> (x) }"
    data = parsed(text).SerializeToString()
    model = tw.load(data, device=traces.device)
    fixed = tw.load(data, device="reference")

    def check(length):
        want = fixed(np.zeros(6000, np.float32))[:length]
        np.testing.assert_allclose(model(np.zeros(length, np.float32)), want, atol=1e-4)

    traces.follow(check, [5, 9], [2, 64, 5000])
