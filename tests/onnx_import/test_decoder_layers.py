"""Gated delta networks, packed sequences and block-sparse attention, against ONNX Runtime."""

import numpy as np
import pytest
from onnxruntime import OrtValue
from support.onnx_models import assert_close, assert_matches_runtime, one_node, run, session

import tilework as tw

DELTA, CONV = "com.microsoft.GatedDeltaNet", "com.microsoft.VarlenCausalConvWithState"
#: As ONNX Runtime GenAI's builder writes them for Qwen3.5.
FUSED = {"gate_activation": "qwen", "beta_activation": "sigmoid", "qk_l2_norm": 1, "chunk_size": 64}


def normals():
    rng = np.random.default_rng(0)
    return lambda *shape: rng.standard_normal(shape, np.float32)


def delta_operands(tokens, batch=2, ends=None, cells=()):
    f = normals()
    qkv = f(*tokens, 2, 4), f(*tokens, 2, 4) / 2, f(*tokens, 4, 3)
    gates = -np.abs(f(*tokens, 4, *cells)), np.abs(f(*tokens, 4)) / 3
    edges = None if ends is None else np.int32([0, *ends])
    return [*qkv, edges, *gates, f(batch, 4, 3, 4), f(4), f(4, *cells)]


@pytest.mark.parametrize("rule", ["linear", "gated", "delta", "gated_delta"])
@pytest.mark.parametrize("tokens", [(2, 3), (6,)], ids=str)
def test_each_rule(rule, tokens):
    *qkv, _, decay, beta, state = delta_operands(tokens)[:7]
    gates = decay if "gated" in rule else None, beta if "delta" in rule else None
    node = one_node(DELTA, *qkv, None, *gates, state, fed=9, outputs=2, update_rule=rule, scale=0.3)
    assert_matches_runtime(*node)


@pytest.mark.parametrize("activation", ["softplus", "sigmoid", "kda"])
@pytest.mark.parametrize("cells", [(), (4,)], ids=str)
def test_each_activation_of_the_decay(activation, cells):
    settings = FUSED | {"gate_activation": activation, "gate_lower_bound": -2.0}
    operands = delta_operands((2, 3), cells=cells)
    operands[1][0, 0], operands[1][1, 0] = 0, 1e-6
    assert_matches_runtime(*one_node(DELTA, *operands, fed=6, outputs=2, **settings))


@pytest.mark.parametrize("ends", [None, (2, 14), (11, 14)], ids=str)
def test_a_query_that_holds_the_key_and_the_value(ends):
    q, k, v, *others = delta_operands((14,), ends=ends)
    joined = np.hstack([x.reshape(14, -1) for x in (q, k, v)])
    assert_matches_runtime(*one_node(DELTA, joined, None, None, *others, fed=5, outputs=2, **FUSED))


def test_packed_sequences_start_from_zeros():
    operands = delta_operands((7,), ends=(1, 5, 7))[:6]
    assert_matches_runtime(*one_node(DELTA, *operands, fed=6, outputs=2))


def test_a_prompt_and_then_tokens(one_device):
    model, _ = one_node(DELTA, *delta_operands((2, 1)), fed=6, outputs=2, **FUSED)
    for declared in model.graph.input[:5]:
        declared.type.tensor_type.shape.dim[1].dim_param = "tokens"
    oracle, state = session(model), np.zeros((2, 4, 3, 4), np.float32)
    with tw.load(model.SerializeToString(), device=one_device) as loaded:
        for tokens in (11, 1, 1):
            _, feed = one_node(DELTA, *delta_operands((2, tokens))[:6], state, fed=6)
            got = list(loaded.run(feed).values())
            assert_close(got, oracle.run(None, feed))
            state = got[1]


@pytest.mark.slow
def test_packed_halves(device):
    operands = delta_operands((14,), ends=(3, 14))
    operands[:3] = [x.astype("float16") for x in operands[:3]]
    assert_matches_runtime(*one_node(DELTA, *operands, fed=7, outputs=2, **FUSED), device, 2e-3)


def convolution(ends=(1, 6, 8), taps=4, has_bias=True, **settings):
    f, held = normals(), (taps - 1) * settings.get("dilation", 1)
    operands = f(8, 5), f(5, 1, taps), np.int32([0, *ends]), f(5) if has_bias else None
    return one_node(CONV, *operands, f(len(ends), 5, held), fed=5, outputs=2, **settings)


@pytest.mark.parametrize("settings", [{"dilation": 2}, {"has_bias": False}, {"taps": 1}], ids=str)
def test_packed_convolutions(settings):
    assert_matches_runtime(*convolution(**settings))


def test_a_packed_convolution_on_a_device(one_device):
    assert_matches_runtime(*convolution(activation="silu"), one_device)


@pytest.mark.parametrize("ends", [(5, 3, 8), (1, 6, 7), (1, 6, 9)], ids=str)
def test_offsets_that_do_not_fit_are_refused(ends):
    for node in (convolution(ends), one_node(DELTA, *delta_operands((8,), 3, ends)[:7], fed=7)):
        with pytest.raises(tw.InputError, match="must rise"):
            run(*node)


def test_captured_updates_are_refused():
    for node in (
        convolution(state_update_capacity=2),
        one_node(DELTA, *delta_operands((2, 1)), np.int32([1, 1]), **FUSED),
    ):
        with pytest.raises(tw.UnsupportedError, match=r"state_update_capacity|captured"):
            run(*node)


def sparse(tokens, lengths, columns=(0, 0, 1, 1, 2, 1, 2, 3), is_packed=False, **settings):
    f = normals()
    qkv = [f(2, tokens, channels) for channels in (64, 32, 32)]
    qkv = [np.concatenate(qkv, 2), None, None] if is_packed else qkv
    rows = np.int32([[0, 1, 3, 5, 8], [0, 1, 3, 6, 9]])
    layouts = rows, np.int32([[*columns, -1], [0, 0, 1, 0, 1, 2, 0, 2, 3]])
    return one_node(
        *("com.microsoft.SparseAttention", *qkv, *f(2, 2, 2, 64, 16), *layouts),
        *(np.int32(max(lengths)), np.int32(lengths), *f(2, 64, 8)),
        **{"num_heads": 4, "kv_num_heads": 2, "sparse_block_size": 16, **settings},
        fed=11,
        outputs=3,
    )


def assert_sparse_attention_matches(tokens, lengths, device="reference", **settings):
    """ONNX Runtime takes each row alone: in a batch, it misplaces the scores of the shorter."""
    model, feed = sparse(tokens, lengths, **settings)
    got = run(model, feed, device)
    for declared in model.graph.input:
        declared.type.tensor_type.ClearField("shape")
    oracle = session(model)
    for row, n in enumerate(lengths):
        own = {name: x[row : row + 1, :n] for name, x in feed.items() if x.ndim == 3}
        own |= {name: feed[name][row : row + 1] for name in ("x3", "x4", "x8")}
        binding, arrays = oracle.io_binding(), feed | own | {"x7": np.array(n, "int32")}
        given = {name: OrtValue.ortvalue_from_numpy(x.copy()) for name, x in arrays.items()}
        for name, x in given.items():
            binding.bind_ortvalue_input(name, x)
        binding.bind_output("y0")
        # It writes the caches only in place.
        binding.bind_ortvalue_output("y1", given["x3"])
        binding.bind_ortvalue_output("y2", given["x4"])
        oracle.run_with_iobinding(binding)
        want = binding.copy_outputs_to_cpu()
        assert_close([x[row, ..., :n, :] for x in got], [x[0, ..., :n, :] for x in want])


@pytest.mark.parametrize(
    ("tokens", "lengths"), [(55, (55, 55)), (55, (55, 40)), (1, (60, 33))], ids=str
)
@pytest.mark.parametrize(
    "settings", [{"scale": 0.4}, {"do_rotary": 1, "rotary_interleaved": 1, "is_packed": True}]
)
def test_sparse_attention(tokens, lengths, settings):
    assert_sparse_attention_matches(tokens, lengths, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [50, 1])
def test_sparse_attention_on_a_device(device, tokens):
    assert_sparse_attention_matches(tokens, (50, 35), device, do_rotary=1)


def test_a_block_beyond_its_layout_is_refused():
    with pytest.raises(tw.InputError, match="within a layout"):
        run(*sparse(1, (5, 5), columns=(0, 0, 1, 1, 2, 1, 2, 4)))
