"""The ways in which a model may store its float tensors."""

from tilework.core.errors import InputError

PRECISIONS = ("fp32", "fp16")


def check_precision(precision: object) -> None:
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise InputError(f"precision must be one of {PRECISIONS}, not {precision!r}")
