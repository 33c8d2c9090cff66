"""Fourier transforms, complex numbers and the features of audio."""

import numpy as np

from tilework.core.errors import InputError
from tilework.core.types import FLOAT32, Array
from tilework.graph import build as g
from tilework.graph.build import Value, fourier
from tilework.importers.limits import check_limit
from tilework.importers.tflite.geometry import integer, shape_of
from tilework.importers.tflite.model import Node
from tilework.importers.tflite.registry import COMPLEX, FLOAT, Complex, operator
from tilework.importers.tracing import count_generated

_SMALLEST_BAND = 1e-12


@operator("RFFT2D", FLOAT)
def rfft_2d(node: Node, x: Value, lengths: Value) -> Complex:
    height, width = shape_of(lengths)
    bins = fourier.dft(g.expand_dims(g.slice_axis(x, -2, 0, height), -1), width, onesided=True)
    if height != 1:
        bins = g.move_axis(fourier.dft(g.move_axis(bins, -3, -2), height), -2, -3)
    return _parts(bins)


@operator("REAL", COMPLEX)
def real(node: Node, x: Complex) -> Value:
    return x.real


@operator("IMAG", COMPLEX)
def imaginary(node: Node, x: Complex) -> Value:
    return x.imaginary


@operator("COMPLEX_ABS", COMPLEX)
def complex_abs(node: Node, x: Complex) -> Value:
    """Scaled by the larger part, so that no square overflows or vanishes."""
    a, b = g.elementwise("abs", x.real), g.elementwise("abs", x.imaginary)
    larger = g.maximum(a, b)
    ratio = g.where(g.equal(a, b), 1, g.minimum(a, b) / larger)
    return larger * g.elementwise("sqrt", ratio * ratio + 1)


@operator("AudioSpectrogram", FLOAT)
def spectrogram(node: Node, x: Value) -> Value:
    """From `[samples, channels]` to `[channels, frames, bins]`, under a periodic Hann window."""
    size, stride = int(node.setting("window_size")), int(node.setting("stride"))
    (samples, channels), length = x.shape, 1 << (size - 1).bit_length()
    check_limit(size, fourier.MAX_LENGTH, "samples in a window")
    if samples < size:
        return g.full((channels, 0, length // 2 + 1), 0, FLOAT32)
    sliding = g.Window((size,), (stride,), ((0, 0),), (1,))
    frames = g.windows(g.expand_dims(g.transpose(x), -1), sliding)
    hann = np.hanning(size + 1)[:-1, None]
    bins = _parts(fourier.dft(frames * hann, length, onesided=True))
    power = bins.real * bins.real + bins.imaginary * bins.imaginary
    return power if node.setting("magnitude_squared", False) else g.elementwise("sqrt", power)


@operator("Mfcc", FLOAT)
def cepstrum(node: Node, power: Value, sample_rate: Value) -> Value:
    bands = int(node.setting("filterbank_channel_count"))
    count = int(node.setting("dct_coefficient_count"))
    bins, rate = power.shape[-1], integer(sample_rate)
    # LiteRT reads the two limits as integers.
    lowest, highest = (int(node.setting(f"{end}_frequency_limit")) for end in ("lower", "upper"))
    if not (0 < count <= bands and bins > 1 and 0 <= lowest < highest <= rate / 2):
        raise InputError(f"{bands} bands from {lowest} to {highest} Hz do not suit {rate} Hz")
    count_generated(bands * (bins + count))
    filters = _mel_filters(bins, rate / 2 / (bins - 1), bands, lowest, highest)
    energies = g.matmul(g.elementwise("sqrt", power), g.constant(filters))
    cosines = np.cos(np.outer(np.arange(bands) + 0.5, np.arange(count)) * np.pi / bands)
    logarithms = g.elementwise("log", g.maximum(energies, _SMALLEST_BAND))
    return g.matmul(logarithms, g.constant(cosines * np.sqrt(2 / bands)))


def _parts(pairs: Value) -> Complex:
    return Complex(*(g.squeeze(g.slice_axis(pairs, -1, at, at + 1), -1) for at in range(2)))


def _mel_filters(bins: int, spacing: float, bands: int, lowest: int, highest: int) -> Array:
    """`[bins, bands]`: triangles at equal distances on the mel scale."""
    mels, ends = np.log1p(np.arange(bins) * spacing / 700), np.log1p([lowest / 700, highest / 700])
    places = (mels - ends[0]) / (ends[1] - ends[0]) * (bands + 1)
    filters = np.maximum(1 - np.abs(places[:, None] - np.arange(1, bands + 1)), 0)
    filters[: int(1.5 + lowest / spacing)] = 0
    return filters
