"""Checking a model's inputs against its specs, and the shapes that `prepare` is asked for."""

import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from tilework.api.tensors import Tensor, TensorLike, as_doubles
from tilework.core.errors import InputError
from tilework.core.spec import ANY_RANK, Form, Quant, Spec
from tilework.core.types import FLOAT32, FLOAT64, DType, plain_array, typed_scalar, unnarrowed

ShapeRanges = Mapping[str, Sequence[int | Iterable[int]]]


def check_names(given: Iterable[str], expected: Iterable[str]) -> None:
    names, wanted = list(given), list(expected)
    problems = [f"{name!r} is unknown" for name in names if name not in wanted]
    problems += [f"{name!r} is missing" for name in wanted if name not in names]
    if problems:
        raise InputError(f"expected the inputs {wanted}, but {' and '.join(problems)}")


def as_input(item: TensorLike, dtype: DType, name: str) -> TensorLike:
    """A Python scalar takes the type of its input, and float32 and float64 stand for each other."""
    if type(item) in (bool, int, float):
        return typed_scalar(item, dtype, f"input {name!r}")
    if isinstance(item, Tensor):
        is_other = item.dtype != dtype and {item.dtype, dtype} == {FLOAT32, FLOAT64}
        return item.astype(dtype) if is_other else item
    if dtype != FLOAT64:
        return item
    array = plain_array(as_doubles(item), f"input {name!r}")
    return unnarrowed(array.astype(FLOAT64) if array.dtype == FLOAT32 else array)


def check_inputs(
    specs: Mapping[str, Spec],
    forms: Iterable[Form],
    quants: Iterable[Quant | None],
    names_bind: bool = True,
) -> None:
    """Raw codes, with no quant of their own, suit a quantized input.

    If `names_bind`, the sizes of one name must be equal.
    """
    sizes: dict[str, int] = {}
    passed = None
    for (name, spec), form, quant in zip(specs.items(), forms, quants, strict=True):
        # A decoder's dozens of caches are all alike.
        alike = form, spec.shape, spec.dtype
        if quant is None and alike == passed:
            continue
        passed = alike
        if form.dtype != spec.dtype or not _fits(form, spec):
            codes = " (quantized codes)" if spec.quant and form.dtype.kind == "f" else ""
            raise InputError(
                f"input {name!r}: expected {spec.dtype}{codes} of shape {spec.shape}, "
                f"not {form.dtype} of shape {form.shape}"
            )
        for dimension, size in zip(spec.shape if names_bind else (), form.shape, strict=False):
            if isinstance(dimension, str) and sizes.setdefault(dimension, size) != size:
                raise InputError(
                    f"input {name!r}: expected the dimension {dimension!r} of {spec} to be "
                    f"{sizes[dimension]}, as it is elsewhere, not {size}"
                )
        if quant is not None and not same_quant(quant, spec.quant, len(form.shape)):
            expected = spec.quant or "no quantization"
            raise InputError(f"input {name!r}: expected {expected}, not {quant}")


def same_quant(a: Quant | None, b: Quant | None, rank: int) -> bool:
    """Files hold their scales as float32, so scales are compared at that precision."""
    if a is None or b is None:
        return a is b
    return all(
        np.array_equal(ours.astype(np.float32), theirs.astype(np.float32))
        for ours, theirs in zip(a.arrays(rank), b.arrays(rank), strict=True)
    )


def forms_in(
    shapes: ShapeRanges, specs: Mapping[str, Spec], names_bind: bool = True
) -> Iterator[dict[str, Form]]:
    """Every combination of sizes.

    Dimensions of one name vary together, as do unnamed ones with the same axis and sizes. An input
    may be left out if its spec and the names of the others settle its shape.
    """
    choices: dict[Hashable, tuple[int, ...]] = {}
    variables: dict[str, Sequence[Hashable]] = {}
    for name, shape in shapes.items():
        declared = specs[name].shape
        if declared == ANY_RANK and isinstance(shape, Sequence):
            declared = (None,) * len(shape)
        if not isinstance(shape, Sequence) or len(shape) != len(declared):
            raise InputError(f"input {name!r}: expected a shape like {declared}, not {shape!r}")
        keys = variables[name] = []
        for axis, (dimension, wanted) in enumerate(zip(declared, shape, strict=True)):
            sizes = _sizes(name, wanted)
            keys.append(dimension if isinstance(dimension, str) else (axis, sizes))
            if choices.setdefault(keys[-1], sizes) != sizes:
                if names_bind:
                    raise InputError(f"input {name!r}: {dimension!r} has other sizes elsewhere")
                keys[-1] = dimension, sizes
                choices[keys[-1]] = sizes
    for name, spec in specs.items():
        if name not in variables:
            variables[name] = spec.shape
            choices.update({size: (size,) for size in spec.shape if isinstance(size, int)})
            if not all(dimension in choices for dimension in spec.shape):
                raise InputError(f"input {name!r}: give its shape too, as it is {spec}")
    for combination in itertools.product(*choices.values()):
        chosen = dict(zip(choices, combination, strict=True))
        yield {
            name: Form(tuple(chosen[key] for key in variables[name]), spec.dtype)
            for name, spec in specs.items()
        }


def _fits(form: Form, spec: Spec) -> bool:
    if len(form.shape) != len(spec.shape):
        return spec.shape == ANY_RANK
    for size, wanted in zip(form.shape, spec.shape, strict=False):
        if isinstance(wanted, int) and size != wanted:
            return False
    return True


def _sizes(name: str, wanted: int | Iterable[int]) -> tuple[int, ...]:
    sizes = tuple(wanted) if isinstance(wanted, Iterable) else (wanted,)
    if not sizes or not all(isinstance(size, int | np.integer) and size >= 0 for size in sizes):
        raise InputError(f"input {name!r}: {wanted!r} is not a size or a range of sizes")
    return tuple(map(int, sizes))
