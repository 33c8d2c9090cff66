"""Cuts one trace into stages, at the values that it asks for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping

from tilework.core.types import Array
from tilework.graph.fused import is_anchor
from tilework.graph.graph import Graph, substitute_all
from tilework.graph.passes.regions import behind_free, is_free
from tilework.graph.value import Value, ancestry, placeholder
from tilework.ops.base import Host
from tilework.runtime.plan import Plan
from tilework.runtime.reference import ReferencePlan
from tilework.runtime.resident import form_of
from tilework.runtime.stages import Course, Label, Stage, Stages

_SHAPE_ARITHMETIC_ELEMENTS = 64


class Inquiry:
    """Answers the questions of one trace, and plans the stages that its call lacks."""

    def __init__(
        self,
        course: Course,
        stages: Stages,
        plan: Callable[[Graph, str], Plan | ReferencePlan],
        precision: str,
    ) -> None:
        """`precision` is the last stage's. A question is fp32: rounding could change its answer."""
        self._precision = precision
        self._course, self._stages, self._plan = course, stages, plan
        self.inputs = tuple(placeholder(form_of(item)) for item in course.data)
        #: False if a question that was planned again then had another answer.
        self.is_consistent = True
        self._asked: list[tuple[Hashable, Value]] = []
        self._answers: dict[Value, Array] = {}
        # Exporters repeat themselves, and each question costs a run: equal values share one.
        self._equal = {value: value for value in self.inputs}
        self._firsts: dict[Hashable, Value] = {}
        self._labels: dict[Value, Label] = {}
        self._labelled: dict[Label, Value] = {}
        #: For each value that has real work behind it, the number of the question that does it.
        self._owners: dict[Value, int] = {}

    def ask(self, value: Value) -> Array:
        new = self._label(value)
        value, course = self._equal[value], self._course
        if value not in self._answers:
            stage = self._stages.get(course.key)
            if stage is None or stage.names is not None or not course.suits(stage):
                stage = self._stages[course.key] = self._question(value)
            if isinstance(stage.plan, Plan):
                self._own(new)
            elif any(is_anchor(x) and x.inputs[0].dtype.kind == "f" for x in new):
                # The last stage repeats this work, and must come to the same answer.
                self._precision = "fp32"
            self._asked.append((course.key, value))
            self._answers[value] = course.advance(stage)
        return self._answers[value]

    def conclude(self, outputs: Mapping[str, Value]) -> Stage:
        graph, takes = self._cut(tuple(outputs.values()), len(self._asked))
        stage = Stage(self._plan(graph, self._precision), takes, names=tuple(outputs))
        self._stages[self._course.key] = stage
        return stage

    def _label(self, value: Value) -> list[Value]:
        """Gives the distinct values behind this one that no earlier question needed."""
        equal, new = self._equal, []
        for node in ancestry([value], lambda x: x in equal or x.is_constant):
            if node not in equal and not node.is_constant:
                recipe = (node.op, *(x.digest or equal[x] for x in node.inputs))
                equal[node] = self._firsts.setdefault(recipe, node)
                if equal[node] is node:
                    self._labels[node] = label = len(self._labels), node.form
                    self._labelled[label] = node
                    new.append(node)
        return new

    def _own(self, values: list[Value]) -> None:
        """Element-wise work on the call's inputs is cheaper to repeat than to store."""
        for node in values:
            follows_work = any(self._equal.get(x) in self._owners for x in node.inputs)
            if follows_work or _is_work(node):
                self._owners[node] = len(self._asked)

    def _question(self, value: Value) -> Stage:
        graph, takes = self._cut((value,), len(self._asked))
        sizes = (x.size for x in ancestry(graph.outputs, lambda x: x.is_constant))
        is_small = not graph.nodes() or max(sizes) <= _SHAPE_ARITHMETIC_ELEMENTS
        return Stage(ReferencePlan(graph) if is_small else self._plan(graph, "fp32"), takes)

    def _cut(self, outputs: tuple[Value, ...], turn: int) -> tuple[Graph, tuple[Label, ...]]:
        """The graph of stage `turn`, and what it takes from earlier ones, which now give it."""

        def is_carried(node: Value) -> bool:
            owner = self._owners.get(self._equal.get(node, node), turn)
            return owner < turn and _is_worth_storing(node)

        if not self._owners:
            return Graph(self.inputs, outputs), ()
        edge = filter(is_carried, ancestry(outputs, lambda x: x.is_constant or is_carried(x)))
        labels = {node: self._labels[self._equal[node]] for node in edge}
        taken = {label: placeholder(label[1]) for label in labels.values()}
        self._provide([label for label in taken if label not in self._course.carried])
        outputs = substitute_all(outputs, {node: taken[label] for node, label in labels.items()})
        return Graph((*self.inputs, *taken.values()), outputs), tuple(taken)

    def _provide(self, labels: list[Label]) -> None:
        """Plans questions again, with these as further results, and runs them."""
        wanted: dict[int, list[Label]] = defaultdict(list)
        for label in labels:
            wanted[self._owners[self._labelled[label]]].append(label)
        for turn in sorted(wanted):
            key, value = self._asked[turn]
            gives = (*self._course.questions[key].gives, *wanted[turn])
            graph, takes = self._cut((value, *(self._labelled[label] for label in gives)), turn)
            stage = self._stages[key] = Stage(self._plan(graph, "fp32"), takes, gives)
            # Fused in another way, a float may fall on the other side of a threshold.
            answer = self._course.answer(key, stage)
            self.is_consistent &= answer.tobytes() == self._answers[value].tobytes()


def _is_work(node: Value) -> bool:
    return is_anchor(node) or isinstance(node.op, Host)


def _is_worth_storing(node: Value) -> bool:
    """Not a view, nor what broadcasting makes larger than its sources together."""
    is_larger = node.size > sum(behind_free(source).size for source in node.inputs)
    return _is_work(node) or not (is_free(node) or is_larger)
