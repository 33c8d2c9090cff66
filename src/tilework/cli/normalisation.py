"""What each level of a pixel becomes in a model's input. The user or the file must settle it."""

import numpy as np

from tilework.core.errors import InputError
from tilework.core.spec import Spec
from tilework.core.types import BYTES, INT8, Array, extremes

#: A mean and a standard deviation, for pixels of 0 to 255.
Normalisation = tuple[Array, Array]

ZERO_TO_ONE: Normalisation = np.zeros(1, np.float32), np.full(1, 255, np.float32)

_CHOICES = (
    "--mean 0 --std 255 for 0 to 1, --mean 127.5 --std 127.5 for -1 to 1, --mean 0 --std 1 for "
    "0 to 255, and --mean 123.675,116.28,103.53 --std 58.395,57.12,57.375 for ImageNet's"
)
# What black and white become when all channels are scaled alike.
_PIXEL_RANGES = ((0, 1), (-1, 1), (-0.5, 0.5), (0, 255), (-128, 127))
# As a share of the range. Calibration may not have met a pure black or white.
_SLACK = 0.02
_FEWEST_LEVELS = 16


def given_normalisation(mean: str | None, std: str | None, channels: int) -> Normalisation | None:
    given = {"--mean": mean, "--std": std}
    numbers = [_numbers(name, text, channels) for name, text in given.items() if text is not None]
    if not numbers:
        return None
    if len(numbers) == 1:
        raise InputError(f"give both --mean and --std. The usual ones are {_CHOICES}")
    means, stds = numbers
    if not stds.all():
        raise InputError("--std cannot be 0")
    if ((means > 0) & (means < 1)).all() and (np.abs(stds) <= 1).all():
        scaled = (",".join(f"{255 * value:g}" for value in values) for values in numbers)
        raise InputError(
            "these look like numbers for pixels of 0 to 1, and pixels are 0 to 255 here; "
            "give --mean {} --std {}".format(*scaled)
        )
    return means, stds


def level_values(
    spec: Spec,
    channels: int,
    given: Normalisation | None,
    embedded: Normalisation | None,
    fallback: Normalisation | None,
) -> Array:
    """For each of the model's channels, what each of the 256 levels becomes."""
    levels = np.tile(np.arange(256), (channels, 1))
    if given is None and holds_pixels(spec):
        return (levels - 128 if spec.dtype == INT8 else levels).astype(spec.dtype)
    if embedded and not _suits(embedded, spec, channels):
        embedded = None
    normalisation = given or embedded or fallback
    if normalisation is None:
        raise InputError(
            "the model does not say how to scale pixels, so give the --mean and --std that it was "
            f"trained with, and --bgr and --resize if it needs them. The usual ones are {_CHOICES}"
        )
    mean, std = normalisation
    values = (np.float32(levels) - mean[:, None]) / std[:, None]
    if spec.dtype.kind != "f":
        scale, zero_point = _coding(spec)
        values = np.clip(np.rint(values / scale) + zero_point, *extremes(spec.dtype))
        if given and (kept := min(len(set(row)) for row in values)) < _FEWEST_LEVELS:
            raise InputError(
                "--mean and --std leave only {} of 256 levels in an input that holds {:.4g} to "
                "{:.4g}".format(kept, *_real_range(spec))
            )
    return np.asarray(values, spec.dtype)


def holds_pixels(spec: Spec) -> bool:
    """Whether a tensor's integers are themselves the levels of pixels, less 128 in an `int8`."""
    if spec.dtype.kind not in "iu":
        return False
    if spec.quant is None:
        return True
    ends = _real_range(spec)
    return spec.dtype in BYTES and any(
        np.allclose(ends, (black, white), 0, _SLACK * (white - black))
        for black, white in _PIXEL_RANGES
    )


def _suits(normalisation: Normalisation, spec: Spec, channels: int) -> bool:
    """Whether a file's own numbers give values that its input can hold."""
    mean, std = normalisation
    is_finite = np.isfinite(mean).all() and np.isfinite(std).all()
    if not ({mean.size, std.size} <= {1, channels} and is_finite and std.all()):
        return False
    if spec.dtype.kind == "f":
        return True
    low, high = _real_range(spec)
    ends = (np.array([[0], [255]]) - mean) / std
    return bool(np.abs(ends - ends.clip(low, high)).max() <= _SLACK * (high - low))


def _coding(spec: Spec) -> tuple[float, int]:
    if spec.quant is None:
        return 1, 0
    if spec.quant.axis is not None:
        raise InputError("the model's input has a scale for each channel; give it a .npy file")
    scale, zero_point = spec.quant.arrays(0)
    return scale.item(), zero_point.item()


def _real_range(spec: Spec) -> tuple[float, float]:
    (scale, zero_point), (lowest, highest) = _coding(spec), extremes(spec.dtype)
    return (lowest - zero_point) * scale, (highest - zero_point) * scale


def _numbers(option: str, text: str, channels: int) -> Array:
    try:
        numbers = np.array([float(part) for part in text.replace(",", " ").split()], np.float32)
    except ValueError:
        numbers = np.array([])
    if not numbers.size or not np.isfinite(numbers).all():
        raise InputError(f"{option} must be numbers with commas between them, not {text!r}")
    if numbers.size not in (1, channels):
        raise InputError(f"{option} needs one number or {channels}, not {numbers.size}")
    return numbers
