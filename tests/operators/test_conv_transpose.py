import numpy as np
import pytest
from hypothesis import strategies as st
from support.operators import assert_close, generators, geometries, random_array

import tilework as tw


def scattered(x, weights, groups, stride, dilation):
    """Each pixel adds its weighted copy of the kernel to the result."""
    (batch, *image, _), (_, *taps, filters) = x.shape, weights.shape
    spans = [(n - 1) * step + 1 for n, step in zip(image, stride, strict=True)]
    size = [span + (n - 1) * gap for span, n, gap in zip(spans, taps, dilation, strict=True)]
    total = np.zeros((batch, *size, groups, filters))
    x = x.reshape(batch, *image, groups, -1).astype(np.float64)
    for row, column in np.ndindex(*taps):
        tap = weights[:, row, column].reshape(groups, -1, filters)
        place = total[:, row * dilation[0] :, column * dilation[1] :]
        terms = np.einsum("nyxgc,gcf->nyxgf", x, tap)
        place[:, : spans[0] : stride[0], : spans[1] : stride[1]] += terms
    return total.reshape(batch, *size, -1)


def test_conv_transpose(for_all):
    @for_all(3)
    def _(draw, device):
        rng, (image, kernel, options) = draw(generators), draw(geometries())
        groups, dtype = draw(st.sampled_from([(1, "float32"), (2, "float32"), (3, "float16")]))
        layout, order = draw(st.sampled_from([("NHWC", (0, 1, 2, 3)), ("NCHW", (0, 3, 1, 2))]))
        shapes = (2, *image, 2 * groups), (2 * groups, *kernel, 5), 5 * groups
        x, w, bias = (random_array(rng, shape, dtype) for shape in shapes)
        images, filters = tw.tensor(x.transpose(order), device=device), w.transpose(order)
        got = tw.conv_transpose(images, filters, bias, groups=groups, layout=layout, **options)
        (top, bottom), (left, right) = options.pop("padding")
        want = scattered(x, w, groups, **options)[:, top : -bottom or None, left : -right or None]
        assert_close(got, (want + bias).transpose(order), dtype)


@pytest.mark.parametrize(("taps", "crop"), [(1, 0), (2, 0), (3, 0), (4, 1), (5, 1)])
def test_same_padding_scales_the_image_by_the_stride(taps, crop):
    rng = np.random.default_rng(0)
    x, w = random_array(rng, (1, 3, 4, 2), "float32"), random_array(rng, (2, taps, taps, 3), "f4")
    got = tw.conv_transpose(tw.tensor(x, device="reference"), w, stride=2, padding="same")
    full = np.pad(scattered(x, w, 1, (2, 2), (1, 1)), ((0, 0), (0, 1), (0, 1), (0, 0)))
    assert_close(got, full[:, crop : crop + 6, crop : crop + 8])
