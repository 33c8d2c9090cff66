"""All that touches a driver. It runs in a process of its own, which a driver may crash or hang.

It gives its findings as they come, each a line of JSON with a kind and a content.
"""

import json
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from tilework.api.making import compile
from tilework.backends import discovery
from tilework.backends.device import Device, Driver
from tilework.backends.process import private_output
from tilework.cli.devices import facts_of
from tilework.cli.report.networks import Network, networks
from tilework.runtime.devices import REFERENCE, select_device

#: Those of a whole model.
TOLERANCES = {"fp32": 1e-4, "fp16": 2e-2, "int8": 0}
_TIMED_SECONDS, _LEAST_RUNS = 0.3, 3

Finding = tuple[str, Any]


def least_seconds(call: Callable[[], object]) -> float:
    """Of several calls: other work on the machine can only add to a time."""
    stamps = [time.perf_counter()]
    while len(stamps) <= _LEAST_RUNS or stamps[-1] < stamps[0] + _TIMED_SECONDS:
        call()
        stamps.append(time.perf_counter())
    return float(np.diff(stamps).min())


def listing(backend: str) -> Iterator[Finding]:
    yield from (("found", _named(driver)) for driver in discovery.devices([backend]))
    yield from (("problem", text) for text in discovery.problems([backend]).values())


def examination(wanted: str) -> Iterator[Finding]:
    device = select_device(wanted)
    yield "device", _named(device)
    if isinstance(device, Driver):
        yield "facts", facts_of(device)
    for network in networks():
        for precision in ["fp32", "fp16"] + ["int8"] * bool(network.quantized):
            yield "start", {"network": network.name, "precision": precision}
            try:
                outcome = _checked(device, network, precision)
            except Exception as error:  # The other networks may still tell something.
                outcome = {"failure": _described(error)}
            yield "outcome", outcome


def _checked(device: Device, network: Network, precision: str) -> dict[str, Any]:
    function, storage, x = network.function, precision, network.x
    if network.quantized and precision == "int8":
        function, storage = network.quantized, "fp32"
    want = compile(function, device=REFERENCE)(x).astype(np.float64)
    start = time.perf_counter()
    with compile(function, device=device, precision=storage) as model:
        results = [model(x)]
        outcome: dict[str, Any] = {"first": time.perf_counter() - start}
        outcome["seconds"] = least_seconds(partial(model, x))
        # A replay takes other paths through a driver than a first run does.
        results.append(model(x))
        error = np.max([np.linalg.norm(got - want) / np.linalg.norm(want) for got in results])
        outcome["error"] = float(error)
        if not error <= TOLERANCES[precision]:
            steps = model.verify(dict.fromkeys(model.inputs, x)).steps
            culprit = next((f", first in {step.kernel}" for step in steps if not step.ok), "")
            outcome["failure"] = f"The result differs from the reference{culprit}."
    return outcome


def _named(device: Device) -> dict[str, str]:
    return {"id": device.id, "name": device.name, "kind": device.kind}


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def serve(task: str, argument: str) -> None:
    with private_output() as replies:

        def send(finding: Finding) -> None:
            replies.write(f"{json.dumps(finding)}\n".encode())
            replies.flush()

        try:
            for finding in {"list": listing, "examine": examination}[task](argument):
                send(finding)
        except Exception as error:
            send(("failure", _described(error)))


if __name__ == "__main__":
    serve(*sys.argv[1:])
