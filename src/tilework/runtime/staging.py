"""Cuts one trace into stages, at the values that it asks for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import numpy as np

from tilework.core.guards import Guards, Scope
from tilework.core.spec import Form
from tilework.core.symbols import hint, is_open, new_size
from tilework.core.types import Array
from tilework.graph.fused import is_anchor
from tilework.graph.graph import Graph, substitute_all
from tilework.graph.passes.regions import behind_free, is_free
from tilework.graph.shape_arithmetic import MAX_ELEMENTS
from tilework.graph.value import Value, ancestry, placeholder
from tilework.ops.base import Host
from tilework.runtime.executable import Executable
from tilework.runtime.planning import Traced
from tilework.runtime.reference import ReferencePlan
from tilework.runtime.resident import form_of
from tilework.runtime.stages import Call, Stage, Stages, Work

#: Plans a graph at some precision.
Planner = Callable[[Traced, str], Work]


class _Question(NamedTuple):
    value: Value
    stage: Stage
    #: What the trace had assumed when it asked.
    guards: Guards
    answer: Array


class StagedTrace:
    """Answers the questions of one trace, and plans the stages that its call lacks.

    A stage that an earlier trace made serves this one too: its guards hold, so that trace came the
    same way, and numbered the same values alike.
    """

    def __init__(
        self,
        call: Call,
        stages: Stages,
        plan: Planner,
        precision: str,
        open_axes: frozenset[int] | None,
    ) -> None:
        """`precision` is the last stage's. A question is fp32: rounding could change its answer."""
        self._precision, self._open_axes = precision, open_axes
        self._call, self._stages, self._plan = call, stages, plan
        self._scope = Scope()
        sizes = [new_size(self._scope, x, i in (open_axes or ())) for i, x in enumerate(call.sizes)]
        #: Whether it has left some size open.
        self.is_open = any(map(is_open, sizes))
        axes, forms = iter(sizes), map(form_of, call.data)
        self.inputs = tuple(
            placeholder(Form(tuple(next(axes) for _ in shape), dtype)) for shape, dtype in forms
        )
        #: False if a question that was planned again then had another answer.
        self.is_consistent = True
        self._asked: list[_Question] = []
        self._answers: dict[Value, Array | list[int]] = {}
        # Exporters repeat themselves, and each question costs a run: equal values share one.
        self._equal = {value: value for value in self.inputs}
        self._firsts: dict[Hashable, Value] = {}
        self._labels: dict[Value, int] = {}
        self._labelled: list[Value] = []
        #: For each value that has real work behind it, the number of the question that does it.
        self._owners: dict[Value, int] = {}

    def content(self, value: Value) -> Array:
        answer = self._ask(value, as_sizes=False)
        if isinstance(answer, list):
            return np.array(list(map(int, answer)), value.dtype).reshape(value.shape)
        return answer

    def sizes(self, value: Value) -> list[int]:
        answer = self._ask(value, as_sizes=self._open_axes is not None)
        return list(answer) if isinstance(answer, list) else answer.ravel().tolist()

    def conclude(self, outputs: Mapping[Hashable, Value]) -> None:
        graph, takes = self._cut(tuple(outputs.values()), len(self._asked))
        work = self._plan(self._traced(graph, self._scope.guards()), self._precision)
        stage = Stage(work._replace(takes=takes), self._open_axes, names=tuple(outputs))
        self._stages.add(self._call.key, stage)
        self._call.last = stage

    def _ask(self, value: Value, as_sizes: bool) -> Array | list[int]:
        new = self._label(value)
        value, call = self._equal[value], self._call
        if value not in self._answers:
            guards, stage = self._scope.guards(), self._stages.next_for(call)
            if not (stage and stage.names is None and stage.open_axes == self._open_axes):
                stage = Stage(self._question(value, guards), self._open_axes, asks_sizes=as_sizes)
                self._stages.add(call.key, stage)
            if isinstance(stage.work.runner, Executable):
                self._own(new)
            elif any(is_anchor(x) and x.inputs[0].dtype.kind == "f" for x in new):
                # The last stage repeats this work, and must come to the same answer.
                self._precision = "fp32"
            answer = self._answers[value] = call.advance(stage)
            self._asked.append(_Question(value, stage, guards, answer))
            if as_sizes:
                sizes = [new_size(self._scope, size, True) for size in answer.ravel().tolist()]
                self._answers[value] = sizes
                self.is_open |= any(map(is_open, sizes))
        return self._answers[value]

    def _traced(self, graph: Graph, guards: Guards) -> Traced:
        return Traced(graph, guards, self._call.sizes[: len(guards.ranges)])

    def _label(self, value: Value) -> list[Value]:
        """Gives the distinct values behind this one that no earlier question needed."""
        equal, new = self._equal, []
        for node in ancestry([value], lambda x: x in equal or x.is_constant):
            if node not in equal and not node.is_constant:
                recipe = (node.op, *(x.digest or equal[x] for x in node.inputs))
                equal[node] = self._firsts.setdefault(recipe, node)
                if equal[node] is node:
                    self._labels[node] = len(self._labelled)
                    self._labelled.append(node)
                    new.append(node)
        return new

    def _own(self, values: list[Value]) -> None:
        """Element-wise work on the call's inputs is cheaper to repeat than to store."""
        for node in values:
            follows_work = any(self._equal.get(x) in self._owners for x in node.inputs)
            if follows_work or _is_work(node):
                self._owners[node] = len(self._asked)

    def _question(self, value: Value, guards: Guards) -> Work:
        graph, takes = self._cut((value,), len(self._asked))
        sizes = (x.size for x in ancestry(graph.outputs, lambda x: x.is_constant))
        if not graph.nodes() or all(not is_open(x) and x <= MAX_ELEMENTS for x in sizes):
            return Work(guards, ReferencePlan(graph), [], takes)
        return self._plan(self._traced(graph, guards), "fp32")._replace(takes=takes)

    def _cut(self, outputs: tuple[Value, ...], number: int) -> tuple[Graph, tuple[int, ...]]:
        """The graph of a stage, and what it takes from earlier ones, which now give it."""

        def is_carried(node: Value) -> bool:
            owner = self._owners.get(self._equal.get(node, node), number)
            return owner < number and _is_worth_storing(node)

        if not self._owners:
            return Graph(self.inputs, outputs), ()
        edge = filter(is_carried, ancestry(outputs, lambda x: x.is_constant or is_carried(x)))
        labels = {node: self._labels[self._equal[node]] for node in edge}
        taken = {label: placeholder(self._labelled[label].form) for label in labels.values()}
        self._provide([label for label in taken if label not in self._call.carried])
        outputs = substitute_all(outputs, {node: taken[label] for node, label in labels.items()})
        return Graph((*self.inputs, *taken.values()), outputs), tuple(taken)

    def _provide(self, labels: list[int]) -> None:
        """Plans questions again, with these as further results, and runs them."""
        wanted: dict[int, list[int]] = defaultdict(list)
        for label in labels:
            wanted[self._owners[self._labelled[label]]].append(label)
        for number in sorted(wanted):
            value, stage, guards, before = self._asked[number]
            gives = (*stage.work.gives, *wanted[number])
            graph, takes = self._cut((value, *(self._labelled[label] for label in gives)), number)
            work = self._plan(self._traced(graph, guards), "fp32")
            stage.work = work._replace(takes=takes, gives=gives)
            # Fused in another way, a float may fall on the other side of a threshold.
            self.is_consistent &= self._call.answer(stage).tobytes() == before.tobytes()


def _is_work(node: Value) -> bool:
    return is_anchor(node) or isinstance(node.op, Host)


def _is_worth_storing(node: Value) -> bool:
    """Not a view, nor what broadcasting makes larger than its sources together."""
    is_larger = hint(node.size) > sum(hint(behind_free(source).size) for source in node.inputs)
    return _is_work(node) or not (is_free(node) or is_larger)
