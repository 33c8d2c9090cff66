"""The ways to make a model: from a file or from a function."""

from collections.abc import Callable
from typing import Any

from tilework.api.custom import supplied_for
from tilework.api.model import Model
from tilework.api.sources import FileSource, FunctionSource, ModelSource
from tilework.backends.device import Device
from tilework.core.errors import InputError
from tilework.core.spec import Spec
from tilework.importers import ModelFile, Source
from tilework.importers.view import View
from tilework.runtime.devices import select_device, warming_up


def load(
    source: Source | ModelFile,
    *,
    device: Device | str | None = None,
    precision: str = "fp32",
    stateful: bool | None = None,
    signature: str | None = None,
) -> Model:
    """The ONNX or TFLite model at a path, in some bytes or in an `onnx.ModelProto`.

    `precision="fp16"` stores float tensors as halves; inputs and outputs keep the file's types.
    `stateful` says whether TFLite's recurrent layers carry their state from call to call. By
    default those do that take one step a call. `signature` names the TFLite signature to run.
    """
    if not isinstance(stateful, bool | None):
        raise InputError(f"stateful must be True, False or None, not {stateful!r}")
    if not isinstance(signature, str | None):
        raise InputError(f"signature must be a name, not {signature!r}")
    with warming_up(device):
        file = ModelFile.read(source)
        view = View(signature, supplied_for(file))
        model = opened(FileSource(file, stateful, view=view), device, precision)
    model._preload()
    return model


def compile(
    fn: Callable[..., Any],
    *specs: Spec,
    device: Device | str | None = None,
    precision: str = "fp32",
) -> Model:
    """Traces a function of operators into a model: now if `specs` are given, else at each new
    input signature. The arrays that the function names keep the values of its first trace.
    """
    return opened(FunctionSource(fn, specs), device, precision)


def infer(fn: Callable[..., Any], *specs: Spec) -> Any:
    """The spec of `fn`'s result, or a tuple of them; or the error that running it would raise.

    Needs no device.
    """
    outputs = tuple(FunctionSource(fn, specs).inferred[1].values())
    return outputs[0] if len(outputs) == 1 else outputs


def opened(source: ModelSource, device: Device | str | None, precision: str) -> Model:
    """A model whose faults, and its device's, have come to light."""
    model = Model(source, device, precision)
    source.specs()
    model.device = select_device(device)
    return model
