"""How much a file may ask for."""

from collections.abc import Sequence
from math import prod

from tilework.core.errors import ModelError, UnsupportedError
from tilework.core.symbols import as_size

MAX_RANK = 16
MAX_ELEMENTS = 2**31 - 1
#: In a file, and again in one trace with its functions expanded.
MAX_LAYERS = 100_000
MAX_NESTING = 32
#: Elements that the host makes up in one trace: a few bytes must not ask for gigabytes.
MAX_GENERATED = 2**26


def check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise UnsupportedError(f"{count} {what} are more than the limit of {limit}")


def check_shape(shape: Sequence[int]) -> None:
    """Refuses a shape before anything of that size is made."""
    if any(size < 0 for size in shape):
        raise ModelError(f"the shape {list(shape)} has a negative size")
    check_limit(len(shape), MAX_RANK, "axes")
    check_limit(prod(as_size(size) or 1 for size in shape), MAX_ELEMENTS, "elements in a tensor")
