"""Variable tensors, which a recurrent layer overwrites with the state that it ends in."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilework.graph import build as g
from tilework.graph import state
from tilework.graph.build import Value
from tilework.importers.limits import MAX_GENERATED, check_limit
from tilework.importers.tflite.model import Node, Subgraph, Tensor
from tilework.importers.tracing import model_state

#: Where each recurrent operator has its state among its inputs.
STATE_INPUTS = {
    "SVDF": (4,),
    "RNN": (4,),
    "UNIDIRECTIONAL_SEQUENCE_RNN": (4,),
    "BIDIRECTIONAL_SEQUENCE_RNN": (4, 8),
    "LSTM": (18, 19),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": (18, 19),
    "BIDIRECTIONAL_SEQUENCE_LSTM": (35, 36, 37, 38),
}


class VariableTensors:
    """Rewrites a subgraph so that nothing is overwritten: each new state is a further output of
    its layer, and the layers after it read that.
    """

    def __init__(
        self, subgraph: Subgraph, stateful: bool | None, is_static: bool, is_main: bool
    ) -> None:
        """`is_static` says that the model's inputs have no open size."""
        self._outlasts_calls = stateful is not False
        latest: dict[Any, Tensor] = {}
        carried: list[Tensor] = []
        nodes = []
        made = {*subgraph.inputs, *(x for node in subgraph.nodes for x in node.outputs)}
        for node in subgraph.nodes:
            inputs = tuple(latest.get(x, x) for x in node.inputs)
            places = STATE_INPUTS.get(node.operator, ())
            states = [x for at in places if at < len(node.inputs) and (x := node.inputs[at])]
            ends = [replace(x, content=None) for x in states]
            written = {x: end for x, end in zip(states, ends, strict=True) if x.is_variable}
            latest |= written
            own = [x for x in written if x not in made and not x.needs]
            carries = bool(own) and (stateful or not _takes_sequences(node, is_static))
            carries &= self._outlasts_calls or not is_main
            carried += own if carries else ()
            if inputs != node.inputs or ends:
                # A file need not give the shapes of its inner tensors, so the trace looks again.
                forgets = carries and not stateful
                outputs = (*node.outputs, *ends)
                node = replace(node, inputs=inputs, outputs=outputs, forgets_sequences=forgets)
            nodes.append(node)
        outputs = tuple(latest.get(x, x) for x in subgraph.outputs)
        self.subgraph = Subgraph(subgraph.inputs, outputs, tuple(nodes))
        #: For each variable that carries over, the tensor that holds it when the subgraph ends.
        self.ends = {x: latest[x] for x in carried}

    def recall(self, starts: Mapping[Tensor, Any]) -> dict[Tensor, Value]:
        """What the subgraph's latest run left: in an earlier call, or an earlier trip of a loop."""
        return {x: state.read(_variable(x, starts[x])) for x in self.ends}

    def remember(self, values: Sequence[Value], starts: Mapping[Tensor, Any]) -> None:
        for tensor, value in zip(self.ends, values, strict=True):
            state.write(_variable(tensor, starts[tensor]), value)

    def start_call(self, starts: Mapping[Tensor, Any]) -> None:
        if not self._outlasts_calls:
            self.remember([starts[x] for x in self.ends], starts)


def _variable(tensor: Tensor, start: Value) -> state.Variable:
    check_limit(start.size, MAX_GENERATED, "elements in a recurrent layer's state")
    return model_state().variable(tensor, np.array(g.known(start), order="C"))


def _takes_sequences(node: Node, is_static: bool) -> bool:
    """A layer whose length is open takes whole sequences, even if one of them has a single step."""
    x, fields = node.inputs[0], node.options.fields or {}
    if "SEQUENCE" not in node.operator or x is None or len(x.signature) != 3:
        return False
    steps = x.signature[0 if fields.get("time_major") else 1]
    return steps > 1 or (steps < 0 and not is_static)
