"""A graph run in NumPy, with no pass applied: the answer that every device is held to."""

import time
from collections.abc import Sequence

import numpy as np

from tilework.core.errors import DeviceError
from tilework.core.symbols import has_open_sizes, map_sizes
from tilework.core.types import Array, quietly
from tilework.graph.evaluate import Evaluation, evaluate
from tilework.graph.graph import Graph
from tilework.graph.specialization import at_sizes
from tilework.graph.value import Value, ancestry
from tilework.runtime.devices import REFERENCE
from tilework.runtime.reports import StepProfile
from tilework.runtime.resident import Data, Resident, form_of, on_host


class ReferencePlan:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._open = [node for node in graph.nodes() if has_open_sizes(node.op)]
        needed = set(ancestry(graph.outputs, lambda value: value.is_constant))
        #: The positions of the inputs that it needs.
        self.read = [index for index, value in enumerate(graph.inputs) if value in needed]
        # A decoder has dozens of inputs, and a question reads one.
        self._needed = [graph.inputs[index] for index in self.read]
        self._evaluation: Evaluation | None = None

    def run(
        self, inputs: Sequence[Data], sizes: Sequence[int], resident: bool, **_: object
    ) -> list[Data]:
        ops = {node: map_sizes(node.op, at_sizes(sizes)) for node in self._open}
        feeds = self._feeds(inputs)
        evaluation = self._evaluation or Evaluation(self.graph.outputs, feeds)
        try:
            results = [np.array(x, order="C") for x in quietly(evaluation, feeds, ops)]
        except MemoryError as error:
            raise DeviceError(f"the host is out of memory: {error}") from None
        # The first run has left memos of constants, which shorten the order.
        self._evaluation = self._evaluation or Evaluation(self.graph.outputs, feeds)
        if not resident:
            return list(results)
        return [Resident(REFERENCE, form_of(result), result) for result in results]

    def reads_input(self, position: int) -> bool:
        return position in self.read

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
        return {x: on_host(inputs[i]) for x, i in zip(self._needed, self.read, strict=True)}
