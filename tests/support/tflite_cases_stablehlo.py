"""Generators for the StableHLO operators that LiteRT runs, and for `SVDF`."""

import numpy as np

from support.tflite_cases import case
from support.tflite_cases_math import BUILTIN
from support.tflite_models import Graph, Op, Tensor, chain, constant, given, like, options, result

FUNCTIONS = ["ADD", "MULTIPLY", "MAXIMUM", "MINIMUM"]


def body(draw, function):
    a, b = (given(draw.array(())) for _ in range(2))
    if function is None:
        return Graph([], [a, b], [b])
    return chain(Op(f"STABLEHLO_{function}", [a, b], [like(a)]))


@case(" ".join(f"STABLEHLO_{name}" for name in FUNCTIONS), "float32 int32", resolver=BUILTIN)
@case("STABLEHLO_AND STABLEHLO_SHIFT_LEFT", "int32", resolver=BUILTIN)
def pairs(draw):
    a, b = draw.input((3, 5)), draw.input((3, 5))
    b.data = b.data % 9 if "SHIFT" in draw.op else b.data
    return draw.node([a, b], like(a))


@case("STABLEHLO_PAD", "float32 int32", resolver=BUILTIN)
def interior_padding(draw):
    x = draw.input((4, 5))
    edges = {f"edge_padding_{end}": [draw.size(-1, 2), draw.size(0, 3)] for end in ("low", "high")}
    settings = options("StablehloPad", interior_padding=[draw.size(0, 2), draw.size(0, 1)], **edges)
    return draw.node([x, constant(draw.array(()))], like(x), settings)


@case("STABLEHLO_GATHER", "float32 int32", resolver=BUILTIN)
def slices(draw):
    x, starts = draw.input((5, 6, 4)), given(draw.rng.integers(0, 5, (3, 2, 2), np.int32))
    settings = options(
        "StablehloGather",
        offset_dims=draw.pick([2, 3], [0, 2]),
        collapsed_slice_dims=[0],
        start_index_map=draw.pick([0, 1], [1, 0]),
        index_vector_dim=draw.size(1, 2),
        slice_sizes=[1, 3, 2],
    )
    return draw.node([x, starts], result(draw.dtype, shape=(1, 1, 1, 1)), settings)


@case("STABLEHLO_SCATTER", "float32 int32", resolver=BUILTIN)
def scattered_slices(draw):
    x, starts = draw.input((5, 6, 4)), given(draw.rng.integers(0, 5, (3, 2, 2), np.int32))
    settings = options(
        "StablehloScatter",
        update_window_dims=[2, 3],
        inserted_window_dims=[0],
        scatter_dims_to_operand_dims=draw.pick([0, 1], [1, 0]),
        index_vector_dim=draw.size(1, 2),
        update_computation_subgraph_index=1,
    )
    node = draw.node([x, starts, draw.input((3, 2, 2, 3))], like(x), settings)
    return [chain(node), body(draw, draw.pick(None, *FUNCTIONS))]


@case("STABLEHLO_REDUCE_WINDOW REDUCE_WINDOW", "float32 int32", resolver=BUILTIN)
def reduced_windows(draw):
    x, start = draw.input((7, 9)), constant(draw.array(()))
    size, stride, gap = [2, 3], [draw.size(1, 2), 3], [2, draw.size(1, 2)]
    if draw.op == "REDUCE_WINDOW":
        settings = options("ReduceWindow", reduce_function=draw.pick(1, 3, 4))
        return draw.node([x, start, *map(np.int64, (size, stride, gap))], like(x), settings)
    settings = options(
        "StablehloReduceWindow",
        window_dimensions=size,
        window_strides=stride,
        window_dilations=gap,
        base_dilations=[draw.size(1, 2), 1],
        padding=[1, 0, draw.size(0, 2), 2],
        body_subgraph_index=1,
    )
    function = draw.pick("ADD", "MAXIMUM", "MINIMUM")
    return [chain(draw.node([x, start], like(x), settings)), body(draw, function)]


@case("SVDF", "float32 int8")
def filters_with_a_memory(draw):
    """Two layers share the memory, so that the second sees what the first has left."""
    variable = {"shape": (2, 60), "fields": {"isVariable": True}}
    if draw.is_coded:
        weights = constant(draw.array((12, 10)), 0.01), constant(draw.array((12, 5), "int16"), 1e-3)
        rest = constant(draw.array(6, "int32") * 999, 1e-6), Tensor("int16", scale=1e-3, **variable)
    else:
        weights = draw.floats(12, 10), draw.floats(12, 5)
        rest = draw.floats(6), Tensor("float32", **variable)
    activation = 1 if draw.is_coded else draw.pick(0, 1)
    settings = options("SVDF", rank=2, fused_activation_function=activation)
    ops = [
        draw.node([draw.input((2, 10)), *weights, *rest], draw.output(0.1), settings) for _ in "ab"
    ]
    return chain(*ops, outputs=[op.outputs[0] for op in ops])
