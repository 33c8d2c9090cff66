"""One subgraph of a `tw.Interpreter`: its tensors on the host, and the model that runs it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tilework.api.model import Model
from tilework.api.tracing import Term
from tilework.core.errors import InputError, ModelError, UnsupportedError
from tilework.core.spec import Form
from tilework.core.types import Array, Shape, array_of
from tilework.graph.evaluate import DependsOnDataError
from tilework.graph.value import placeholder
from tilework.importers.tflite.model import DTYPES, Subgraph, Tensor
from tilework.importers.tflite.registry import REAL
from tilework.importers.tflite.variables import with_outer_state
from tilework.importers.view import Entry

_OTHER_TYPES = {"string": np.bytes_, "complex64": np.complex64}


class RunError(InputError, RuntimeError):
    """A call that LiteRT refuses with a `RuntimeError`."""


class FileError(ModelError, ValueError):
    """A file that LiteRT refuses with a `ValueError`."""


class Running:
    """Arrays are written in place while their shapes last, so that views of them stay true."""

    def __init__(
        self, index: int, subgraph: Subgraph, open_model: Callable[[Entry], Model], keeps_all: bool
    ) -> None:
        self.subgraph, self._index, self._open_model = subgraph, index, open_model
        places = {tensor: at for at, tensor in enumerate(subgraph.tensors)}
        self.inputs = [places[x] for x in subgraph.inputs]
        self.outputs = [places[x] for x in subgraph.outputs]
        inner = [places[x] for node in subgraph.nodes for x in node.outputs if x.type in REAL]
        self._wanted = tuple(dict.fromkeys(self.outputs + (inner if keeps_all else [])))
        self._state = with_outer_state(subgraph)
        calls = (node for node in subgraph.nodes if node.operator == "CALL_ONCE")
        #: The subgraphs that must have run once before this one.
        self.initializers = [node.options.init_subgraph_index for node in calls]
        self._shapes = {at: x.shape for at, x in enumerate(subgraph.tensors)}
        self._arrays: dict[int, Array] = {}
        self._models: dict[tuple[int, ...] | None, Model] = {}
        self._model: Model | None = None
        self._knows_outputs = False
        self.is_allocated = False

    @property
    def model(self) -> Model:
        """The file's own while the inputs' sizes suit it, and else one that takes any sizes."""
        if self._model is None:
            shapes = [self._shapes[at] for at in self.inputs]
            suits = all(map(_suits, shapes, self.subgraph.inputs))
            ranks = None if suits else tuple(map(len, shapes))
            if ranks not in self._models:
                self._models[ranks] = self._open_model(Entry(self._index, self._wanted, ranks))
            self._model = self._models[ranks]
        return self._model

    def resize(self, index: int, shape: Any, strict: bool = False) -> None:
        tensor, sizes = self._tensor(index), np.asarray(shape)
        if sizes.ndim != 1 or sizes.dtype.kind not in "iuf" or not (sizes >= 0).all():
            raise InputError(f"{shape!r} is not a shape")
        wanted = tuple(map(int, sizes))
        if strict and not _suits(wanted, tensor):
            raise RunError(f"only a size of -1 in {tensor.signature} may change if strict")
        # Scripts resize the outputs too, whose sizes follow from the inputs' all the same.
        if index in self.inputs and wanted != self._shapes[index]:
            self._shapes[index], self._model, self.is_allocated = wanted, None, False
            self._arrays.pop(index, None)

    def allocate(self) -> None:
        if not self.is_allocated:
            # As in LiteRT, new sizes clear the recurrent layers' state.
            self.model.reset()
            self._arrays = {at: x for at, x in self._arrays.items() if at in self.inputs}
            self._knows_outputs, self.is_allocated = False, True

    def reset(self) -> None:
        for model in self._models.values():
            model.reset()

    def array(self, index: int) -> Array:
        """The tensor's own array, not a copy."""
        if (found := self._arrays.get(index)) is not None:
            return found
        tensor = self._tensor(index)
        if tensor.content is not None and index not in self.inputs:
            view = tensor.content.view()
            view.flags.writeable = False
            return view
        if not self.is_allocated:
            raise InputError(f"the tensor {index} has no data yet: call allocate_tensors() first")
        if tensor.is_variable and index not in self._wanted:
            raise UnsupportedError(
                f"the tensor {index} is a layer's state, and stays on the device"
            )
        if index not in self.inputs and index not in self._wanted:
            remedy = "set experimental_preserve_all_tensors=True"
            raise InputError(f"the tensor {index} is neither an input nor an output: {remedy}")
        return self._arrays.setdefault(index, np.zeros(self._shape(index), tensor.dtype))

    def copy(self, index: int) -> Any:
        """As in LiteRT, a tensor with no axis is a NumPy number."""
        return self.array(index).copy()[()]

    def set(self, index: int, value: Any) -> None:
        tensor = self._tensor(index)
        if index not in self.inputs:
            raise InputError(f"the tensor {index} is none of the inputs {self.inputs}")
        given, array = array_of(value), self.array(index)
        if (given.dtype, given.shape) != (array.dtype, array.shape):
            raise InputError(
                f"cannot set the tensor {index}, {tensor}: expected {array.dtype} of shape "
                f"{array.shape}, not {given.dtype} of shape {given.shape}"
            )
        array[...] = given

    def invoke(self, variables: dict[str, Array]) -> None:
        """`variables` are the resource variables, which all subgraphs share."""
        if not self.is_allocated:
            raise RunError("the tensors are not allocated: call allocate_tensors() first")
        if unset := [name for name in self._state.read if name not in variables]:
            raise ModelError(f"the variable {unset[0]!r} is read before it has a value")
        given = [*map(self.array, self.inputs), *(variables[name] for name in self._state.read)]
        try:
            results = self.model(*given)
        except InputError as error:
            raise RunError(str(error)) from None
        results = results if isinstance(results, tuple) else (results,)
        variables.update(zip(self._state.written, results[len(self._wanted) :], strict=True))
        for index, result in zip(self._wanted, results, strict=False):
            kept = self._arrays.get(index)
            if kept is not None and kept.shape == result.shape:
                kept[...] = result
            else:
                self._arrays[index], self._shapes[index] = (
                    np.require(result, None, "W"),
                    result.shape,
                )
        self._knows_outputs = True

    def details(self, index: int) -> dict[str, Any]:
        tensor = self._tensor(index)
        shape, is_whole = self._shape(index), tensor.scales.size == 1
        scales, zeros = tensor.scales.astype(np.float32), tensor.zero_points.astype(np.int32)
        zeros = np.resize(zeros, scales.shape)
        dtype = DTYPES[tensor.type].type if tensor.type in DTYPES else None
        signature = tensor.signature if -1 in tensor.signature else shape
        return {
            "name": tensor.name,
            "index": int(index),
            "shape": np.array(shape, np.int32),
            "shape_signature": np.array(signature, np.int32),
            "dtype": dtype or _OTHER_TYPES.get(tensor.type, np.object_),
            "quantization": (scales.item(), zeros.item()) if is_whole else (0.0, 0),
            "quantization_parameters": {
                "scales": scales,
                "zero_points": zeros,
                "quantized_dimension": tensor.quantized_axis if scales.size else 0,
                "block_size": tensor.blocks[0] if tensor.blocks else 0,
            },
            "sparsity_parameters": {},
        }

    def _tensor(self, index: int) -> Tensor:
        if not isinstance(index, int | np.integer) or index not in self._shapes:
            raise InputError(f"{index!r} is not the index of one of {len(self._shapes)} tensors")
        return self.subgraph.tensors[index]

    def _shape(self, index: int) -> Shape:
        if self.is_allocated and not self._knows_outputs and index in self._wanted:
            # Sizes that depend on the data are known only after a run.
            try:
                self._shapes.update(zip(self._wanted, self._output_shapes(), strict=False))
            except DependsOnDataError:
                pass
            except InputError as error:
                raise RunError(str(error)) from None
            self._knows_outputs = True
        return self._shapes[index]

    def _output_shapes(self) -> list[Any]:
        inputs, outputs = list(self.model.inputs.values()), self.model.outputs.values()
        if all(spec.is_static for spec in inputs):
            return [spec.shape for spec in outputs]
        shapes = [self._shapes[at] for at in self.inputs]
        shapes += [x.shape for x in self._state.subgraph.inputs[len(shapes) :]]
        forms = [Form(shape, spec.dtype) for shape, spec in zip(shapes, inputs, strict=True)]
        terms = self.model._source.build([Term(placeholder(form)) for form in forms])
        return [term.value.shape for term in terms]


def _suits(shape: Shape, tensor: Tensor) -> bool:
    pairs = zip(shape, tensor.signature, strict=False)
    return len(shape) == len(tensor.signature) and all(fixed in (size, -1) for size, fixed in pairs)
