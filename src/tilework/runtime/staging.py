"""Cuts one trace into stages, at the values that it asks for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tilework.core.guards import Guards, Scope
from tilework.core.spec import Form
from tilework.core.symbols import hint, is_open, new_size
from tilework.core.types import INT32, INT64, Array
from tilework.graph import build as g
from tilework.graph.fused import behind_reshapes, is_anchor
from tilework.graph.graph import Graph, substitute_all
from tilework.graph.loops import Loop
from tilework.graph.passes.regions import behind_free, is_free
from tilework.graph.recurrence import Recurrence
from tilework.graph.shape_arithmetic import MAX_ELEMENTS
from tilework.graph.value import Value, ancestry, apply, placeholder
from tilework.ops.base import Host, Input
from tilework.ops.elementwise import Pointwise
from tilework.ops.movement import Broadcast, Reshape, Take
from tilework.ops.reduction import Reduce
from tilework.ops.sizes import Sizes
from tilework.runtime.growth import grown
from tilework.runtime.loops import in_slots, stays_on_host
from tilework.runtime.planning import Traced
from tilework.runtime.reference import ReferencePlan
from tilework.runtime.resident import form_of, on_host
from tilework.runtime.stages import Call, Stage, Stages, Work

#: Plans a graph at some precision.
Planner = Callable[[Traced, str], Work]
#: Notes the sizes of something, by its name and kind, and gives the axes that have varied so far.
Varying = Callable[[Hashable, list[int]], frozenset[int] | None]

_MOST_TOKENS = 1 << 16


class _Question(NamedTuple):
    #: The value that was asked for, or a loop's operands.
    values: tuple[Value, ...]
    stage: Stage
    #: What the trace had assumed when it asked.
    guards: Guards
    answer: Array | None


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
        varying: Varying,
    ) -> None:
        """`precision` is the last stage's. A question is fp32: rounding could change its answer."""
        self._precision, self._open_axes = precision, open_axes
        self._call, self._stages, self._plan, self._varying = call, stages, plan, varying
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

    def repeat(self, loop: Loop, operands: Sequence[Value]) -> list[Value]:
        """Runs a loop. Its results are inputs of the later stages, open where they have varied."""
        new = [node for value in operands for node in self._label(value)]
        call, guards, number = self._call, self._scope.guards(), len(self._asked)
        stage = self._stages.next_for(call)
        if not (stage and stage.loop and stage.open_axes == self._open_axes):
            graph, takes = self._cut(tuple(operands), number)
            work = self._counting(graph, guards, range(len(operands)))._replace(takes=takes)
            stage = Stage(work, self._open_axes, loop=(loop, len(self._labelled)))
            self._stages.add(call.key, stage)
        if stage.work.is_on_device:
            self._own(new)
        known = len(call.sizes)
        forms = call.repeat(stage)
        self._asked.append(_Question(tuple(operands), stage, guards, None))
        sizes, name = call.sizes[known:], (loop.layers, *(len(form.shape) for form in forms))
        varied = self._open_axes is not None and self._varying(name, sizes)
        sizes = [new_size(self._scope, x, i in (varied or ())) for i, x in enumerate(sizes)]
        self.is_open |= any(map(is_open, sizes))
        axes, results = iter(sizes), []
        for position, (shape, dtype) in enumerate(forms):
            form, is_scan = Form(tuple(next(axes) for _ in shape), dtype), position >= loop.carried
            value = placeholder(in_slots(form) if is_scan else form)
            if not value.is_constant:
                self._equal[value], self._owners[value] = value, number
                self._labels[value] = len(self._labelled)
            self._labelled.append(value)
            if is_scan:
                value = g.slice_axis(value, 1, 0, Form(form.shape[1:], dtype).size)
            results.append(g.reshape(value, form.shape))
        return results

    def conclude(self, outputs: Mapping[Hashable, Value]) -> None:
        graph, takes = self._cut(tuple(outputs.values()), len(self._asked))
        growth = None
        if self._call.feedback:
            graph, growth = grown(graph, self._call.data, self._call.feedback)
        if loop := self._call.loop:
            rows, others = graph.outputs[: loop.scans], graph.outputs[loop.scans :]
            graph = Graph(graph.inputs, (*map(_written, rows), *others))
            work = self._counting(graph, self._scope.guards(), range(loop.scans, len(outputs)))
        else:
            work = self._plan(self._traced(graph, self._scope.guards()), self._precision)
        work = work._replace(takes=takes, growth=growth)
        stage = Stage(work, self._open_axes, names=tuple(outputs))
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
            if stage.work.is_on_device:
                self._own(new)
            elif any(is_anchor(x) and x.inputs[0].dtype.kind == "f" for x in new):
                # The last stage repeats this work, and must come to the same answer.
                self._precision = "fp32"
            answer = self._answers[value] = call.advance(stage)
            self._asked.append(_Question((value,), stage, guards, answer))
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
        values = ancestry(graph.outputs, lambda x: x.is_constant)
        is_tiny = all(not is_open(x.size) and x.size <= MAX_ELEMENTS for x in values)
        if not graph.nodes() or is_tiny or (not takes and all(map(_counts_tokens, values))):
            return Work(guards, ReferencePlan(graph), [], takes)
        return self._plan(self._traced(graph, guards), "fp32")._replace(takes=takes)

    def _counting(self, graph: Graph, guards: Guards, options: range) -> Work:
        """Of these outputs, the host computes the counters, so that it need not wait for them."""
        large: set[Value] = set()
        for node in ancestry(graph.outputs, lambda x: x.is_constant):
            if not stays_on_host(node.form) or not large.isdisjoint(node.inputs):
                large.add(node)
        places = tuple(i for i in options if graph.outputs[i] not in large)
        counters = ReferencePlan(Graph(graph.inputs, tuple(graph.outputs[i] for i in places)))
        rest = tuple(x for i, x in enumerate(graph.outputs) if i not in places)
        work = self._plan(self._traced(Graph(graph.inputs, rest), guards), "fp32")
        return work._replace(counters=(counters, places) if places else None)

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
            values, stage, guards, before = self._asked[number]
            gives = (*stage.work.gives, *wanted[number])
            graph, takes = self._cut((*values, *(self._labelled[label] for label in gives)), number)
            work = self._counting(graph, guards, range(len(values) if stage.loop else 0))
            stage = self._stages.replanned(stage, work._replace(takes=takes, gives=gives))
            self._asked[number] = _Question(values, stage, guards, before)
            self._call.questions[number] = stage
            answer = self._call.answers(stage)[0]
            # Fused in another way, a float may fall on the other side of a threshold.
            self.is_consistent &= before is None or on_host(answer).tobytes() == before.tobytes()


def _written(row: Value) -> Value:
    """A scan's row must be some step's result, to be written into place."""
    is_passed_on = isinstance(behind_reshapes(row).op, Input)
    return apply(Broadcast(row.shape), row) if is_passed_on else row


def _counts_tokens(node: Value) -> bool:
    """Whether it may be part of a sum over a mask of tokens, which is not worth a wait."""
    if node.is_constant or isinstance(node.op, Input | Sizes):
        return node.dtype in (INT32, INT64) and hint(node.size) <= _MOST_TOKENS
    is_plain = isinstance(node.op, Pointwise | Reduce | Reshape | Take)
    return is_plain and node.dtype.kind != "f" and hint(node.size) <= _MOST_TOKENS


def _is_work(node: Value) -> bool:
    return is_anchor(node) or isinstance(node.op, Host | Input | Recurrence)


def _is_worth_storing(node: Value) -> bool:
    """Not a view, nor what broadcasting makes larger than its sources together."""
    is_larger = hint(node.size) > sum(hint(behind_free(source).size) for source in node.inputs)
    return _is_work(node) or not (is_free(node) or is_larger)
