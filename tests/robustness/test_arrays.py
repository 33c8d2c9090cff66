"""Arrays as programs really hold them, and sizes at both extremes."""

import tracemalloc

import numpy as np
import pytest
from support.operators import assert_close, assert_equal, assert_matches, patches, random_array

import tilework as tw


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


def in_a_record(x):
    records = np.zeros(x.shape, [("tag", "u1"), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


#: Each gives an array that equals its argument, whose rows are all the same.
DISGUISES = {
    "Fortran-ordered": np.asfortranarray,
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "stepped": lambda x: x.repeat(2, 0).repeat(3, 1)[::2, ::3],
    "broadcast": lambda x: np.broadcast_to(x[0], x.shape),
    "read-only and unaligned": unaligned,
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
    "a field of records": in_a_record,
    "a memoryview": memoryview,
}


@pytest.mark.parametrize("dtype", ["float32", "float16", "int64", "int16", "uint8"])
def test_odd_arrays_give_the_plain_result_and_stay_as_they_were(device, dtype):
    x = np.tile(np.array([3, 1, 4, 1, 5, 9, 2], dtype), (5, 1))
    ramp = np.arange(5, dtype=dtype)[:, None]
    model = tw.compile(lambda x: x * ramp + x, tw.Spec(x.shape, dtype), device=device)
    for name, disguise in DISGUISES.items():
        odd = disguise(x)
        assert_equal(model(odd), x * ramp + x)
        assert_equal(tw.tensor(odd, device=device), x)
        assert model.verify({"x": odd}).ok, name
        np.testing.assert_array_equal(odd, x, name)


def test_any_byte_but_zero_is_true(device):
    mask = np.array([0, 1, 2, 255], "uint8").view(bool)
    model = tw.compile(lambda x: (x.astype("int32"), ~x, tw.sum(x)), device=device)
    for got, want in zip(model(mask), ([0, 1, 1, 1], [1, 0, 0, 0], 3), strict=True):
        np.testing.assert_array_equal(got, want)


def test_a_masked_array_is_refused(device):
    with pytest.raises(tw.InputError, match="masked"):
        tw.tensor(np.ma.masked_less([1.0, -999.0], 0), device=device)


def test_empty_and_0d_tensors_pass_through_a_model(device):
    filters = np.ones((2, 3, 3, 4), "float32")

    def net(images, gain):
        features = tw.softmax(tw.conv2d(images, filters) * gain)
        return features, tw.sum(features) + gain, tw.argmax(features, -1)

    model = tw.compile(net, device=device)
    for batch in (0, 1, 0):
        features, total, best = model(np.ones((batch, 3, 3, 4), "float32"), np.float32(2))
        assert_close(features, np.full((batch, 1, 1, 2), 0.5))
        assert_close(total, batch + 2)
        assert_equal(best, np.zeros((batch, 1, 1), "int64"))


@pytest.mark.parametrize("place", ["device", "reference"])
def test_inputs_are_read_anew_and_results_share_nothing(device, place):
    table = np.arange(6, dtype="float32")

    def net(x):
        doubled = x * 2
        return x, x.reshape(2, 3), doubled, doubled, tw.tensor(table)

    model = tw.compile(net, device=device if place == "device" else place)
    x = np.ones(6, "float32")
    first = model(x)
    arrays = [x, table, *first]
    assert not any(np.shares_memory(a, b) for at, a in enumerate(arrays) for b in arrays[:at])
    first[-1][:] = -1
    x += 1
    second = model(x)
    model.close()
    assert_equal(second[2], np.full(6, 4, "float32"))
    assert_equal(second[-1], table)
    assert_equal(first[0], np.ones(6, "float32"))
    assert_equal(first[2], np.full(6, 2, "float32"))


def test_an_input_may_change_as_soon_as_the_call_returns(device):
    model, x = tw.compile(lambda x, total: total + x, device=device), np.zeros(1 << 16, "float32")
    total = tw.tensor(x, device=device)
    for _ in range(20):
        x += 1
        total = model(x, total)
    x[:] = np.nan
    assert_equal(total, np.full_like(x, 210))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_old_nans_never_leak(device, dtype):
    """NaNs fill the memory that a smaller input, with ragged ends, then runs in."""
    rng = np.random.default_rng(0)
    filters = (random_array(rng, (5, 3, 3, 3), dtype) / 8).astype(dtype)
    matrix = random_array(rng, (5, 7), dtype)

    def net(x):
        y = tw.max_pool(tw.conv2d(x, filters, padding=1), 2) @ matrix
        return tw.sum(y, (1, 2)), tw.max(y, -1)

    model = tw.compile(net, device=device)
    x = random_array(rng, (1, 5, 7, 3), dtype)
    windows = patches(x.astype(float), (3, 3), (1, 1), ((1, 1), (1, 1)), (1, 1))
    y = np.einsum("nyxhwc,ohwc->nyxo", windows, filters)
    y = patches(y, (2, 2), (1, 1), ((0, 0), (0, 0)), (1, 1)).max((3, 4)) @ matrix
    for place in (np.asarray, lambda array: tw.tensor(array, device=device)):
        model(place(np.full((3, 5, 7, 3), np.nan, dtype)))
        for size in range(1, 5):
            tw.tensor(np.full(256 * size, 255, "uint8"), device=device)
        totals, peaks = model(place(x))
        assert_close(totals, y.sum((1, 2)), dtype)
        assert_close(peaks, y.max(-1), dtype)


@pytest.mark.parametrize("index", [4, -5, 2**31 - 1, -(2**31), 2**32 + 1, -(2**63)])
def test_an_index_out_of_range_is_refused_and_the_model_goes_on(device, index):
    table = np.arange(12, dtype="float32").reshape(4, 3)
    model = tw.compile(lambda ids: tw.sum(tw.take(table, ids, 0), -1), device=device)
    for place in (np.asarray, lambda array: tw.tensor(array, device=device)):
        with pytest.raises(tw.InputError):
            model(place(np.array([0, index])))
        assert_equal(model(place(np.array([3, -4]))), np.float32([30, 3]))


SIDE = 46_341
HUGE = {
    "a sum of rows and columns": lambda x: x[:, None] + x,
    "a product": lambda x: tw.matmul_integer(x[:, None], x[None]),
    "a broadcast": lambda x: tw.broadcast_to(x, (2 * SIDE + 1, SIDE)),
    "padding": lambda x: tw.pad(x, 2**31),
    "patches": lambda x: tw.im2col(x.reshape(1, 1, -1, 1), (1, SIDE), padding=(0, SIDE)),
    "a reduction of what is never stored": lambda x: tw.argmax(x[:, None] * x),
    "a gather from what is never stored": lambda x: (x[:, None] + x)[x[:2], x[:2]],
    "a constant": lambda x: tw.full((SIDE, SIDE), 1, "uint8") + 1,
}


@pytest.mark.parametrize("fn", HUGE.values(), ids=HUGE)
def test_a_tensor_beyond_32_bit_indices_is_refused(device, fn):
    with pytest.raises(tw.Error, match=r"elements|buffer"):
        tw.compile(fn, device=device)(np.ones(SIDE, "uint8"))


@pytest.mark.slow
def test_a_larger_value_is_right_if_it_is_never_stored(device):
    x = (np.arange(50_000) % 97).astype("uint8")
    got = tw.compile(lambda x: tw.sum(x[:, None] ^ x, 1), device=device)(x)
    assert_equal(got, (x[:97, None] ^ x).sum(1)[x], "int64")


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_a_product_deeper_than_a_shader_may_loop(device, dtype):
    rng = np.random.default_rng(1)
    a, b = (random_array(rng, shape, dtype) for shape in ((5, 300_007), (300_007, 6)))
    wide = np.float64 if dtype == "float32" else np.int64
    got = tw.compile(lambda a: a @ b, device=device)(a)
    assert_matches(got, a.astype(wide) @ b, dtype if dtype == "float32" else "int64")


@pytest.mark.parametrize("side", [2**16, 2**20])
def test_an_oversized_view_is_refused_before_it_is_copied(device, side):
    view = np.broadcast_to(np.float32(1), (side, side))
    one, model = tw.tensor(np.float32(1), device=device), tw.compile(lambda x: -x, device=device)
    tracemalloc.start()
    for attempt in (
        lambda: model(view),
        lambda: model.prepare({"x": view.shape}),
        lambda: tw.tensor(view, device=device),
        lambda: one + view,
        lambda: tw.compile(lambda x: x + view, device=device)(one),
    ):
        with pytest.raises(tw.Error, match=r"elements|largest buffer"):
            attempt()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 28
