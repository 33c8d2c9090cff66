"""Attention is one step however it is spelled, and nothing moves its heads before or after it."""

import numpy as np
import pytest
from onnx import numpy_helper, parser
from support.onnx_models import assert_close, session

import tilework as tw
from tilework.backends.targets import target
from tilework.runtime.stand_in import StandIn

_SHAPES = {
    "heads": (4, 9, 2, -1),
    "merged": (8, 9, -1),
    "apart": (4, 2, 9, -1),
    "windows": (2, 2, 2, 9, 9),
    "tokens": (4, 9, -1),
}
_SPLIT = "".join(f"{x}4 = Transpose <perm = [0, 2, 1, 3]> ({x})\n" for x in "qkv")
_SCORES = _SPLIT + "kt = Transpose <perm = [0, 1, 3, 2]> (k4)  s = MatMul(q4, kt)\n"
_JOIN = "o = Transpose <perm = [0, 2, 1, 3]> (o4)"
_MIX = "o4 = MatMul(p, v4)" + _JOIN

#: From `q`, `k` and `v` to `o`, which are all `[batch, token, head, channel]`.
SPELLINGS = {
    "split scale": _SPLIT
    + """kt = Transpose <perm = [0, 1, 3, 2]> (k4)  a = Mul(q4, half)  b = Mul(half, kt)
    s = MatMul(a, b)  m = Add(s, padding)  raw = Softmax(m)  bad = IsNaN(raw)
    p = Where(bad, zero, raw)"""
    + _MIX,
    "casts": _SCORES
    + """d = Div(s, four)  m = Add(padding, d)  w = Cast <to = 1> (m)  raw = Softmax(w)
    p = CastLike(raw, v)"""
    + _MIX,
    "scale after the mask": _SCORES + "m = Add(s, bias)  d = Mul(m, half)  p = Softmax(d)" + _MIX,
    "a scale for each head": _SCORES + "d = Mul(s, gains)  m = Add(d, bias)  p = Softmax(m)" + _MIX,
    "windows": _SCORES
    + """b = Add(s, bias)  w = Reshape(b, windows)  m = Add(w, shifts)  r = Reshape(m, apart)
    p = Softmax(r)"""
    + _MIX,
    "heads in the batch": _SPLIT
    + "".join(f"{x}3 = Reshape({x}4, merged)" for x in "qkv")
    + """kt = Transpose <perm = [0, 2, 1]> (k3)  s = MatMul(q3, kt)  r = Reshape(s, apart)
    m = Add(r, padding)  b = Reshape(m, merged)  p = Softmax(b)  o3 = MatMul(p, v3)
    o4 = Reshape(o3, apart)"""
    + _JOIN,
    "einsum": """s = Einsum <equation = "bqhd,bkhd->bhqk"> (q, k)  d = Mul(s, half)
    m = Add(d, padding)  p = Softmax(m)  o = Einsum <equation = "bhqk,bkhd->bqhd"> (p, v)""",
    "keys first": """a = Mul(q, half)  s = Einsum <equation = "aecd,abcd->acbe"> (k, a)
    m = Add(s, bias)  p = Softmax(m)  o = Einsum <equation = "acbe,aecd->abcd"> (p, v)""",
    "masked twice, as by Keras": _SPLIT
    + """qt = Transpose <perm = [0, 1, 3, 2]> (q4)  s = MatMul(k4, qt)  m = Where(seen, s, lowest)
    raw = Softmax <axis = 2> (m)  kept = Where(seen, raw, zero)
    p = Transpose <perm = [0, 1, 3, 2]> (kept)"""
    + _MIX,
    "operator": _SPLIT + "o4 = Attention <is_causal = 1> (q4, k4, v4)" + _JOIN,
}


def block(spelling, dtype, depth):
    rng, width = np.random.default_rng(0), 2 * depth
    tensor = f"{dtype.removesuffix('32')}[4, 9, {width}]"
    projections = "".join(
        f"{x}1 = MatMul(x, w{x})  {x}2 = Add(b{x}, {x}1)  {x} = Reshape({x}2, heads)\n"
        for x in "qkv"
    )
    model = parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 23]>
        block ({tensor} x) => ({tensor} y) {{ {projections}
        {SPELLINGS[spelling]} joined = Reshape(o, tokens)  y = MatMul(joined, wo) }}"""
    )
    floats = {
        **{f"w{x}": rng.normal(0, 0.7 * width**-0.5, (width, width)) for x in "qkvo"},
        **{f"b{x}": rng.normal(0, 0.3, width) for x in "qkv"},
        "bias": rng.normal(size=(2, 9, 9)),
        "padding": np.where(np.arange(9) < rng.integers(3, 9, (4, 1, 1, 1)), 0, -np.inf),
        "shifts": rng.integers(0, 2, (2, 1, 9, 9)) * -100.0 * (1 - np.eye(9)),
        **{"gains": [[[0.3]], [[1.5]]], "half": 0.5, "four": 4, "zero": 0, "lowest": -3e4},
    }
    arrays = {x: np.array(y, dtype) for x, y in floats.items()}
    arrays |= {x: np.array(y) for x, y in _SHAPES.items()}
    # Keys come first in it, and one query sees none.
    arrays["seen"] = (rng.random((4, 1, 9, 9)) < 0.6) & (np.arange(9) != 4)
    model.graph.initializer.extend(numpy_helper.from_array(y, x) for x, y in arrays.items())
    return model, {"x": rng.normal(size=(4, 9, width)).astype(dtype)}


def kernels_of(device, spelling, dtype, depth):
    model, inputs = block(spelling, dtype, depth)
    want = session(model).run(None, inputs)
    with tw.load(model.SerializeToString(), device=device) as loaded:
        assert_close([loaded(inputs["x"])], want, 1e-5 if dtype == "float32" else 2e-3)
        return [row.kernel for row in loaded.profile(inputs)]


@pytest.mark.parametrize("dtype", [pytest.param("float32", marks=pytest.mark.slow), "float16"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_block_is_three_steps(one_device, spelling, dtype):
    kinds = [x.split("_")[0] for x in kernels_of(one_device, spelling, dtype, 8)]
    # A scale for each head is applied to the queries, by a step of its own.
    scaling = ["map"] * (spelling == "a scale for each head")
    assert kinds == ["matmul", *scaling, "attention", "matmul"]


@pytest.mark.parametrize(
    ("dtype", "depth"), [("float32", 6), pytest.param("float16", 5, marks=pytest.mark.slow)]
)
def test_heads_of_any_size(device, dtype, depth):
    assert kernels_of(device, "windows", dtype, depth)[1].startswith("attention")


def test_one_plan_of_the_operator_serves_many_lengths(whole_ranges):
    model = parser.parse_model(
        """<ir_version: 10, opset_import: ["": 23]>
        block (float[2, n, 32] q, float[2, n, 16] k) => (float[2, n, 32] y) {
        y = Attention <is_causal = 1, q_num_heads = 4, kv_num_heads = 2> (q, k, k) }"""
    )
    device = StandIn("mali-g52", *target("mali-g52"))
    rng, loaded = np.random.default_rng(0), tw.load(model.SerializeToString(), device=device)
    for length in (5, 7, 11, 6, 13):
        q, k = (rng.standard_normal((2, length, n), np.float32) for n in (32, 16))
        assert_close([loaded(q, k)], session(model).run(None, {"q": q, "k": k}))
    assert loaded.stats().plans == 2
