"""Which float operators must round as LiteRT's do, because an integer depends on their last bit.

The others may be fused with their neighbours, and use the driver's own division.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

from tilework.importers.tflite.model import Node, Subgraph, Tensor
from tilework.importers.tflite.registry import OPERATORS

_DECIDING = {
    *("QUANTIZE", "FAKE_QUANT", "CAST", "FLOOR", "CEIL", "ROUND", "FLOOR_DIV", "FLOOR_MOD"),
    *("ARG_MAX", "ARG_MIN", "TOPK_V2", "BUCKETIZE", "SIGN", "BITCAST", "WHERE", "UNIQUE", "RANGE"),
    *("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"),
}
# Behind any other operator, such as a float convolution, the last bit is already lost.
_FAITHFUL = {
    *("ADD", "ADD_N", "SUB", "MUL", "DIV", "SQRT", "RSQRT", "SQUARE", "SQUARED_DIFFERENCE"),
    *("NEG", "ABS", "MAXIMUM", "MINIMUM", "REDUCE_MAX", "REDUCE_MIN", "MAX_POOL_2D"),
    *("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "LEAKY_RELU", "PRELU"),
    *("SELECT", "SELECT_V2", "PAD", "PADV2", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
    *("SPACE_TO_BATCH_ND", "DILATE", "DYNAMIC_UPDATE_SLICE", "ONE_HOT", "EMBEDDING_LOOKUP"),
    *("SCATTER_ND", "SPARSE_TO_DENSE", "UNSORTED_SEGMENT_MAX", "UNSORTED_SEGMENT_MIN"),
    "READ_VARIABLE",
}


def exact_tensors(
    subgraphs: Mapping[int, Subgraph], bodies: Callable[[Node], Mapping[str, int]]
) -> set[Tensor]:
    """`bodies` gives the subgraphs that a node calls, by their roles."""
    # A tensor leads to the node that makes it, and that to its inputs.
    sources: dict[object, list[object]] = defaultdict(list)
    pending: list[object] = []
    for node in (node for subgraph in subgraphs.values() for node in subgraph.nodes):
        moves = node.operator in OPERATORS and OPERATORS[node.operator].moves
        if node.operator in _DECIDING:
            pending += node.inputs
        elif moves or node.operator in _FAITHFUL:
            sources[id(node)] += node.inputs
            for output in node.outputs:
                sources[output].append(id(node))
        called = {role: subgraphs[index] for role, index in bodies(node).items()}
        for target, source in _handovers(node, called):
            sources[target].append(source)
    reached = set()
    while pending:
        if (item := pending.pop()) not in reached:
            reached.add(item)
            pending += sources[item]
    return {item for item in reached if isinstance(item, Tensor)}


def _handovers(node: Node, called: Mapping[str, Subgraph]) -> Iterator[tuple[Tensor, object]]:
    """Each tensor that control flow gives the value of another, and that other."""
    arguments = node.inputs[1:] if node.operator == "IF" else node.inputs
    for role, body in called.items():
        yield from zip(body.inputs, arguments, strict=False)
        if role != "cond":
            yield from zip(node.outputs, body.outputs, strict=False)
        if "body" in called:
            yield from zip(body.inputs, called["body"].outputs, strict=False)
    if "body" in called:
        yield from zip(node.outputs, arguments, strict=False)
