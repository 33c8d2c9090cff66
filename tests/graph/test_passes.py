"""What the passes leave to run, and that it still gives the traced graph's answer."""

import functools

import numpy as np
import pytest
from support.operators import assert_close, random_array
from support.steps import attention, weights, window

from tilework.core.capabilities import Capabilities
from tilework.core.spec import Form
from tilework.graph import build as g
from tilework.graph.build.activation import gelu, silu
from tilework.graph.build.convolution import conv_nd, conv_transpose
from tilework.graph.evaluate import evaluate
from tilework.graph.fused import Fused
from tilework.graph.graph import Graph
from tilework.graph.passes import lower
from tilework.graph.passes.regions import MAX_SOURCES, sources_of
from tilework.graph.value import placeholder


def steps_of(function, *shapes, precision="fp32", **device):
    """Also checks the answer, and that no step needs more buffers than a launch has."""
    arrays = [random_array(np.random.default_rng(0), shape, "float32") for shape in shapes]
    feeds = {placeholder(Form(x.shape, x.dtype)): x for x in arrays}
    graph = Graph(tuple(feeds), (function(*feeds),))
    lowered = lower(graph, Capabilities(int64=True, **device), precision).graph
    got, want = (evaluate(each.outputs, feeds)[0] for each in (lowered, graph))
    assert_close(got.astype(stored := precision.replace("fp", "float")), want, stored)
    steps = [node for node in lowered.nodes() if isinstance(node.op, Fused)]
    for step in steps:
        leaves = (x for node in step.op.nodes for x in node.inputs if not x.inputs or x.is_constant)
        assert len(sources_of(leaves)) <= MAX_SOURCES
    return steps


def operators(step):
    return [node.op.name for node in step.op.nodes]


def nchw_conv(x, filters=8):
    total = g.conv(g.channels_last(x), weights((filters, 3, 3, x.shape[1])), window(3, 1, 1))
    return g.channels_first(total)


def batch_norm(x):
    scale, mean = weights((x.shape[1], 1, 1)), weights((1, x.shape[1], 1, 1)) * 2
    return (x - mean) * scale + 1


def test_a_residual_block_is_two_convolutions_and_the_last_transpose():
    def block(x):
        y = g.relu(batch_norm(nchw_conv(g.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]))))
        return g.relu(batch_norm(nchw_conv(y)) + y)

    first, second, last = steps_of(block, (2, 4, 6, 6))
    assert operators(first) == ["transpose", "conv", "add", "maximum"]
    assert operators(second) == ["conv", "add", "add", "maximum"]
    assert operators(last) == ["transpose"]


def test_an_operand_in_another_layout_does_not_transpose_the_later_layers():
    def block(x, condition):
        y = nchw_conv(x) + condition
        return nchw_conv(nchw_conv(y) + y)

    *layers, last = steps_of(block, (2, 4, 6, 6), (2, 8, 6, 6))
    assert ["conv" in operators(step) for step in layers] == [True] * 3
    assert operators(last) == ["transpose"]


def test_a_signal_is_padded_by_its_convolution():
    def causal(x):
        padded = g.channels_last(g.pad(g.channels_first(x), [(0, 0), (0, 0), (4, 0)]))
        return conv_nd(padded, weights((8, 3, 8)), g.Window((3,), (1,), ((0, 1),), (2,)))

    (step,) = steps_of(causal, (2, 9, 8))
    assert "pad" not in operators(step)


@pytest.mark.parametrize(("bias", "is_epilogue"), [((8,), True), ((), True), ((20, 1), False)])
def test_a_transposed_convolution_takes_its_bias_before_its_crop(bias, is_epilogue):
    def upsampled(x):
        return conv_transpose(x, weights((8, 8, 4)), (4,), (1,), (2,), (20,)) + weights(bias)

    first, _ = steps_of(upsampled, (2, 5, 4))
    assert ("add" in operators(first)) == is_epilogue


@pytest.mark.parametrize(("channels", "is_sum"), [(16, True), (24, False)])
def test_a_cpu_sums_a_single_filter_along_its_channels(channels, is_sum):
    def head(x):
        return g.relu(g.conv(x, weights((1, 3, 3, channels)), window(3, 2, 1)) + 1)

    (step,) = steps_of(head, (2, 7, 6, channels), serial_groups=True, vector_lanes=16)
    assert ("conv" not in operators(step)) == is_sum


def test_a_result_that_others_read_is_not_folded_away():
    def both(x):
        y = nchw_conv(x)
        return g.concat([y * weights((8, 1, 1)), y], 1)

    assert sum("conv" in operators(step) for step in steps_of(both, (1, 4, 5, 5))) == 1


@pytest.mark.parametrize(
    "function",
    [
        g.softmax,
        lambda x: g.softmax(x * 0.5 + weights((12,))),
        lambda x: g.standardize(x, -1, 1e-5) * weights((12,)) + 1,
        lambda x: x / g.elementwise("sqrt", g.mean(x * x, -1, keepdims=True) + 1e-5),
        lambda x: gelu(g.matmul(x, weights((12, 8))) + weights((8,))),
        lambda x: silu(g.transpose(x)),
    ],
    ids=["softmax", "masked softmax", "layer norm", "rms norm", "dense gelu", "transposed silu"],
)
def test_one_step(function):
    assert len(steps_of(function, (3, 5, 12))) == 1


@pytest.mark.parametrize("join", [functools.partial(g.concat, axis=1), sum], ids=["concat", "sum"])
def test_many_inputs_are_taken_in_stages(join):
    assert len(steps_of(lambda *xs: join([x * weights((4,)) for x in xs]), *[(2, 4)] * 11)) > 3


def test_self_attention_is_one_projection_and_one_step():
    def block(x, mask):
        projected = (
            g.matmul(x, weights((16, 16)) * i) + weights((16,)) * i for i in (0.1, 0.2, 0.3)
        )
        q, k, v = (g.transpose(g.reshape(y, (2, 5, 2, 8)), (0, 2, 1, 3)) for y in projected)
        return g.reshape(attention(q * 0.5, k / 3, v, mask), x.shape)

    steps = steps_of(block, (2, 5, 16), (2, 1, 1, 5))
    assert [step.op.anchors[0].op.name for step in steps] == ["matmul", "attention"]


def test_rows_that_are_marked_as_empty_do_not_keep_attention_apart():
    def marked(x, marks):
        shares = g.softmax(g.matmul(x, g.move_axis(x, -1, -2)))
        return g.matmul(g.where(marks > 0, 0, shares), x)

    assert "attention" in operators(steps_of(marked, (2, 3, 6, 8), (2, 1, 6, 1))[-2])


def test_attention_over_four_tensors_joins_two_of_them():
    assert len(steps_of(attention, (3, 5, 8), (3, 6, 8), (3, 6, 4), (5, 6))) == 2


MASKINGS = {
    "kept where marked": lambda x, a, b: g.where(a > 0, x, -1e9),
    "filled where marked": lambda x, a, b: g.where(a > 0, -2.0, x),
    "two terms": lambda x, a, b: b + (x + a),
    "filled, then a term": lambda x, a, b: g.where(a > 0, x, -3.4e38) + b,
    "a term, then filled twice": lambda x, a, b: g.where(b > 1, a, g.where(a > 0, x + b, -2.0)),
}


@pytest.mark.parametrize("heads", [1, 3])
@pytest.mark.parametrize("masking", MASKINGS)
def test_attention_fuses_with_any_masks_and_shared_keys(masking, heads):
    def block(queries, keys, values, a, b):
        for _ in range(2):
            scores = MASKINGS[masking](g.matmul(queries, keys) * 0.3, a, b)
            queries = g.matmul(g.softmax(scores), values)
        return queries

    shapes = (2, 3, 5, 8), (2, heads, 8, 6), (2, heads, 6, 8), (2, 1, 5, 1), (5, 6)
    anchors = [x.op.name for step in steps_of(block, *shapes) for x in step.op.anchors]
    assert anchors == ["attention"] * 2


def test_a_long_chain_is_cut_into_kernels_that_compile():
    steps = steps_of(lambda x: functools.reduce(lambda y, _: y * 0.5 + x, range(1000), x), (4,))
    assert max(len(operators(step)) for step in steps) <= 101


def test_a_matrix_vector_product_never_stores_its_terms():
    def layer(x, w, bias, gate):
        return (g.matmul(g.relu(x), g.transpose(w)) + bias) * gate

    assert max(step.size for step in steps_of(layer, (1, 64), (32, 64), (32,), (32,))) == 64


def test_halves_are_stored_except_where_a_constant_is_beyond_them():
    def attend(x, mask):
        scores = (
            g.matmul(g.maximum(g.elementwise("tanh", x), 0), weights((12, 12)))
            + g.maximum(mask, 0) * -1e30
        )
        # Shares on the right of a product are not attention.
        return g.matmul(weights((3, 6)), g.softmax(scores))

    steps = steps_of(attend, (6, 12), (12,), precision="fp16")
    kinds = {
        operators(step)[-2 if step.dtype == "float16" else -1]: step.dtype.name for step in steps
    }
    assert kinds == {
        "maximum": "float16",
        "multiply": "float32",
        "add": "float32",
        "divide": "float16",
        "matmul": "float32",
    }
