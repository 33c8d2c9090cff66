"""Between tensors and the runtime: models and single operators both run through here."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tilework.api.state import Changes, MoreVariablesError, Result, Variables
from tilework.api.tensors import Tensor, TensorLike
from tilework.api.tracing import Build, Term
from tilework.backends.device import Device
from tilework.core.errors import InputError
from tilework.core.spec import Form, Quant
from tilework.core.types import is_plain, plain_array, taken_type
from tilework.graph.state import Variable
from tilework.graph.value import Value
from tilework.runtime.executor import Executor
from tilework.runtime.repeats import Repeat
from tilework.runtime.resident import Data, Resident, check_size
from tilework.runtime.storage.entries import Storage

Quants = tuple[Quant | None, ...]

_SURELY_FITS = 1 << 27


class Output(NamedTuple):
    """The name that the executor knows a result by."""

    position: int
    quant: Quant | None


Outputs = dict[Any, Data]


class Runner:
    """An executor for inputs quantized in one way. It knows how the outputs are quantized."""

    def __init__(
        self,
        build: Build,
        quants: Quants,
        device: Device,
        precision: str,
        *,
        is_eager: bool = False,
        variables: Iterable[Variable] = (),
        storage: Storage | None = None,
    ) -> None:
        self._variables = Variables(variables, device)
        # The trace does not refer to the runner, so dropping a runner frees its memory at once.
        trace = partial(_trace, build, quants, self._variables)
        self._executor = Executor(trace, device, precision, is_eager=is_eager, storage=storage)
        self._guard = device.guard

    @property
    def executor(self) -> Executor:
        if self._guard and self._guard.inherited:
            # The device refuses a forked child. It must do so before the child waits for a lock
            # that one of its parent's threads held.
            self._guard.enter()
        return self._executor

    def run(self, inputs: Mapping[str, Data], resident: bool, changes: Changes) -> Outputs:
        executor = self.executor
        if not self._variables:
            try:
                return executor.run(inputs, resident=resident)
            except MoreVariablesError:
                pass
        # State that a half's overflow had spoiled would spoil every later call.
        run = partial(executor.run, resident=resident, waits=True)
        return self._variables.advance(run, inputs, changes)

    def repeat_for(self, inputs: Mapping[str, Data]) -> Repeat | None:
        """After a call on these arrays: the short path for more like it."""
        return None if self._variables else self._executor.repeat_for(inputs, resident=False)

    def tensors(self, inputs: Mapping[str, Data]) -> list[Tensor]:
        return as_tensors(self.run(inputs, resident=True, changes=[]))

    def inspect(
        self, method: Callable[[Executor, dict[str, Data]], Result], inputs: Mapping[str, Data]
    ) -> Result:
        """Applies a method of the executor to the next call, which leaves the state as it is."""
        return self._variables.peek(partial(method, self.executor), inputs)

    def prepare(self, forms: Mapping[str, Form]) -> None:
        self._variables.prepare(self.executor.prepare, forms)


def as_tensors(outputs: Outputs) -> list[Tensor]:
    return [Tensor(data, name.quant) for name, data in outputs.items()]  # type: ignore[arg-type]


def data_of(operand: TensorLike, argument: str) -> Data:
    """What the runtime takes for a tensor or an array."""
    if isinstance(operand, np.ndarray) and operand.nbytes > _SURELY_FITS:
        # A broadcast view costs nothing until it is copied.
        check_size(Form(operand.shape, taken_type(operand, argument)))
    if not isinstance(operand, Tensor):
        return plain_array(operand, argument)
    if isinstance(operand._data, Resident):
        return operand._data
    if operand._tracer is not None:
        raise InputError(f"{argument} is a traced tensor, and has no value outside its function")
    return operand.numpy()


def ready_data(operand: object, device: Device) -> Data | None:
    """What `data_of` gives, if that takes no conversion and no further check."""
    if type(operand) is Tensor:
        data = operand._data
        return data if isinstance(data, Resident) and data.device is device else None
    return operand if is_plain(operand) and operand.nbytes <= _SURELY_FITS else None


def quant_of(operand: TensorLike) -> Quant | None:
    return operand.quant if isinstance(operand, Tensor) else None


def common_device(inputs: Mapping[str, TensorLike], device: Device | None = None) -> Device | None:
    """The device that all resident inputs are on, which must be `device` if one is given."""
    for name, operand in inputs.items():
        if isinstance(operand, Tensor) and isinstance(data := operand._data, Resident):
            if device is not None and data.device is not device:
                raise InputError(
                    f"{name} is on the device {data.device.id}, but {device.id} was expected: "
                    "move it with tw.tensor(x, device=...)"
                )
            device = data.device
    return device


def output_names(count: int) -> list[str]:
    return [f"output_{index}" for index in range(count)]


def _trace(
    build: Build,
    quants: Quants,
    variables: Variables,
    inputs: Mapping[str, Value],
) -> dict[Hashable, Value]:
    values: Sequence[Value] = list(inputs.values())
    values, hidden = values[: len(quants)], values[len(quants) :]
    terms = [Term(*pair) for pair in zip(values, quants, strict=True)]
    outputs, kept = variables.trace(build, terms, hidden)
    results = [*outputs, *map(Term, kept)]
    return {Output(position, term.quant): term.value for position, term in enumerate(results)}
