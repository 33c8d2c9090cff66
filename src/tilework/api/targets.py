"""The kernels that a family of GPUs would get for a model, found with no device."""

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np

from tilework.api.making import load
from tilework.api.samples import sample_inputs
from tilework.api.signature import check_names
from tilework.backends import targets
from tilework.core.spec import Spec
from tilework.core.types import Array
from tilework.importers import ModelFile, Source
from tilework.runtime.executor import Executor
from tilework.runtime.stand_in import StandIn

_DIGEST_DIGITS = 10


def default_kernels(
    source: Source | ModelFile,
    target: str,
    backend: str = "gles",
    precision: str = "fp32",
    inputs: Mapping[str, Array | Sequence[int]] | None = None,
) -> dict[str, str]:
    """Each distinct source of a model's first call, by its kernel's name and a digest of its text.

    An input is given as an array or as a shape. What is not given is made up.
    """
    device = StandIn(target, *targets.target(target, backend))
    model = load(source, device=device, precision=precision)
    specs, given = model.inputs, inputs or {}
    check_names({**specs, **given}, specs)
    arrays = {name: x for name, x in given.items() if isinstance(x, np.ndarray)}
    wanted = {
        name: Spec(given.get(name, spec.shape), spec.dtype)
        for name, spec in specs.items()
        if name not in arrays
    }
    model._inspect(Executor.plan, sample_inputs(wanted) | arrays)
    return {f"{x.name}-{_digest(x.text)}": x.text for x in device.sources}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_DIGITS]
