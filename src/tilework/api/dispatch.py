"""One way to apply an operator: it joins the graph being traced, or runs as a cached plan."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from tilework.api.runner import Quants, Runner, common_device, data_of, quant_of
from tilework.api.tensors import Tensor, TensorLike, as_doubles
from tilework.api.tracing import Term, current_tracer
from tilework.backends.device import Device
from tilework.core.errors import InputError
from tilework.core.spec import Quant
from tilework.core.types import FLOAT64
from tilework.graph.value import Value, layer
from tilework.runtime.devices import select_device

#: Takes a term for each operand and then the options, and gives one result or a list of them.
Builder = Callable[..., Value | Term | list[Term]]

_CACHED_OPERATORS = 256
_PLAIN_OPTIONS = (int, float, str, type(None), np.generic, np.dtype, type, Quant, type(...))


def call(name: str, builder: Builder, operands: Mapping[str, TensorLike], **options: Any) -> Tensor:
    """`builder(*operands, **options)`. New options cost a plan; new operand values do not."""
    return call_many(name, builder, operands, options)[0]


def call_many(
    name: str,
    builder: Builder,
    operands: Mapping[str, TensorLike],
    options: Mapping[str, Any],
    device: Device | None = None,
) -> list[Tensor]:
    """As `call`, for any number of results. `device` places an operator without tensors."""
    frozen = tuple([(key, _freeze(value, key)) for key, value in options.items()])
    for operand in operands.values():
        if type(operand) is Tensor and operand.dtype == FLOAT64:
            operands = {argument: as_doubles(x) for argument, x in operands.items()}
            break
    tracer = current_tracer.get()
    if tracer is not None:
        terms = [tracer.term(operand, argument) for argument, operand in operands.items()]
        results = _build(tracer.layer_name(name), builder, frozen, terms)
        return [tracer.tensor(term) for term in results]
    device = common_device(operands, device) or select_device()
    inputs = {argument: data_of(x, argument) for argument, x in operands.items()}
    quants = tuple(map(quant_of, operands.values()))
    return _runner(name, builder, frozen, quants, device).tensors(inputs)


@functools.lru_cache(_CACHED_OPERATORS)
def _runner(name: str, builder: Builder, frozen: Any, quants: Quants, device: Device) -> Runner:
    return Runner(
        functools.partial(_build, name, builder, frozen), quants, device, "fp32", is_eager=True
    )


def _build(name: str, builder: Builder, frozen: Any, terms: Sequence[Term]) -> list[Term]:
    with layer(name):
        result = builder(*terms, **{key: _thaw(value) for key, value in frozen})
    if isinstance(result, Value):
        return [Term(result)]
    return [result] if isinstance(result, Term) else result


def _freeze(option: Any, argument: str) -> Hashable:
    """A key that tells 1 from 1.0 and True, and that later changes to a list cannot reach."""
    if isinstance(option, _PLAIN_OPTIONS):
        return type(option), option
    if isinstance(option, tuple | list | range):
        return tuple, tuple([_freeze(item, argument) for item in option])
    if isinstance(option, slice):
        return slice, _freeze((option.start, option.stop, option.step), argument)
    if isinstance(option, np.ndarray):
        return _freeze(option.tolist(), argument)
    raise InputError(f"{argument} cannot be {option!r}")


def _thaw(frozen: Any) -> Any:
    kind, content = frozen
    if kind is tuple:
        return tuple(map(_thaw, content))
    return slice(*_thaw(content)) if kind is slice else content
