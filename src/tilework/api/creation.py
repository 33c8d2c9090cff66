"""Devices, and putting tensors on them."""

from collections.abc import Sequence

from numpy.typing import DTypeLike

from tilework.api.arguments import integers
from tilework.api.dispatch import call_many
from tilework.api.quantization import encode_scalar, spec_of
from tilework.api.runner import common_device, data_of, quant_of
from tilework.api.tensors import Tensor, TensorLike
from tilework.api.tracing import Term, current_tracer
from tilework.backends.device import Device
from tilework.core.spec import Quant, Spec
from tilework.core.types import Shape
from tilework.graph import build as g
from tilework.runtime.devices import select_device
from tilework.runtime.resident import Resident, form_of, on_host


def devices() -> list[Device]:
    """The usable devices, best first."""
    from tilework.backends import discovery

    return list(discovery.devices())


def tensor(
    array: TensorLike, *, device: Device | str | None = None, quant: Quant | None = None
) -> Tensor:
    """A copy of `array` on a device. With `quant`, `array` holds the integer codes.

    Given a tensor, it moves that to another device or gives its codes another meaning.
    """
    quant = quant_of(array) if quant is None else quant
    tracer = current_tracer.get()
    if tracer is not None:
        value = tracer.term(array, "array").value
        return tracer.tensor(Term(value, spec_of(*value.form, quant).quant))
    place = select_device(common_device({"array": array}) if device is None else device)
    data = data_of(array, "array")
    if quant is not None:
        Spec(*form_of(data), quant)
    if isinstance(data, Resident) and place is data.device:
        return Tensor(data, quant)
    return Tensor(Resident.upload(on_host(data), place), quant)


def full(
    shape: int | Sequence[int],
    value: float,
    dtype: DTypeLike,
    *,
    device: Device | str | None = None,
    quant: Quant | None = None,
) -> Tensor:
    """A tensor filled with the real number `value`, which must fit the type."""
    sizes = integers(shape, "shape")
    element = encode_scalar(value, Spec(sizes, dtype, quant).dtype, quant, len(sizes), "value")
    place = None if current_tracer.get() else select_device(device)
    return call_many("full", _full, {"value": element}, {"shape": sizes, "quant": quant}, place)[0]


def _full(element: Term, *, shape: Shape, quant: Quant | None) -> Term:
    return Term(g.broadcast_to(element.value, shape), quant)
