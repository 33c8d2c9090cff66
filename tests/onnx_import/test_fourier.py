"""Long Fourier transforms, which are split by their factors, against NumPy in float64."""

import numpy as np
import pytest
from support.onnx_draws import Draw
from support.onnx_models import assert_close, one_node, run

import tilework as tw

TRANSFORMS = {
    "real": (np.fft.fft, 1, {}),
    "complex": (np.fft.fft, 2, {}),
    "inverse": (np.fft.ifft, 2, {"inverse": 1}),
    "one side": (np.fft.rfft, 1, {"onesided": 1}),
    "from one side": (np.fft.irfft, 2, {"inverse": 1, "onesided": 1}),
}


def check(kind, samples, length, device):
    transform, parts, attributes = TRANSFORMS[kind]
    x = Draw(0).floats(2, samples, parts)
    want = transform(x.astype(float) @ np.array([1, 1j][:parts]), length)
    want = np.stack([want.real, want.imag] if np.iscomplexobj(want) else [want], -1)
    assert_close(run(*one_node("DFT", x, length, **attributes), device), [want.astype("float32")])


@pytest.mark.parametrize("kind", TRANSFORMS)
@pytest.mark.parametrize(
    ("samples", "length"), [(8192, 8192), (900, 2048), (12000, 11025), (2062, 2062)]
)
def test_a_long_transform(kind, samples, length):
    check(kind, samples, length, "reference")


def test_a_long_transform_on_the_device(device):
    check("one side", 16000, 16000, device)


@pytest.mark.parametrize(("length", "cause"), [(2 * 4099, "factor 4099"), (2**21, "points")])
def test_a_transform_beyond_the_limits_is_refused(length, cause):
    with pytest.raises(tw.UnsupportedError, match=cause):
        check("real", 4, length, "reference")
