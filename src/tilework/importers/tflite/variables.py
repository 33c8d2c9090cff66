"""Resource variables, in which a streaming model keeps its state from call to call.

Each such variable becomes a further input and output of the model.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tilework.core.errors import ModelError, UnsupportedError
from tilework.importers.tflite.model import Node, Options, Subgraph, Tensor

_BOOKKEEPING = ("CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE")
#: The operator of the nodes that `copying` makes.
COPY = "READ_VARIABLE"


def with_explicit_state(subgraphs: Sequence[Subgraph]) -> tuple[Subgraph, ...]:
    """Rewrites the first subgraph. Variables in branches and loops stay, and are refused later."""
    main = subgraphs[0]
    if not any(node.operator in _BOOKKEEPING for node in main.nodes):
        return tuple(subgraphs)
    setup = _Variables()
    for index in {n.options.init_subgraph_index for n in main.nodes if n.operator == "CALL_ONCE"}:
        if not 0 < index < len(subgraphs):
            raise ModelError(f"the subgraph {index} is used but never defined")
        setup.follow(subgraphs[index].nodes)
    run = _Variables()
    run.follow(main.nodes)

    inputs, outputs, links = [], [], []
    for name, start in run.starts.items():
        if name not in setup.written:
            raise ModelError(f"the variable {name!r} is read before it has a value")
        if name in run.written:
            _check_zero(name, setup.written[name], start)
            inputs.append(start)
            outputs.append(replace(start, name=f"{name}_next"))
            links.append(copying(run.written[name], outputs[-1]))
        else:
            links.append(copying(setup.written[name], start))
    nodes = (*setup.nodes, *run.nodes, *links)
    return Subgraph((*main.inputs, *inputs), (*main.outputs, *outputs), nodes), *subgraphs[1:]


class OuterState(NamedTuple):
    subgraph: Subgraph
    #: The variables that are its last inputs, and those that are its last outputs.
    read: list[str]
    written: list[str]


def with_outer_state(main: Subgraph) -> OuterState:
    """For a caller that runs the initializers itself, and shares variables between subgraphs."""
    run = _Variables()
    run.follow(main.nodes)
    ends = [replace(x, content=None) for x in run.written.values()]
    nodes = (*run.nodes, *map(copying, run.written.values(), ends))
    subgraph = Subgraph((*main.inputs, *run.starts.values()), (*main.outputs, *ends), nodes)
    return OuterState(subgraph, list(run.starts), list(run.written))


class _Variables:
    """Follows a subgraph in the order that it runs, and turns each read into a copy."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        #: By variable: a new tensor for its value before the run, and what was last put in it.
        self.starts: dict[str, Tensor] = {}
        self.written: dict[str, Tensor] = {}
        self._names: dict[Tensor, str] = {}

    def follow(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if node.operator not in _BOOKKEEPING:
                self.nodes.append(node)
            elif node.operator == "VAR_HANDLE":
                parts = node.options.container, node.options.shared_name
                self._names[_only_output(node)] = "/".join(filter(None, parts))
            elif node.operator == "ASSIGN_VARIABLE":
                self.written[self._name(node)] = node.input(1)
            elif node.operator == "READ_VARIABLE":
                name, output = self._name(node), _only_output(node)
                if name not in self.written:
                    self.starts.setdefault(name, replace(output, name=name))
                self.nodes.append(copying(self.written.get(name) or self.starts[name], output))

    def _name(self, node: Node) -> str:
        if node.input() not in self._names:
            raise ModelError(f"the tensor {node.input()} is not a variable's handle")
        return self._names[node.input()]


def _only_output(node: Node) -> Tensor:
    if len(node.outputs) != 1:
        raise ModelError(f"{node.operator} has one output, not {len(node.outputs)}")
    return node.output


def copying(source: Tensor, target: Tensor) -> Node:
    return Node(COPY, target.name, (source,), (target,), (), Options(None), b"")


def _check_zero(name: str, initial: Tensor, start: Tensor) -> None:
    """The caller gives the first state, and could not know any other."""
    zero = start.zero if start.is_quantized else 0
    if initial.content is None or np.any(initial.content != zero):
        raise UnsupportedError(f"the variable {name!r} does not start as a constant of zeros")
