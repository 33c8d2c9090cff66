"""Recurrent layers, attention and ONNX Runtime's fused operators, against ONNX Runtime."""

import numpy as np
import pytest
from support.onnx_draws import Draw, sweep
from support.onnx_models import (
    MICROSOFT,
    assert_close,
    assert_matches_runtime,
    one_node,
    run,
    session,
)

import tilework as tw

GATES = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}
PARAMETERS = ("activation_alpha", "activation_beta")


def recurrent(draw, operator):
    (gates, functions), direction = (
        GATES[operator],
        draw.pick("forward", "reverse", "bidirectional"),
    )
    lanes, steps, batch, size = 1 + (direction == "bidirectional"), draw.int(1, 5), 3, 5
    operands = [
        draw.floats(steps, batch, 4),
        draw.floats(lanes, gates * size, 4) / 2,
        draw.floats(lanes, gates * size, size) / 2,
        draw.maybe(draw.floats(lanes, 2 * gates * size)),
        draw.maybe(draw.indices(1, steps, batch, dtype="int32")),
        draw.maybe(draw.floats(lanes, batch, size)),
    ]
    attributes = {"direction": direction, "hidden_size": size, "clip": draw.maybe(1.5)}
    if operator == "LSTM":
        operands += [draw.maybe(draw.floats(lanes, *shape)) for shape in ((batch, size), (15,))]
        attributes["input_forget"] = draw.flag()
    if operator == "GRU":
        attributes["linear_before_reset"] = draw.flag()
    if draw.flag():
        names = ("Tanh", "Sigmoid", "Softsign", "HardSigmoid", "ScaledTanh")
        count = lanes * functions
        attributes["activations"] = [
            draw.pick(*names[: 3 if gates == 1 else 5]) for _ in range(count)
        ]
        attributes |= {key: draw.scales(count, around=0.4) for key in PARAMETERS}
    return operands, attributes | {"outputs": 2 + (operator == "LSTM")}


def layer(operator):
    def kind(draw):
        operands, attributes = recurrent(draw, operator)
        return one_node(operator, *operands, fed=draw.pick(1, 8), **attributes)

    kind.__name__ = operator.lower()
    return kind


def quantized_lstm(draw):
    (x, w, r, b, _, h, c, _), attributes = recurrent(draw, "LSTM")
    shape = draw.pick(w.shape[:1], w.shape[:2])
    codes = [draw.codes("uint8", *weights.swapaxes(1, 2).shape) for weights in (w, r)]
    quants = [(draw.scales(*shape, around=0.004), np.full(shape, 120, np.uint8)) for _ in "wr"]
    # ONNX Runtime quantizes each thread's share of a batch on its own, so there is one row.
    x, h, c = (None if part is None else part[:, :1] for part in (x, h, c))
    operands = x, *codes, b, None, h, c, None, *quants[0], *quants[1]
    return one_node(f"{MICROSOFT}.DynamicQuantizeLSTM", *operands, **attributes)


def mask(draw, queries, keys, batch=2):
    flags = draw.indices(0, 1, batch, queries, keys, dtype="int32")
    flags[..., 0] = 1
    return draw.pick(None, draw.indices(1, keys, batch, dtype="int32"), flags[:, 0], flags)


def attention(draw):
    past = draw.pick(0, 3)
    operands = [draw.floats(2, 5, 6), draw.floats(6, 24), draw.floats(24), mask(draw, 5, 5 + past)]
    operands.append(draw.floats(2, 2, 2, past, 4) if past else None)
    attributes = {"num_heads": 2, "unidirectional": draw.flag(), "outputs": 2 if past else 1}
    if draw.flag():
        bias = None if past else draw.maybe(draw.floats(2, 2, 5, 5))
        return one_node(f"{MICROSOFT}.Attention", *operands, bias, scale=0.3, **attributes)
    return one_node(
        *(f"{MICROSOFT}.QAttention", draw.codes("uint8", 2, 5, 6), draw.codes("uint8", 6, 24)),
        *(operands[2], draw.scales(), draw.scales(around=0.004), operands[3]),
        *(np.uint8(130), np.uint8(120), operands[4]),
        **attributes,
    )


def multi_head_attention(draw):
    batch, queries, keys, past = draw.int(1, 2), draw.int(1, 5), draw.int(1, 5), draw.pick(0, 3)
    return one_node(
        f"{MICROSOFT}.MultiHeadAttention",
        *(draw.floats(batch, queries, 8), *draw.floats(2, batch, keys, 8)),
        *(draw.maybe(draw.floats(24)), mask(draw, queries, keys + past, batch)),
        draw.maybe(draw.floats(draw.pick(1, batch), draw.int(1, 2), queries, keys + past)),
        *(draw.floats(2, batch, 2, past, 4) if past else []),
        fed=8,
        outputs=3 if past else 1,
        num_heads=2,
        unidirectional=draw.pick(0, 1, 1),
    )


def group_query_attention(draw):
    """A first prompt, a token or a later chunk, in a cache that grows or that has room."""
    batch, tokens, past = draw.pick((2, 4, 0), (2, 1, 0), (2, 1, 5), (1, 3, 4))
    total = past + tokens
    last = draw.indices(tokens - 1 if past else 0, total - 1, batch, dtype="int32")
    last[0] = total - 1
    window, cap = draw.pick(-1, 1, 2), draw.pick(0.0, 2.0, -2.0)
    # What padding sees through a window is unspecified, and differs in ONNX Runtime under a cap.
    cap = 0.0 if window > 0 and last.min() < tokens - 1 else cap
    parts = [draw.floats(batch, tokens, 16 * heads) for heads in (4, 2, 2)]
    return one_node(
        f"{MICROSOFT}.GroupQueryAttention",
        *draw.pick(parts, [np.concatenate(parts, 2), None, None]),
        *draw.floats(2, batch, 2, draw.pick(past, 9), 16),
        *(last, np.int32(total), *draw.floats(2, 12, 8)),
        draw.maybe(draw.indices(0, 8, batch, tokens)),
        draw.maybe(draw.floats(draw.pick(1, batch), draw.pick(1, 4), tokens, total)),
        fed=11,
        outputs=3,
        num_heads=4,
        kv_num_heads=2,
        do_rotary=draw.pick(0, 1, 1),
        rotary_interleaved=draw.flag(),
        local_window_size=window,
        softcap=cap,
    )


def rotary_embedding(draw):
    turned = draw.pick(4, 8)
    return one_node(
        f"{MICROSOFT}.RotaryEmbedding",
        draw.floats(*draw.pick((2, 5, 24), (2, 3, 5, 8))),
        draw.pick(draw.indices(0, 8, 2, 5), draw.indices(0, 3, 1)),
        *(draw.floats(9, turned // 2), draw.floats(9, turned // 2)),
        fed=2,
        interleaved=draw.flag(),
        num_heads=3,
        rotary_embedding_dim=turned,
    )


def embedding(draw):
    return one_node(
        f"{MICROSOFT}.EmbedLayerNormalization",
        *(draw.indices(0, most, 2, 5, dtype="int32") for most in (8, 1)),
        *(draw.floats(*shape) for shape in ((9, 6), (7, 6), (2, 6), (6,), (6,))),
        draw.maybe((np.arange(5) < draw.indices(1, 5, 2, 1)).astype(np.int32)),
        draw.maybe(draw.indices(0, 6, 2, 5, dtype="int32")),
        fed=2,
        outputs=3,
    )


def quantized_embedding(draw):
    shapes = (9, 6), (7, 6), (2, 6), (6,), (6,)
    return one_node(
        f"{MICROSOFT}.QEmbedLayerNormalization",
        *(draw.indices(0, most, 2, 5, dtype="int32") for most in (8, 1)),
        *(draw.codes("uint8", *shape) for shape in shapes),
        draw.maybe((np.arange(5) < draw.indices(1, 5, 2, 1)).astype(np.int32)),
        *(draw.scales() for _ in shapes),
        *(draw.codes("uint8") for _ in shapes),
        fed=2,
        outputs=2,
    )


def fused(draw):
    x, row, matrix = draw.floats(2, 5, 6), draw.floats(6), draw.floats(6, 4)
    clipped = {"activation": "Clip", "activation_params": [-0.5, 1.0]}
    name, operands, attributes = draw.pick(
        ("SkipLayerNormalization", (x, x[::-1], row, -row, draw.maybe(row * 2)), {"outputs": 4}),
        ("SkipSimplifiedLayerNormalization", (x, x[::-1], row, draw.maybe(-row)), {"outputs": 4}),
        ("FusedMatMul", (x, x[::-1]), {"alpha": 0.5, draw.pick("transA", "transB"): 1}),
        ("FusedMatMul", (x, draw.floats(5, 6, 3)), {"transBatchA": 1}),
        ("FusedGemm", (x[0], matrix), {"activation": "LeakyRelu", "activation_alpha": 0.2}),
        ("FusedConv", (x[None], draw.floats(6, 2, 3, 3), row), clipped),
        (draw.pick("BiasGelu", "FastGelu"), (x, row), {}),
        (draw.pick("Gelu", "QuickGelu"), (x,), {}),
    )
    return one_node(f"{MICROSOFT}.{name}", *operands, **attributes)


test_on_the_reference, test_on_a_device, test_at_length = sweep(
    *map(layer, GATES),
    *(quantized_lstm, attention, multi_head_attention, group_query_attention),
    *(rotary_embedding, embedding, quantized_embedding, fused),
)


def test_both_directions_share_their_steps(device):
    def steps(direction, ways):
        operands = (Draw(0).floats(*shape) for shape in ((9, 1, 8), (ways, 32, 8), (ways, 32, 8)))
        model, inputs = one_node("LSTM", *operands, direction=direction, hidden_size=8)
        assert_matches_runtime(model, inputs, device)
        return len(tw.load(model.SerializeToString(), device=device).profile(inputs))

    assert steps("bidirectional", 2) <= steps("forward", 1) + 3


def decoding(tokens, added, room, last, total, position=0):
    draw = Draw(0)
    return one_node(
        f"{MICROSOFT}.GroupQueryAttention",
        *(draw.floats(1, tokens, 32), *draw.floats(2, 1, added, 16)),
        *(*draw.floats(2, 1, 1, room, 16), np.int32([last]), np.int32(total)),
        *(*draw.floats(2, 9, 8), position + np.arange(tokens)[None]),
        fed=10,
        outputs=3,
        num_heads=2,
        kv_num_heads=1,
        do_rotary=1,
    )


def test_attention_normalises_its_queries_and_keys(one_device):
    """ONNX Runtime does that only on GPUs, so it gets them normalised."""
    draw = Draw(0)
    heads, gains = [draw.floats(1, 3, count, 16) for count in (2, 1)], draw.floats(2, 16)
    rest = draw.floats(1, 3, 16), *draw.floats(2, 1, 1, 2, 16), np.int32([4]), np.int32(5)
    rest += (*draw.floats(2, 9, 8),)

    def node(q, k, *norms, **options):
        operands = q.reshape(1, 3, -1), k.reshape(1, 3, -1), *rest, *norms
        options |= {"fed": 7, "outputs": 3, "num_heads": 2, "kv_num_heads": 1, "do_rotary": 1}
        return one_node(f"{MICROSOFT}.GroupQueryAttention", *operands, **options)

    sizes = [np.sqrt((x * x).mean(-1, keepdims=True) + 0.5) for x in heads]
    model, inputs = node(*(x / y * z for x, y, z in zip(heads, sizes, gains, strict=True)))
    got = run(*node(*heads, *[None] * 5, *gains, qk_norm_epsilon=0.5), one_device)
    assert_close(got, session(model).run(None, inputs))


@pytest.mark.parametrize("tokens", [1, 3, 5])
def test_attention_to_the_cache_of_another_layer(tokens):
    assert_matches_runtime(*decoding(tokens, added=0, room=5, last=4, total=5))


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"tokens": 3, "added": 3, "room": 7, "last": 1, "total": 6}, "seqlens_k"),
        ({"tokens": 1, "added": 1, "room": 2, "last": 4, "total": 5}, "seqlens_k"),
        ({"tokens": 1, "added": 1, "room": 2, "last": 2, "total": 3, "position": -1}, "position"),
        ({"tokens": 3, "added": 3, "room": 0, "last": 2, "total": 3, "position": 7}, "position"),
    ],
)
def test_lengths_and_positions_beyond_their_caches_are_refused(sizes, message, device):
    with pytest.raises(tw.InputError, match=message):
        run(*decoding(**sizes), device)
