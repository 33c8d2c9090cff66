"""Fourier transforms."""

from tilework.core.errors import InputError
from tilework.graph import build as g
from tilework.graph.build import fourier
from tilework.graph.value import Value
from tilework.importers.onnx.arguments import one_int
from tilework.importers.onnx.registry import operator


@operator("DFT", since=17)
def dft_17(
    x: Value,
    dft_length: Value | None = None,
    *,
    axis: int = 1,
    inverse: bool = False,
    onesided: bool = False,
) -> Value:
    if g.axis_index(axis, x.ndim) == x.ndim - 1:
        raise InputError("the last axis holds the parts of a number, and cannot be transformed")
    natural = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    length = natural if dft_length is None else one_int(dft_length)
    result = fourier.dft(g.move_axis(x, axis, -2), length, inverse=inverse, onesided=onesided)
    return g.convert(g.move_axis(result, -2, axis), x.dtype)


@operator("DFT", since=20)
def dft(
    x: Value,
    dft_length: Value | None = None,
    axis: Value | None = None,
    *,
    inverse: bool = False,
    onesided: bool = False,
) -> Value:
    along = -2 if axis is None else one_int(axis)
    return dft_17(x, dft_length, axis=along, inverse=inverse, onesided=onesided)


@operator("STFT")
def stft(
    signal: Value,
    frame_step: Value,
    window: Value | None = None,
    frame_length: Value | None = None,
    *,
    onesided: bool = True,
) -> Value:
    # PyTorch exports a real signal without its last axis.
    samples = g.widen(signal if signal.ndim == 3 else g.expand_dims(signal, -1))
    natural = samples.shape[1] if window is None else window.size
    length = natural if frame_length is None else one_int(frame_length)
    frames = g.windows(samples, g.Window((length,), (one_int(frame_step),), ((0, 0),), (1,)))
    if window is not None:
        frames = frames * g.reshape(g.widen(window), (length, 1))
    return g.convert(fourier.dft(frames, length, onesided=onesided), signal.dtype)
