"""LiteRT's `Interpreter`, over a `Model` for each subgraph that it runs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from tilework.api.custom import supplied_for
from tilework.api.making import opened
from tilework.api.model import Model
from tilework.api.sources import FileSource
from tilework.api.subgraphs import FileError, Running
from tilework.backends.device import Device
from tilework.core.errors import InputError, ModelError
from tilework.core.types import Array, array_of
from tilework.importers import ModelFile, Source
from tilework.importers.tflite.model import Signature
from tilework.importers.tflite.reader import read, read_header
from tilework.importers.view import Entry, View

Details = dict[str, Any]


class Interpreter:
    """Takes the place of LiteRT's class. Threads, delegates and resolvers have no effect."""

    def __init__(
        self,
        model_path: Source | None = None,
        model_content: Source | None = None,
        experimental_delegates: Any = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: Any = None,
        experimental_preserve_all_tensors: bool = False,
        *flags: bool,
        device: Device | str | None = None,
        precision: str = "fp32",
        **experimental: Any,
    ) -> None:
        if unknown := [name for name in experimental if not name.startswith("experimental_")]:
            raise InputError(f"Interpreter has no option {unknown[0]!r}")
        source = model_path or model_content
        if not source or (model_path and model_content):
            raise InputError("give either model_path or model_content")
        try:
            file = ModelFile.read(source)
            if not file.is_tflite:
                if not file.is_onnx:
                    file.blueprint()  # Says what it is instead.
                raise ModelError(
                    f"{file.name} is no TFLite model: for ONNX, use tw.InferenceSession"
                )
            self._subgraphs = read(file.data)
        except ModelError as error:
            raise FileError(str(error)) from None
        self._signatures = {
            key: Signature(index, dict(sorted(inputs.items())), dict(sorted(outputs.items())))
            for key, (index, inputs, outputs) in read_header(file.data).signatures.items()
        }
        self._open = partial(_model, file, supplied_for(file), device, precision)
        self._keeps_all = experimental_preserve_all_tensors
        self._running: dict[int, Running] = {}
        self._variables: dict[str, Array] = {}
        self._initialized: set[int] = set()
        self._main = self._subgraph(0)
        # A file that cannot run says so at once.
        _ = self._main.model

    @property
    def model(self) -> Model:
        """What `invoke` runs at the present sizes, for `tune`, `profile` and `stats`."""
        return self._main.model

    def allocate_tensors(self) -> None:
        self._main.allocate()

    def get_input_details(self) -> list[Details]:
        return list(map(self._main.details, self._main.inputs))

    def get_output_details(self) -> list[Details]:
        return list(map(self._main.details, self._main.outputs))

    def get_tensor_details(self, subgraph_index: int = 0) -> list[Details]:
        running = self._subgraph(subgraph_index)
        return list(map(running.details, range(len(running.subgraph.tensors))))

    def num_subgraphs(self) -> int:
        return len(self._subgraphs)

    def resize_tensor_input(self, input_index: int, tensor_size: Any, strict: bool = False) -> None:
        self._main.resize(input_index, tensor_size, strict)

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        self._main.set(tensor_index, value)

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> Any:
        return self._subgraph(subgraph_index).copy(tensor_index)

    def tensor(self, tensor_index: int) -> Callable[[], Array]:
        """A function that gives a view, to write an input or read an output with no copy."""
        return lambda: self._main.array(tensor_index).view()

    def invoke(self) -> None:
        self._invoke(self._main)

    def reset_all_variables(self) -> None:
        """Clears the recurrent layers' state. As in LiteRT, resource variables keep theirs."""
        self._main.reset()

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        found = self._get_full_signature_list().items()
        return {key: {side: list(names) for side, names in x.items()} for key, x in found}

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        keys = list(self._signatures)
        key = keys[0] if signature_key is None and len(keys) == 1 else signature_key
        if key not in self._signatures:
            raise InputError(f"expected one of the signatures {keys}, not {signature_key!r}")
        signature = self._signatures[key]
        return SignatureRunner(signature, self._subgraph(signature.subgraph), self._invoke)

    def _get_full_signature_list(self) -> dict[str, dict[str, dict[str, int]]]:
        """With the tensors' indices. PyCoral's adapters call it."""
        found = self._signatures.items()
        return {key: {"inputs": {**x.inputs}, "outputs": {**x.outputs}} for key, x in found}

    def _subgraph(self, index: int) -> Running:
        if index not in self._running:
            if index not in range(len(self._subgraphs)):
                raise InputError(f"{index!r} is not one of {len(self._subgraphs)} subgraphs")
            subgraph = self._subgraphs[index]
            self._running[index] = Running(index, subgraph, self._open, self._keeps_all)
        return self._running[index]

    def _invoke(self, running: Running) -> None:
        for index in running.initializers:
            if index not in self._initialized:
                initializer = self._subgraph(index)
                initializer.allocate()
                initializer.invoke(self._variables)
                self._initialized.add(index)
        running.invoke(self._variables)


class SignatureRunner:
    """Takes a signature's inputs by keyword, at any sizes, and gives its outputs by name."""

    def __init__(
        self, signature: Signature, running: Running, invoke: Callable[[Running], None]
    ) -> None:
        self._inputs, self._outputs = signature.inputs, signature.outputs
        self._running, self._invoke = running, invoke

    def __call__(self, /, **inputs: Any) -> dict[str, Array]:
        if inputs.keys() != self._inputs.keys():
            raise InputError(f"expected the inputs {list(self._inputs)}, not {list(inputs)}")
        arrays = {self._inputs[name]: array_of(value) for name, value in inputs.items()}
        for index, array in arrays.items():
            self._running.resize(index, array.shape)
        self._running.allocate()
        for index, array in arrays.items():
            self._running.set(index, array)
        self._invoke(self._running)
        return {name: self._running.copy(at) for name, at in self._outputs.items()}

    def get_input_details(self) -> dict[str, Details]:
        return {name: self._running.details(at) for name, at in self._inputs.items()}

    def get_output_details(self) -> dict[str, Details]:
        return {name: self._running.details(at) for name, at in self._outputs.items()}


def _model(
    file: ModelFile, operators: Any, device: Device | str | None, precision: str, entry: Entry
) -> Model:
    return opened(FileSource(file, True, view=View(entry, operators)), device, precision)
