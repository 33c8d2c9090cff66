"""A model's inputs from `--shape`, from array files, or from nothing."""

import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from tokenize import TokenError

import numpy as np

from tilework.api.samples import sample_inputs
from tilework.cli.output import note
from tilework.core.errors import InputError
from tilework.core.spec import Dimension, Spec
from tilework.core.types import Array
from tilework.importers.limits import check_shape

ARRAY_SUFFIXES = (".npy", ".npz")

_CHANNELS = "num_channels"


def with_shapes(specs: Mapping[str, Spec], shapes: Sequence[str]) -> dict[str, Spec]:
    """Applies each `[NAME=]1,3,224,224`. A size given to a named dimension holds everywhere."""
    result = dict(specs)
    # Hugging Face's exporter leaves even the number of an image's channels open.
    is_image = any(len(x.shape) == 4 and x.shape[1] == _CHANNELS for x in specs.values())
    named: dict[Dimension, int] = {_CHANNELS: 3} if is_image else {}
    for text in shapes:
        name, _, sizes = text.rpartition("=")
        if not re.fullmatch(r"[1-9][0-9]{0,9}([,x] ?[1-9][0-9]{0,9})*", sizes):
            raise InputError(f"--shape must look like 1,3,224,224 or NAME=1,128, not {text!r}")
        name = name or (next(iter(specs)) if len(specs) == 1 else "")
        if name not in specs:
            raise InputError(f"--shape {text} must name one of the inputs {list(specs)}")
        spec, shape = specs[name], [int(size) for size in re.split("[,x]", sizes)]
        pairs = list(zip(spec.shape, shape, strict=False))
        if len(shape) != len(spec.shape) or any(isinstance(a, int) and a != b for a, b in pairs):
            raise InputError(f"--shape {text} does not fit the input {name!r}, which is {spec}")
        check_shape(shape)
        named |= {old: new for old, new in pairs if isinstance(old, str)}
        result[name] = Spec(shape, spec.dtype, spec.quant)
    return {
        name: Spec([named.get(size, size) for size in spec.shape], spec.dtype, spec.quant)
        for name, spec in result.items()
    }


def made_up(specs: Mapping[str, Spec]) -> dict[str, Array]:
    """Says which sizes it has guessed."""
    inputs = sample_inputs(specs)
    for name, spec in specs.items():
        if not spec.is_static:
            shape = list(inputs[name].shape)
            note(f"Using {shape} for {name!r}, which is {spec}; --shape sets another.")
    return inputs


def read_arrays(path: Path, specs: Mapping[str, Spec]) -> dict[str, Array]:
    """A `.npz` has the inputs by name. A lone array needs no name, nor its batch axis."""
    with path.open("rb") as file:
        try:
            loaded = np.load(file, allow_pickle=False)
            arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        except (ValueError, EOFError, TokenError, zipfile.BadZipFile, zlib.error):
            raise InputError("it is damaged, or is not a NumPy file of numbers") from None
    if len(arrays) == len(specs) == 1:
        ((name, spec),), (array,) = specs.items(), arrays.values()
        return {name: array[None] if np.ndim(array) == len(spec.shape) - 1 else array}
    if "" in arrays:
        raise InputError(f"the model has the inputs {list(specs)}; give them in a .npz file")
    return arrays
