"""A graph run in NumPy, with no pass applied: the answer that every device is held to."""

import time
from collections.abc import Sequence

import numpy as np

from tilework.core.errors import DeviceError
from tilework.core.types import Array
from tilework.graph.evaluate import evaluate
from tilework.graph.graph import Graph
from tilework.graph.value import Value, ancestry
from tilework.runtime.devices import REFERENCE
from tilework.runtime.reports import StepProfile
from tilework.runtime.resident import Data, Resident, on_host


class ReferencePlan:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        needed = set(ancestry(graph.outputs, lambda value: value.is_constant))
        self._read = [(i, value) for i, value in enumerate(graph.inputs) if value in needed]

    def run(self, inputs: Sequence[Data], resident: bool) -> list[Data]:
        feeds = self._feeds(inputs)
        try:
            results = [np.array(x, order="C") for x in evaluate(self.graph.outputs, feeds)]
        except MemoryError as error:
            raise DeviceError(f"the host is out of memory: {error}") from None
        if not resident:
            return list(results)
        forms = (output.form for output in self.graph.outputs)
        return [Resident(REFERENCE, *pair) for pair in zip(forms, results, strict=True)]

    def profile(self, inputs: Sequence[Data]) -> list[StepProfile]:
        feeds = self._feeds(inputs)
        rows = []
        for node in self.graph.nodes():
            start = time.perf_counter()
            (feeds[node],) = evaluate([node], feeds)
            seconds = time.perf_counter() - start
            moved = sum(value.form.nbytes for value in (node, *node.inputs))
            rows.append(StepProfile(node.layers, node.op.name, REFERENCE.id, seconds, moved, 0))
        return rows

    def _feeds(self, inputs: Sequence[Data]) -> dict[Value, Array]:
        return {value: on_host(inputs[index]) for index, value in self._read}
