"""What Optimum's exports of transformers have around their attention, written out by hand."""

from collections import Counter

import numpy as np
import pytest
from support.onnx_models import assert_close, parsed, session
from support.operators import normal
from support.plans import counted_plans

import tilework as tw

SHAPES = {"heads": (0, 0, 2, 8), "tokens": (0, 0, 16), "line": (0, 1, 1, -1)}


def loaded(text, device, **arrays):
    """The model, and a function that checks a call and counts its kernels by kind."""
    model = parsed(text, **{name: np.asarray(x) for name, x in arrays.items()})
    ours, oracle = tw.load(model, device=device), session(model)

    def kinds(**inputs):
        assert_close(list(ours.run(inputs).values()), oracle.run(None, inputs))
        names = (name for row in ours.profile(inputs) for name in row.kernel.split("+"))
        return Counter(name.split("_")[0] for name in names)

    return ours, kinds


def attention(masking, keys="x", outputs=""):
    """`masking` makes `m` of the scores `s` and of `seen`, which is `[batch, 1, 1, key]`."""
    projections = "".join(
        f"""{n}1 = MatMul({x}, w{n})  {n}2 = Reshape({n}1, heads)
        {n} = Transpose <perm = [0, 2, 1, 3]> ({n}2)  """
        for n, x in zip("qkv", ("x", keys, keys), strict=True)
    )
    text = f"""g (float[b, n, 16] x, float[b, l, 16] other, int64[b, l] mask)
    => (float[b, n, 16] y {outputs}) {{ {projections} seen = Reshape(mask, line)
    kt = Transpose <perm = [0, 2, 3, 1]> (k2)  s = MatMul(q, kt)  size = Shape(s)  {masking}
    p = Softmax(m)  o = MatMul(p, v)  t = Transpose <perm = [0, 2, 1, 3]> (o)
    y = Reshape(t, tokens) }}"""
    weights = dict(zip(("wq", "wk", "wv"), normal(3, 16, 16) / 5, strict=True))
    numbers = {"lowest": np.finfo("float32").min, "one": np.float32(1), "zero": 0, "second": 1}
    return text, weights | numbers | SHAPES


def feed(batch, queries, keys):
    mask = (np.arange(keys) < keys - np.arange(batch)[:, None]).astype("int64")
    return {"x": normal(batch, queries, 16), "other": normal(batch, keys, 16) + 1, "mask": mask}


ADDED = "f = Cast <to = 1> (seen)  r = Sub(one, f)  bias = Mul(r, lowest)  "
SPREAD_MASKS = {
    "filled": "e = Equal(seen, zero)  all = Expand(e, size)  m = Where(all, lowest, s)",
    "inverted": """all = Expand(seen, size)  f = Cast <to = 1> (all)  r = Sub(one, f)
    e = Cast <to = 9> (r)  bias = Where(e, lowest, r)  m = Add(s, bias)""",
    "added to zeros": ADDED + "z = ConstantOfShape(size)  all = Add(z, bias)  m = Add(s, all)",
    "cropped": ADDED
    + """all = Expand(bias, size)  first = Constant <value_ints = [0, 0, 0, 0]> ()
    part = Slice(all, first, size)  m = Add(s, part)""",
}


@pytest.mark.parametrize("name", SPREAD_MASKS)
def test_a_mask_of_keys_is_not_stored_for_every_query(one_device, name):
    text, arrays = attention(SPREAD_MASKS[name], "other")
    _, kinds = loaded(text, one_device, **arrays)
    with counted_plans() as plans:
        assert kinds(**feed(2, 40, 50))["attention"] == 1
    assert max(np.prod(step.result.shape) for step in plans[0].steps) < 2 * 40 * 50
    assert kinds(**feed(3, 9, 14))["attention"] == 1


STACKED = """zeros = Constant <value_ints = [0]> ()  k5 = Unsqueeze(k, zeros)
v5 = Unsqueeze(v, zeros)  both = Concat <axis = 0> (k5, v5)
key = Gather(both, zero)  value = Gather(both, second)  """


@pytest.mark.parametrize(
    "caches", ["key = Identity(k)  value = Identity(v)  ", STACKED], ids=["apart", "stacked"]
)
def test_each_cache_that_is_an_output_is_copied_once(one_device, caches):
    outputs = ", float[b, 2, l, 8] key, float[b, 2, l, 8] value"
    text, arrays = attention(caches + ADDED + "m = Add(s, bias)", "other", outputs)
    _, kinds = loaded(text, one_device, **arrays)
    # The third map makes the mask.
    assert kinds(**feed(2, 12, 20)) == {"matmul": 2, "attention": 1, "map": 3}


def test_a_norm_that_is_expanded_is_one_step(one_device):
    text = """g (float[5, 32] x) => (float[5, 32] y) { n = ReduceL2(x, last)  size = Shape(x)
    all = Expand(n, size)  y = Div(x, all) }"""
    assert loaded(text, one_device, last=[1])[1](x=normal(5, 32)) == {"rows": 1}


def test_rotary_angles_need_no_product(one_device):
    text = """g (float[2, 1, 9] positions) => (float[2, 8, 9] y) {
    angles = MatMul(rates, positions)  y = Cos(angles) }"""
    _, kinds = loaded(text, one_device, rates=normal(2, 8, 1))
    assert kinds(positions=normal(2, 1, 9)) == {"map": 1}


def swin(window, norms_first):
    """Half a block on an image of 6 by 8, with a product in the place of attention."""
    (high, wide), (down, across) = window, (-(-6 // window[0]), -(-8 // window[1]))

    def rolled(x, shift):
        return "".join(
            f"""{y}a = Slice({source}, {shift}, end, {axis})  {y}b = Slice({source}, start, {shift},
            {axis})  {y} = Concat <axis = {number}> ({y}a, {y}b)  """
            for source, y, axis, number in ((x, f"{x}1", "rows", 1), (f"{x}1", f"{x}2", "cols", 2))
        )

    swap, norm = "Transpose <perm = [0, 1, 3, 2, 4, 5]>", "LayerNormalization({}, gains, bias)"
    last = f"s = Add(x, u)  y = {norm.format('s')}"
    text = f"""g (float[b, 48, 16] x) => (float[b, 48, 16] y) {{
    n = {norm.format("x") if norms_first else "Identity(x)"}  i = Reshape(n, image)
    p = Pad(i, widths, fill)  {rolled("p", "forth")}  a = Reshape(p2, split)  t = {swap} (a)
    windows = Reshape(t, joined)  m = MatMul(windows, weights)  mixed = Add(m, places)
    b = Reshape(mixed, apart)  c = {swap} (b)  r = Reshape(c, padded)  {rolled("r", "back")}
    cropped = Slice(r2, corner, sides, both)  u = Reshape(cropped, tokens)
    {last if norms_first else f"s = {norm.format('u')}  y = Add(x, s)"} }}"""
    return text, {
        **{"start": [0], "end": [99], "rows": [1], "cols": [2], "forth": [1], "back": [-1]},
        **{"corner": [0, 0], "sides": [6, 8], "both": [1, 2], "fill": np.float32(0.5)},
        **{"image": (-1, 6, 8, 16), "tokens": (-1, 48, 16), "joined": (-1, high * wide, 16)},
        "widths": (0, 0, 0, 0, 0, down * high - 6, across * wide - 8, 0),
        "split": (-1, down, high, across, wide, 16),
        "apart": (-1, down, across, high, wide, 16),
        "padded": (-1, down * high, across * wide, 16),
        **dict(zip(("gains", "bias"), normal(2, 16), strict=True)),
        # These tell the places of a window apart, so the order matters.
        **{"weights": normal(16, 16), "places": normal(high * wide, 16)},
    }


@pytest.mark.parametrize(
    ("window", "norms_first", "steps"),
    [
        pytest.param((3, 4), True, 3, id="whole", marks=pytest.mark.slow),
        pytest.param((4, 5), True, 3, id="padded"),
        pytest.param((3, 4), False, 2, id="norm last"),
        pytest.param((4, 5), False, 3, id="padded, norm last", marks=pytest.mark.slow),
    ],
)
def test_windows_ride_on_their_neighbours_at_any_batch(device, window, norms_first, steps):
    text, arrays = swin(window, norms_first)
    model, kinds = loaded(text, device, **arrays)
    for batch in (2, 3):
        assert kinds(x=normal(batch, 48, 16)).total() == steps
    plans = model.stats().plans
    kinds(x=normal(4, 48, 16))
    assert model.stats().plans == plans
