"""ONNX's standard backend interface: `prepare`, `run_model`, `run_node` and `supports_device`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, helper
from onnx.backend.base import Backend, BackendRep, namedtupledict

from tilework.api.making import load
from tilework.api.model import Model
from tilework.backends.device import Device
from tilework.core.errors import DeviceError, InputError, ModelError, UnsupportedError
from tilework.importers import read_model
from tilework.importers.onnx.registry import NEWEST_OPSET
from tilework.runtime.devices import select_device

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

DeviceName = Device | str | None


class PreparedModel(BackendRep):
    def __init__(self, model: Model) -> None:
        self.model = model
        self._outputs = namedtupledict("Outputs", list(model.outputs))

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """Takes a dict, a list in the file's order or one array. Outputs go by index or name."""
        if not isinstance(inputs, Mapping):
            arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
            inputs = _named(list(self.model.inputs), arrays)
        return self._outputs(*self.model.run(inputs).values())


class TileworkBackend(Backend):
    """`device` is what `tw.load` takes. ONNX's own default, `"CPU"`, is Tilework's default."""

    @classmethod
    def is_compatible(cls, model: ModelProto, device: DeviceName = "CPU", **options: Any) -> bool:
        try:
            read_model(model.SerializeToString())
        except (ModelError, UnsupportedError):
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(
        cls, model: ModelProto, device: DeviceName = "CPU", precision: str = "fp32", **options: Any
    ) -> PreparedModel:
        """Other `options` are ignored: ONNX's test runner passes its tolerances here."""
        data = model.SerializeToString()
        return PreparedModel(load(data, device=_wanted(device), precision=precision))

    @classmethod
    def run_node(
        cls,
        node: NodeProto,
        inputs: Any,
        device: DeviceName = "CPU",
        outputs_info: Any = None,
        opset_version: int = NEWEST_OPSET,
        **options: Any,
    ) -> tuple[Any, ...]:
        if not isinstance(inputs, Mapping):
            inputs = _named([name for name in node.input if name], inputs)
        arrays = {name: np.asarray(array) for name, array in inputs.items()}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        graph = helper.make_graph([node], node.op_type, declared, outputs)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset_version)])
        return cls.prepare(model, device, **options).run(arrays)

    @classmethod
    def supports_device(cls, device: DeviceName) -> bool:
        try:
            select_device(_wanted(device))
        except DeviceError:
            return False
        return True


def _wanted(device: DeviceName) -> DeviceName:
    return None if device == "CPU" else device


def _named(names: list[str], arrays: Sequence[Any]) -> dict[str, Any]:
    if len(arrays) != len(names):
        raise InputError(f"expected {len(names)} inputs, {names}, not {len(arrays)}")
    return dict(zip(names, arrays, strict=True))


is_compatible = TileworkBackend.is_compatible
prepare = TileworkBackend.prepare
run_model = TileworkBackend.run_model
run_node = TileworkBackend.run_node
supports_device = TileworkBackend.supports_device
