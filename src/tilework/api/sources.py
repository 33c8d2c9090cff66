"""What a model is made from: a file or a Python function. Both pickle without their graphs."""

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextvars import copy_context
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from tilework.api.capture.arrays import Layout
from tilework.api.capture.operands import Operand, Operands
from tilework.api.capture.snapshot import Detached, Snapshot
from tilework.api.inference import Trial, output_specs, trace_trials
from tilework.api.runner import output_names
from tilework.api.tracing import Term, Tracer, current_tracer
from tilework.core.errors import InputError, ModelError
from tilework.core.spec import Spec
from tilework.graph.blueprint import Blueprint
from tilework.graph.graph import Graph
from tilework.graph.state import TracedState, Variable, uses
from tilework.graph.value import apply, layer
from tilework.importers import ModelFile
from tilework.importers.stored import OpenFile
from tilework.importers.view import WHOLE, View
from tilework.runtime.storage.entries import Storage

Specs = dict[str, Spec]


class ModelSource(ABC):
    #: Whether sizes of one name must be equal. Exporters give one name to sizes that differ.
    names_bind = True

    def __init__(self) -> None:
        self._met: dict[Variable, None] = {}

    def build(self, inputs: Sequence[Term]) -> list[Term]:
        before = len(uses())
        outputs = self._build(inputs)
        self._met.update(dict.fromkeys(uses()[before:]))
        return outputs

    def variables(self) -> list[Variable]:
        """Those that its trials and traces have met so far."""
        return list(self._met)

    def without_state(self) -> "ModelSource":
        """For a copy of the model. A function's copy names the same models, with their state."""
        return self

    def storage(self) -> Storage | None:
        """A function has none, since nothing short of tracing it tells what it computes."""
        return None

    def metadata(self) -> dict[str, str]:
        return {}

    def signatures(self) -> dict[str, dict[str, list[str]]]:
        return {}

    def overriding(self, names: Collection[str]) -> "ModelSource | None":
        """A source that also takes those of `names` that the file has defaults for, if any."""
        return None

    @abstractmethod
    def specs(self) -> tuple[Specs, Specs] | None:
        """Those of the inputs and the outputs, or `None` if any inputs will do."""

    @abstractmethod
    def input_names(self, count: int) -> list[str]:
        """The names that a call with `count` inputs must have."""

    @abstractmethod
    def _build(self, inputs: Sequence[Term]) -> list[Term]: ...


class _Traced(ModelSource):
    names_bind = False
    _blueprint: Blueprint

    def specs(self) -> tuple[Specs, Specs]:
        return self._blueprint.inputs, self._blueprint.outputs

    def input_names(self, count: int) -> list[str]:
        return list(self._blueprint.inputs)

    def _build(self, inputs: Sequence[Term]) -> list[Term]:
        blueprint = self._blueprint
        values = (term.value for term in inputs)
        outputs = blueprint.trace(dict(zip(blueprint.inputs, values, strict=True)))
        return [Term(outputs[name], spec.quant) for name, spec in blueprint.outputs.items()]


class _Overriding(_Traced):
    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        self._blueprint = blueprint
        self._met.update(dict.fromkeys(blueprint.variables))


class FileSource(_Traced):
    def __init__(
        self,
        file: ModelFile,
        stateful: bool | None = None,
        digest: bytes | None = None,
        view: View = WHOLE,
    ) -> None:
        """An unpickled source has the `digest` that its external data must have."""
        super().__init__()
        self._file, self._stateful, self._digest = file, stateful, digest
        self._view = view
        self._opened: dict[None, OpenFile] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        digest = self._digest or self._open.contents.external_digest()
        return FileSource, (self._file, self._stateful, digest, self._view)

    def without_state(self) -> ModelSource:
        variables = [*self._blueprint.variables, *self.variables()]
        return copy.copy(self) if any(x.owner for x in variables) else self

    def storage(self) -> Storage | None:
        return self._open.storage()

    def metadata(self) -> dict[str, str]:
        return self._file.metadata()

    def signatures(self) -> dict[str, dict[str, list[str]]]:
        return self._file.signatures()

    def overriding(self, names: Collection[str]) -> ModelSource | None:
        blueprint = self._blueprint
        fed = {name: spec for name, spec in blueprint.defaults.items() if name in names}
        inputs = blueprint.inputs | fed
        return _Overriding(replace(blueprint, inputs=inputs, defaults={})) if fed else None

    @cached_property
    def _open(self) -> OpenFile:
        file = OpenFile(self._file, self._stateful, self._view)
        if self._digest is not None and file.contents.external_digest() != self._digest:
            raise ModelError(
                f"the external data of {self._file.name} have changed since it was loaded"
            )
        # Threads that open it together must come to share one state.
        file = self._opened.setdefault(None, file)
        self._met.update(dict.fromkeys(file.blueprint.variables))
        return file

    @cached_property
    def _blueprint(self) -> Blueprint:  # type: ignore[override]
        return self._open.blueprint


class FunctionSource(ModelSource):
    def __init__(
        self, fn: Callable[..., Any], specs: Sequence[Spec], snapshot: Detached | None = None
    ) -> None:
        if not callable(fn):
            raise InputError(f"fn must be a function, not {fn!r}")
        if not all(isinstance(spec, Spec) for spec in specs):
            raise InputError(f"specs must each be a tw.Spec, not {specs!r}")
        super().__init__()
        self._fn = fn
        self._given = specs
        self._signature = _signature_of(fn)
        self._names: dict[int, list[str]] = {}
        self._snapshot: Snapshot | Detached | None = snapshot
        self._operands: dict[Layout, Operand] = {}
        # Specs that leave nothing open need only one run of the function.
        self._only_trace: Trial | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        snapshot = self._snapshot
        detached = snapshot.detached() if isinstance(snapshot, Snapshot) else snapshot
        return FunctionSource, (self._fn, self._given, detached)

    def specs(self) -> tuple[Specs, Specs] | None:
        return self.inferred if self._given else None

    @cached_property
    def inferred(self) -> tuple[Specs, Specs]:
        """The specs as given, and those of the outputs."""
        return copy_context().run(self._infer)

    def _infer(self) -> tuple[Specs, Specs]:
        inputs = dict(zip(self.input_names(0), self._given, strict=True))
        met = TracedState()
        with met.active():
            trials = trace_trials(self._trace, self._given)
        self._met.update(dict.fromkeys(met.values))
        if not trials[0].sizes and not met.values:
            self._only_trace = trials[0]
        outputs = output_specs(trials)
        return inputs, dict(zip(output_names(len(outputs)), outputs, strict=True))

    def input_names(self, count: int) -> list[str]:
        count = len(self._given) or count
        if count not in self._names:
            self._names[count] = self._parameter_names(count)
        return self._names[count]

    def _build(self, inputs: Sequence[Term]) -> list[Term]:
        if self._only_trace is not None:
            return _substitute(self._only_trace, inputs)
        # Within another trace the function may close over that one's tensors.
        return self._trace(inputs, current_tracer.get())

    def _trace(self, inputs: Sequence[Term], tracer: Tracer | None = None) -> list[Term]:
        """Only a trace that succeeds changes what the next one starts from."""
        tracer, snapshot = tracer or Tracer(), self._snapshot or Snapshot([])
        if isinstance(snapshot, Detached):
            snapshot = snapshot.attach(self._fn)
        restored = snapshot.restore(self._fn)
        operands = Operands(self._operands, restored.unchanged)
        try:
            outputs = operands.during(partial(tracer.run, restored.fn, inputs))
        except LookupError as error:
            if restored.fn is self._fn:
                raise
            # It may look an object up by its `id`, or in a library's table, which no copy passes.
            # If the fault is the function's own, this raises it.
            operands.during(partial(tracer.run, self._fn, inputs))
            raise InputError(
                "an array that fn names has changed since its first trace, and a lookup fails in "
                "the copy of fn that has the old values. Leave the array alone, or compile again"
            ) from error
        self._snapshot, self._operands = restored.conclude(operands.nbytes), operands.after()
        return outputs

    def _parameter_names(self, count: int) -> list[str]:
        try:
            bound = self._signature.bind(*range(count))
        except TypeError as error:
            parameters = list(self._signature.parameters)
            raise InputError(f"expected the inputs {parameters}, not {count}: {error}") from None
        names = []
        for name, position in bound.arguments.items():
            gathers = isinstance(position, tuple)
            names += [f"{name}_{index}" for index in range(len(position))] if gathers else [name]
        return names


def _signature_of(fn: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(fn)
    except ValueError:  # Some callables written in C do not declare their parameters.
        return inspect.signature(lambda *input: None)


def _substitute(trial: Trial, inputs: Sequence[Term]) -> list[Term]:
    """The graph of a trial, built again on other inputs of the same forms."""
    new = {old.value: term.value for old, term in zip(trial.inputs, inputs, strict=True)}
    for node in Graph(tuple(new), tuple(term.value for term in trial.outputs)).nodes():
        with layer(*node.layers):
            new[node] = apply(node.op, *(new.get(source, source) for source in node.inputs))
    return [Term(new.get(value, value), quant) for value, quant in trial.outputs]
