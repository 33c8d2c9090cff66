"""A network or a function, planned for one device."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import astuple
from itertools import repeat
from numbers import Real
from typing import Any

from tilework.api.capture.snapshot import HasWeights
from tilework.api.runner import (
    Quants,
    Runner,
    as_tensors,
    common_device,
    data_of,
    output_names,
    ready_data,
)
from tilework.api.signature import ShapeRanges, as_input, check_inputs, check_names, forms_in
from tilework.api.sources import ModelSource, Specs
from tilework.api.state import Changes, clear, owners, take_back
from tilework.api.tensors import Tensor, TensorLike
from tilework.api.tracing import Term, Tracer, current_tracer
from tilework.backends.device import Device, R
from tilework.core.counters import Counters
from tilework.core.errors import InputError
from tilework.core.precision import check_precision
from tilework.core.spec import Form, Spec
from tilework.core.types import FLOAT32
from tilework.graph.state import write
from tilework.graph.value import constant
from tilework.runtime.devices import select_device
from tilework.runtime.executor import MODES, Executor
from tilework.runtime.repeats import Repeat
from tilework.runtime.reports import MemoryUse, Stats, StepProfile, Tuning, Verification
from tilework.runtime.resident import Data, form_of
from tilework.runtime.submissions import Submissions
from tilework.runtime.tuning import Progress

Inputs = Mapping[str, TensorLike]

_QUANTIZATIONS = 16


class Model(HasWeights):
    """Made by `tw.load` and `tw.compile`. Many threads may share one."""

    def __init__(self, source: ModelSource, device: Device | str | None, precision: str) -> None:
        check_precision(precision)
        self.precision = precision
        self._source = source
        self._wanted = device
        self._runners: dict[Quants, Runner] = {}
        self._overriding: dict[frozenset[str], Model] = {}
        self._counters = Counters()
        self._submissions = Submissions()
        self._checked: tuple[Any, ...] | None = None
        self._latest: tuple[Any, ...] = ((), (), (), (), ())
        #: The latest call, if it was on arrays. One like it needs no further checks.
        self._repeat: Repeat | None = None

    @functools.cached_property
    def device(self) -> Device:
        return select_device(self._wanted)

    @property
    def inputs(self) -> Specs:
        """What `run` takes, in order. Without specs: what the latest call was given."""
        return dict(self._specs()[0])

    @property
    def outputs(self) -> Specs:
        """What `run` gives, in order. Without specs: what the latest call gave."""
        return dict(self._specs()[1])

    @functools.cached_property
    def metadata(self) -> dict[str, str]:
        """The file's own metadata."""
        return self._source.metadata()

    @property
    def signatures(self) -> dict[str, dict[str, list[str]]]:
        """A TFLite file's signatures by name, each with the names of its inputs and outputs."""
        return self._source.signatures()

    def run(self, inputs: Inputs) -> dict[str, Any]:
        """Outputs by name: NumPy arrays, or tensors if some input is a `Tensor`."""
        repeat = self._repeat
        if repeat and type(inputs) is dict and len(inputs) == len(repeat.inputs):
            made = self._repeated([*map(inputs.get, repeat.inputs)], repeat)
            if made:
                return self._named(made)
        changes: Changes = []
        try:
            model = self._taking(inputs)
            return model._named(model._run(model._ordered(inputs), changes))
        except BaseException:
            take_back(changes)
            raise

    def submit(self, inputs: Inputs, *, copy: bool = True) -> Future[dict[str, Any]]:
        """Starts `run` in the background, after earlier calls.

        The arrays may be reused at once. Without `copy`, they must not change until the call ends.
        """
        if current_tracer.get() is not None:
            traced: Future[dict[str, Any]] = Future()
            traced.set_result(self.run(inputs))
            return traced
        if (model := self._taking(inputs)) is not self:
            return model.submit(inputs, copy=copy)
        ordered = self._ordered(inputs)
        runner, data, quants = self._admit(ordered)
        resident = _has_tensors(ordered)

        def call(copies: dict[str, Data]) -> dict[str, Any]:
            return self._named(self._results(runner, copies, quants, resident, []))

        return self._submissions.add(call, data, self.device, waits=not resident, copies=copy)

    def __call__(self, *arrays: TensorLike) -> Any:
        """`run` with the inputs in order. Gives one result, or a tuple of several."""
        if (repeat := self._repeat) and (made := self._repeated(arrays, repeat)):
            return made[0] if len(made) == 1 else tuple(made)
        names = self._source.input_names(len(arrays))
        if len(arrays) != len(names):
            raise InputError(f"expected {len(names)} inputs, {names}, not {len(arrays)}")
        changes: Changes = []
        try:
            results = self._run(dict(zip(names, arrays, strict=True)), changes)
            return results[0] if len(results) == 1 else tuple(results)
        except BaseException:
            take_back(changes)
            raise

    def prepare(self, shapes: ShapeRanges) -> None:
        """Compiles ahead for inputs of these shapes, as in `{"ids": (1, range(1, 257))}`."""
        specs = self._specs_to_prepare(shapes)
        quants = tuple(spec.quant for spec in specs.values())
        runner, declared = self._runner(quants), self._source.specs()
        refusal, prepared = None, False
        for forms in forms_in(shapes, specs, self._source.names_bind):
            if declared:
                check_inputs(specs, forms.values(), quants, self._source.names_bind)
            try:
                self._counters.during(runner.prepare, forms)
                prepared = True
            except InputError as error:
                # A range may well include sizes that the model cannot take.
                refusal = error
        if refusal and not prepared:
            raise refusal

    def tune(
        self,
        inputs: Inputs,
        *,
        mode: str = "normal",
        budget: float | None = None,
        progress: Progress | None = None,
    ) -> Tuning:
        """Searches, checks and stores the fastest kernels, for at most `budget` seconds.

        `progress` is called with the share of the search that is done.
        """
        if mode not in MODES:
            raise InputError(f"mode must be one of {MODES}, not {mode!r}")
        if budget is not None and not (isinstance(budget, Real) and 0 <= budget <= math.inf):
            raise InputError(f"budget must be a number of seconds, not {budget!r}")
        return self._inspect(lambda executor, x: executor.tune(x, mode, budget, progress), inputs)

    def profile(self, inputs: Inputs) -> list[StepProfile]:
        """A row for each step of the plan, with the time that it took."""
        return self._inspect(Executor.profile, inputs)

    def verify(self, inputs: Inputs) -> Verification:
        """Compares every step with the NumPy reference."""
        return self._inspect(Executor.verify, inputs)

    def memory(self, inputs: Inputs) -> MemoryUse:
        """The device memory that the plan for these inputs holds."""
        return self._inspect(Executor.memory, inputs)

    def stats(self) -> Stats:
        """Totals since the model was loaded: `plans`, `compiles`, `launches` and `waits`."""
        return Stats(*astuple(self._counters))

    def reset(self) -> None:
        """Clears the state that the model keeps between calls, and that of the models it calls."""
        if current_tracer.get() is None:
            self._submissions.finish()
            clear(owners(self._source.variables()))
            return
        states = owners(self._source.variables())
        # Within a compiled function it is a part of every call.
        for variable in (x for state in states for x in list(state.variables.values())):
            write(variable, constant(variable.start))

    def close(self) -> None:
        """Frees device memory. Results and state stay valid, and a later call plans again."""
        self._submissions.close()
        for model in (self, *self._overriding.values()):
            model._repeat = None
            for runner in list(model._runners.values()):
                runner.executor.close()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __copy__(self) -> Model:
        return Model(self._source.without_state(), self._wanted, self.precision)

    def __reduce__(self) -> tuple[Any, ...]:
        device = self._wanted.id if isinstance(self._wanted, Device) else self._wanted
        return Model, (self._source, device, self.precision)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{name!r}: {spec}" for name, spec in specs.items())
            for specs in self._specs()
        )
        return f"<Model ({inputs}) -> ({outputs})>"

    def _preload(self) -> None:
        quants = tuple(spec.quant for spec in self.inputs.values())
        self._counters.during(self._runner(quants).executor.preload)

    def _taking(self, inputs: Inputs) -> Model:
        """This model, or one with plans of its own for inputs that override the file's defaults."""
        specs = self._source.specs()
        if not (specs and isinstance(inputs, Mapping) and len(inputs) > len(specs[0])):
            return self
        names = frozenset(inputs)
        if names not in self._overriding:
            if (source := self._source.overriding(names)) is None:
                return self
            check_names(inputs, source.input_names(len(inputs)))
            model = Model(source, self.device, self.precision)
            model._counters, model._submissions = self._counters, self._submissions
            self._overriding.setdefault(names, model)
        return self._overriding[names]

    def _ordered(self, inputs: Inputs) -> dict[str, TensorLike]:
        if not isinstance(inputs, Mapping):
            raise InputError(f"expected a dict of inputs by name, not {type(inputs).__name__}")
        names = self._source.input_names(len(inputs))
        if list(inputs) != names:
            check_names(inputs, names)
        return {name: inputs[name] for name in names}

    def _repeated(self, arrays: Sequence[Any], repeat: Repeat) -> Sequence[Any] | None:
        if self._submissions.pending or current_tracer.get() or not repeat.takes(arrays):
            return None
        return self._counters.during(repeat.run, arrays, False)

    def _run(self, inputs: dict[str, TensorLike], changes: Changes) -> Sequence[Any]:
        tracer = current_tracer.get()
        if tracer is not None:
            return self._join(tracer, inputs)
        runner, data, quants = self._admit(inputs)
        if self._submissions.pending:
            self._submissions.finish()
        return self._results(runner, data, quants, _has_tensors(inputs), changes)

    def _results(
        self,
        runner: Runner,
        data: dict[str, Data],
        quants: Quants,
        resident: bool,
        changes: Changes,
    ) -> Sequence[Any]:
        self._repeat = None
        outputs = self._counters.during(runner.run, data, resident, changes)
        results: Sequence[Any] = as_tensors(outputs) if resident else list(outputs.values())
        if self._source.specs() is None:
            given, made = map(form_of, data.values()), map(form_of, outputs.values())
            self._latest = [*data], [*given], quants, [*made], [*outputs]
        self._repeat = None if resident else runner.repeat_for(data)
        return results

    def _named(self, results: Sequence[Any]) -> dict[str, Any]:
        specs = self._source.specs()
        # At a size that no trial reached, a function may give another number of results.
        names = specs[1] if specs and len(specs[1]) == len(results) else output_names(len(results))
        return dict(zip(names, results, strict=True))

    def _inspect(self, method: Callable[[Executor, dict[str, Data]], R], inputs: Inputs) -> R:
        model = self._taking(inputs)
        runner, data, _ = model._admit(model._ordered(inputs))
        self._submissions.finish()
        model._repeat = None
        return self._counters.during(runner.inspect, method, data)

    def _join(self, tracer: Tracer, inputs: dict[str, TensorLike]) -> list[Tensor]:
        """Adds the model to the graph of the function that calls it."""
        # That function's plans have their own copy of the weights.
        for runner in list(self._runners.values()):
            runner.executor.unload()
        terms = [tracer.term(item, f"input {name!r}") for name, item in self._typed(inputs).items()]
        values = [term.value for term in terms]
        quants = self._check([value.form for value in values], tuple(term.quant for term in terms))
        outputs = self._source.build([Term(*pair) for pair in zip(values, quants, strict=True)])
        return [tracer.tensor(term) for term in outputs]

    def _admit(self, inputs: dict[str, TensorLike]) -> tuple[Runner, dict[str, Data], Quants]:
        device, specs = self.device, self._source.specs()
        data: dict[str, Any] = {}
        given = []
        for name, x in inputs.items():
            # Most inputs need no conversion, and a decoder has dozens at each call.
            item = ready_data(x, device)
            if item is None or (specs and x.dtype != specs[0][name].dtype):  # type: ignore[union-attr]
                common_device({name: x}, device)
                typed = as_input(x, specs[0][name].dtype, name) if specs else x
                item = data_of(typed, f"input {name!r}")
            data[name] = item
            given.append(x._quant if isinstance(x, Tensor) else None)
        quants = (
            self._check([*map(form_of, data.values())], tuple(given)) if specs else tuple(given)
        )
        return self._runners.get(quants) or self._runner(quants), data, quants

    def _typed(self, inputs: dict[str, TensorLike]) -> dict[str, TensorLike]:
        specs = self._source.specs()
        if specs is None:
            return inputs
        return {name: as_input(item, specs[0][name].dtype, name) for name, item in inputs.items()}

    def _check(self, forms: list[Form], quants: Quants) -> Quants:
        """How the model understands inputs that suit it."""
        specs = self._source.specs()
        if specs is None:
            return quants
        # An open size must not be compared with one of another call.
        if current_tracer.get() is not None:
            check_inputs(specs[0], forms, quants, self._source.names_bind)
        elif self._checked != (forms, quants):
            check_inputs(specs[0], forms, quants, self._source.names_bind)
            self._checked = (forms, quants)
        return tuple([spec.quant for spec in specs[0].values()])

    def _runner(self, quants: Quants) -> Runner:
        runner = self._runners.get(quants)
        if runner is None:
            source = self._source
            known: dict[str, Any] = {"variables": source.variables(), "storage": source.storage()}
            runner = Runner(source.build, quants, self.device, self.precision, **known)
            runner = self._runners.setdefault(quants, runner)
            for oldest in list(self._runners)[:-_QUANTIZATIONS]:
                self._runners.pop(oldest, None)
        return runner

    def _specs(self) -> tuple[Specs, Specs]:
        names, given, quants, made, outputs = self._latest
        return self._source.specs() or (
            _describe(names, given, quants),
            _describe(output_names(len(made)), made, [name.quant for name in outputs]),
        )

    def _specs_to_prepare(self, shapes: ShapeRanges) -> Specs:
        if not isinstance(shapes, Mapping):
            raise InputError(f"expected a dict of shapes by name, not {type(shapes).__name__}")
        known = self.inputs
        if self._source.specs():
            check_names({**known, **shapes}, known)
            return known
        # With no specs to go by, the types are those of the latest call.
        specs = {}
        for name, shape in self._ordered(shapes).items():  # type: ignore[arg-type]
            latest = known.get(name, Spec((), FLOAT32))
            rank = len(shape) if isinstance(shape, Sequence) else 0
            specs[name] = Spec([None] * rank, latest.dtype, latest.quant)
        return specs


def _has_tensors(inputs: Inputs) -> bool:
    return any(map(isinstance, inputs.values(), repeat(Tensor)))


def _describe(names: Sequence[str], forms: Sequence[Any], quants: Sequence[Any]) -> Specs:
    return {
        name: Spec(form[0], form[1], quant)
        for name, form, quant in zip(names, forms, quants, strict=True)
    }
