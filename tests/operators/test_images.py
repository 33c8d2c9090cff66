import numpy as np
import pytest
from hypothesis import strategies as st
from PIL import Image
from support.operators import (
    assert_close,
    assert_equal,
    assert_within_one_step,
    generators,
    geometries,
    patches,
    random_array,
    random_quant,
    real_values,
    together,
)

import tilework as tw


@pytest.mark.parametrize("dtype", ["float32", "float16", "uint8"])
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_im2col(for_all, layout, dtype):
    @for_all(2)
    def _(draw, device):
        rng, (image, kernel, options) = draw(generators), draw(geometries())
        x = random_array(rng, (2, *image, draw(st.sampled_from([3, 1, 4, 13]))), dtype)
        quant = random_quant(rng, dtype) if dtype == "uint8" else None
        zero = quant.zero_point if quant else 0
        want = patches(x.astype(np.float64) - zero, kernel, **options) + zero
        if layout == "NCHW":
            x, want = x.transpose(0, 3, 1, 2), np.moveaxis(want, -1, 3)
        got = tw.im2col(tw.tensor(x, device=device, quant=quant), kernel, layout=layout, **options)
        assert got.quant == quant
        assert_equal(got, want.reshape(2, want.shape[1] * want.shape[2], -1), dtype)


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_pooling(device, layout):
    x = random_array(np.random.default_rng(0), (2, 9, 7, 5), "float32") - 4
    order = (0, 3, 1, 2) if layout == "NCHW" else (0, 1, 2, 3)
    options = {"stride": (2, 1), "padding": ((1, 0), (1, 1)), "dilation": (1, 2)}
    largest, mean, padded_mean = together(
        device,
        lambda x: (
            tw.max_pool(x, 3, layout=layout, **options),
            tw.average_pool(x, 3, layout=layout, **options),
            tw.average_pool(x, 3, layout=layout, count_include_pad=True, **options),
        ),
        x.transpose(order),
    )
    cells = patches(x.astype(np.float64), (3, 3), **options)
    inside = patches(np.ones(x.shape, bool), (3, 3), **options)
    assert_equal(largest, np.where(inside, cells, -np.inf).max((3, 4)).transpose(order), "float32")
    assert_close(mean, cells.mean((3, 4), where=inside).transpose(order))
    assert_close(padded_mean, cells.mean((3, 4)).transpose(order))


def test_quantized_pooling(device):
    codes, quant = random_array(np.random.default_rng(1), (1, 5, 6, 3), "int8"), tw.Quant(0.1, 9)
    x = tw.tensor(codes, device=device, quant=quant)
    geometry = ((2, 2), (1, 1), ((0, 1), (0, 1)), (1, 1))
    cells, inside = patches(real_values(codes, quant), *geometry), patches(codes > -999, *geometry)
    mean, largest = together(
        device, lambda x: [f(x, 2, padding="same") for f in (tw.average_pool, tw.max_pool)], x
    )
    assert_within_one_step(mean, cells.mean((3, 4), where=inside), quant, "int8")
    assert_within_one_step(largest, np.where(inside, cells, -99).max((3, 4)), quant, "int8")


@pytest.mark.parametrize(
    ("mode", "resampling"), [("linear", Image.BILINEAR), ("cubic", Image.BICUBIC)]
)
def test_antialiased_resize_is_pillows(device, mode, resampling):
    x = random_array(np.random.default_rng(2), (45, 11), "float32")
    got = tw.resize(
        tw.tensor(x[None, :, :, None], device=device), (8, 14), mode=mode, antialias=True
    )
    assert_close(got.reshape(8, 14), Image.fromarray(x).resize((14, 8), resampling))


def test_linear_resize(device):
    x = random_array(np.random.default_rng(3), (1, 3, 9, 4), "float32")
    want = x.astype(np.float64)
    for axis, size in ((2, 4), (3, 7)):
        places = (np.arange(size) + 0.5) * x.shape[axis] / size - 0.5
        want = np.apply_along_axis(lambda v, at=places: np.interp(at, range(len(v)), v), axis, want)
    assert_close(tw.resize(tw.tensor(x, device=device), (4, 7), layout="NCHW"), want)


def test_cubic_resize_rounds_and_saturates_bytes(device):
    step = tw.tensor(np.array([0, 0, 255, 255], "uint8").reshape(1, 1, 4, 1), device=device)
    # Keys' weights for a = -0.75, a quarter of a pixel from a centre, are (-27, 225, 67, -9) / 256.
    want = np.clip(np.rint(np.array([0, -9, -27, 58, 198, 283, 265, 256]) * 255 / 256), 0, 255)
    assert_equal(tw.resize(step, (1, 8), mode="cubic").reshape(8), want, "uint8")


def test_nearest_resize_takes_the_lower_of_two(device):
    x = random_array(np.random.default_rng(4), (1, 4, 2, 3), "int32")
    got = tw.resize(tw.tensor(x, device=device), (2, 6), mode="nearest")
    assert_equal(got, x[:, ::2].repeat(3, 2))
