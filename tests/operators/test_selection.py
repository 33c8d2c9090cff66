import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.operators import assert_equal, generators, random_array

import tilework as tw


def best_first(x, k, axis):
    rows = np.moveaxis(x, axis, -1).astype(np.float64)
    order = np.lexsort((np.nan_to_num(-rows), ~np.isnan(rows)))
    return np.moveaxis(order[..., :k], -1, axis)


def check_top_k(device, shape, k, axis, dtype, rng):
    pool = random_array(rng, max(shape[axis] // 3, 6), dtype)
    if pool.dtype.kind == "f":
        pool[:6] = np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0
    x = rng.choice(pool, shape)
    values, indices = tw.top_k(tw.tensor(x, device=device), k, axis=axis)
    assert_equal(indices, best_first(x, k, axis))
    assert_equal(values, np.take_along_axis(x, best_first(x, k, axis), axis))


@pytest.mark.parametrize(
    ("shape", "k", "axis", "dtype"),
    [
        ((3, 7, 2), 7, 1, "float16"),
        ((2, 1001), 5, -1, "uint8"),
        ((5, 2), 1, 0, "float32"),
        ((50_000,), 300, 0, "float32"),
        ((2, 5), 0, 1, "float32"),
        pytest.param((2, 333), 4, 1, "int64", marks=pytest.mark.slow),
        pytest.param((2, 3000), 3000, 1, "float32", marks=pytest.mark.slow),
    ],
)
def test_top_k(device, shape, k, axis, dtype):
    check_top_k(device, shape, k, axis, dtype, np.random.default_rng(0))


@given(
    st.integers(1, 9000), st.floats(0, 1), st.sampled_from(["float32", "int8", "int64"]), generators
)
def test_top_k_at_any_size(length, share, dtype, rng):
    check_top_k("reference", (2, length), round(length**share), 1, dtype, rng)


def test_top_k_of_codes_keeps_their_meaning():
    x = tw.tensor(np.array([3, 9, 1], "uint8"), device="reference", quant=tw.Quant(0.5, 2))
    values, indices = tw.top_k(x, 2)
    assert (values.quant, indices.quant) == (x.quant, None)


BOXES = np.array(
    [[0, 0, 2, 2], [2, 2.2, 0, 0], [5, 5, 6, 6], [0, 0, 2, 1], [9, 9, 9, 9]], "float32"
)
SCORES = np.array([0.8, 0.9, 0.8, 0.5, 0.25], "float32")


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, [1, 2, 3, 4]),
        ({"iou": 0.4}, [1, 2, 4]),
        ({"iou": 0.95}, [1, 0, 2, 3, 4]),
        ({"score": 0.25}, [1, 2, 3]),
        ({"score": 1}, []),
        ({"limit": 2}, [1, 2]),
        ({"limit": 0}, []),
        ({"classes": [0, 1, 0, 1, 0], "iou": 0.4}, [1, 0, 2, 4]),
    ],
)
def test_nms(device, options, kept):
    options = {"iou": 0.5, "score": 0.0, "limit": 100} | options
    assert_equal(tw.nms(tw.tensor(BOXES, device=device), SCORES, **options), kept, "int64")


def test_nms_in_a_compiled_function_follows_the_data(device):
    def detect(boxes, scores):
        return boxes[tw.nms(boxes, scores, iou=0.5, score=0.3, limit=3)]

    net = tw.compile(detect, tw.Spec((5, 4), "float32"), tw.Spec((5,), "float32"), device=device)
    assert net.outputs["output_0"].shape == (None, 4)
    assert_equal(net(BOXES, SCORES), BOXES[[1, 2, 3]])
    assert_equal(net(BOXES, SCORES - 0.3), BOXES[[1, 2]])
    assert_equal(net(BOXES, SCORES[::-1]), BOXES[[3, 2, 4]])


@pytest.mark.parametrize("iou", [-1, 0, 0.3, 0.8])
@pytest.mark.parametrize(("count", "limit"), [(1500, 1500), (1500, 300), (129, 129)])
def test_nms_of_many_boxes_is_the_greedy_choice(iou, count, limit):
    rng = np.random.default_rng(count)
    low = rng.integers(0, 200, (count, 2)).astype("float32")
    high = low + np.float32(rng.integers(0, 12, (count, 2)) * rng.choice([1, 1, 9], (count, 1)))
    low[5], high[6], high[7] = np.nan, np.inf, low[7]
    scores, classes = np.float32(rng.integers(1, 99, count)), rng.integers(0, 2, count)
    areas, waiting, kept = (high - low).prod(1), np.argsort(-scores, kind="stable"), []
    while waiting.size and len(kept) < limit:
        best, waiting = waiting[0], waiting[1:]
        kept.append(best)
        with np.errstate(all="ignore"):
            sides = np.minimum(high[waiting], high[best]) - np.maximum(low[waiting], low[best])
            shared = np.maximum(sides, 0).prod(1)
            clashes = shared / (areas[waiting] + areas[best] - shared) > np.float32(iou)
        waiting = waiting[~clashes | (classes[waiting] != classes[best])]
    boxes = tw.tensor(np.hstack([high, low]), device="reference")
    assert_equal(tw.nms(boxes, scores, iou=iou, score=0, limit=limit, classes=classes), kept)
