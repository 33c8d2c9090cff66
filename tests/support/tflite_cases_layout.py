"""Generators for the operators that move, cut, gather, scatter and fill."""

import math

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from support.tflite_cases import CODES, case
from support.tflite_cases_math import BUILTIN
from support.tflite_models import Op, chain, constant, given, like, options, result

TYPES = "float32 int8 int32"


def indices(draw, highest, shape):
    return given(draw.rng.integers(0, highest, shape).astype(draw.pick("int32", "int64")))


@case("RESHAPE", TYPES)
def reshapes(draw):
    x = draw.input(draw.shape())
    shape = [-1, x.shape[0], 1]
    if draw.flag():
        return draw.node([x], like(x), options("Reshape", new_shape=shape))
    return draw.node([x, draw.pick(shape, given(np.int32(shape)))], like(x))


@case("SQUEEZE", TYPES)
def squeezes(draw):
    x, axes = draw.input((1, 3, 1, 2)), draw.pick([], [0], [-2, 0])
    return draw.node([x], like(x), options("Squeeze", squeeze_dims=axes))


@case("EXPAND_DIMS TRANSPOSE TILE REVERSE_V2 BROADCAST_TO", TYPES)
def with_a_list(draw):
    x = draw.input(draw.shape())
    rank = len(x.shape)
    listed = {
        "EXPAND_DIMS": draw.axis(rank + 1),
        "TRANSPOSE": draw.rng.permutation(rank).tolist(),
        "TILE": [draw.size(1, 3) for _ in x.shape],
        "REVERSE_V2": [draw.axis(rank)],
        "BROADCAST_TO": [2, *(size if size > 1 else 3 for size in x.shape)],
    }
    return draw.node([x, listed[draw.op]], like(x))


@case("PAD PADV2 MIRROR_PAD", f"{TYPES} uint8")
def pads(draw):
    x, mode = draw.input(draw.shape()), draw.size(0, 1)
    widths = [[draw.size(0, size - 1 + mode) for _ in range(2)] for size in x.shape]
    fill = [draw.input((), x)] if draw.op == "PADV2" else []
    settings = options("MirrorPad", mode=mode) if draw.op == "MIRROR_PAD" else None
    return draw.node([x, widths, *fill], like(x), settings)


@case("DILATE", "float32 int32")
def dilations(draw):
    x = draw.input(draw.shape())
    return draw.node([x, [draw.size(1, 3) for _ in x.shape], draw.input(())], like(x))


@case("SPACE_TO_DEPTH DEPTH_TO_SPACE", TYPES)
def blocks_and_depth(draw):
    block = draw.size(1, 3)
    x = draw.input((2, 2 * block, 3 * block, draw.size() * block**2))
    return draw.node([x], like(x), options(draw.op.title().replace("_", ""), block_size=block))


@case("SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND", TYPES)
def blocks_and_batch(draw):
    block = [draw.size(1, 3) for _ in range(draw.size(1, 2))]
    ends = [[draw.size(0, 1), draw.size(0, 2)] for _ in block]
    image = [4 * step - sum(pair) for step, pair in zip(block, ends, strict=True)]
    shape = (2, *image) if draw.op[0] == "S" else (2 * math.prod(block), *[4] * len(block))
    x = draw.input((*shape, 3))
    return draw.node([x, block, ends], like(x))


@case("CONCATENATION", f"{TYPES} uint8 bool")
def joins(draw):
    shape = draw.shape()
    axis, output = draw.axis(len(shape)), draw.output(0.04)
    parts = [
        draw.input(np.where(np.arange(len(shape)) == axis % len(shape), draw.size(1, 30), shape))
        for _ in range(draw.size(1, 6))
    ]
    if draw.dtype == "int8":
        parts = [draw.tensor(part.data, output) for part in parts]
    return draw.node(parts, output, options("Concatenation", axis=axis))


@case("PACK", TYPES)
def stacks(draw):
    x, count = draw.input(draw.shape(0, 3)), draw.size()
    settings = options("Pack", values_count=count, axis=draw.axis(len(x.shape) + 1))
    return draw.node([draw.input(x.shape, x) for _ in range(count)], like(x), settings)


@case("UNPACK SPLIT SPLIT_V", TYPES)
def cuts(draw):
    x = draw.input([2 * size for size in draw.shape(1, 3)])
    axis = draw.axis(len(x.shape))
    inputs, count, settings = {
        "UNPACK": ([x], x.shape[axis], options("Unpack", num=x.shape[axis], axis=axis)),
        "SPLIT": ([axis, x], 2, options("Split", num_splits=2)),
        "SPLIT_V": ([x, [1, -1, 0], axis], 3, options("SplitV", num_splits=3)),
    }[draw.op]
    return draw.node(inputs, [like(x) for _ in range(count)], settings)


@case("SLICE", TYPES)
def slices(draw):
    x = draw.input(draw.shape())
    begin = np.int32([draw.size(0, size - 1) for size in x.shape])
    sizes = [draw.pick(-1, 1, 1, int(room), int(room)) for room in x.shape - begin]
    return draw.node([x, draw.pick(begin, given(begin)), sizes], like(x))


@case("STRIDED_SLICE", f"{TYPES} bool")
def strided_slices(draw):
    x = draw.input([size + 2 for size in draw.shape(2, 3)])
    kinds = [draw.pick("range", "range", "shrink") for _ in x.shape]
    if draw.flag():
        kinds[draw.axis(len(kinds))] = "ellipsis"
    kinds = kinds[draw.size(0, 1) :]
    if draw.flag():
        kinds.insert(draw.size(0, len(kinds)), "new")

    def mask(kind, chance=1):
        return sum(
            1 << at for at, k in enumerate(kinds) if k == kind and draw.rng.random() < chance
        )

    settings = options(
        "StridedSlice",
        begin_mask=mask("range", 0.4),
        end_mask=mask("range", 0.4),
        ellipsis_mask=mask("ellipsis"),
        new_axis_mask=mask("new"),
        shrink_axis_mask=mask("shrink"),
    )
    begin, end = [draw.size(-3, 2) for _ in kinds], [draw.size(-9, 9) for _ in kinds]
    steps = [draw.pick(1, 1, 2, -1, -3) if kind == "range" else 1 for kind in kinds]
    return draw.node([x, begin, end, steps], like(x), settings)


@case("STRIDED_SLICE")
def slices_by_length(draw):
    x = draw.input((7, 6))
    begin, lengths = ([draw.size(1, 3) for _ in x.shape] for _ in range(2))
    settings = options("StridedSlice", offset=True)
    return draw.node([x, given(np.int32(begin)), lengths, [1, 1]], like(x), settings)


@case("DYNAMIC_UPDATE_SLICE", TYPES)
def updates(draw):
    x = draw.input(draw.shape())
    update = draw.input([draw.size(1, size) for size in x.shape], x)
    return draw.node([x, update, given(np.int32([draw.size(-1, 5) for _ in x.shape]))], like(x))


@case("GATHER", TYPES)
def gathers(draw):
    x = draw.input(draw.shape())
    axis = draw.axis(len(x.shape))
    shared = draw.size(0, axis % len(x.shape))
    places = indices(draw, x.shape[axis], x.shape[:shared] + draw.shape(0, 2))
    return draw.node([x, places], like(x), options("Gather", axis=axis, batch_dims=shared))


@case("GATHER_ND", TYPES)
def gathers_by_tuples(draw):
    x = draw.input(draw.shape())
    depth = draw.size(1, len(x.shape))
    return draw.node([x, indices(draw, x.shape[:depth], (*draw.shape(0, 2), depth))], like(x))


@case("EMBEDDING_LOOKUP", "float32 int8")
def embeddings(draw):
    table, ids = draw.array((9, 4)), given(draw.rng.integers(0, 9, 5, np.int32))
    scale = draw.pick(0.1, draw.rng.uniform(0.1, 1, 9)) if draw.is_coded else None
    return draw.node([ids, constant(table, scale)], result())


@case("REVERSE_SEQUENCE", "float32 int32")
def reversals(draw):
    x = draw.input(draw.shape(2, 4))
    time, batch = draw.rng.permutation(len(x.shape))[:2].tolist()
    lengths = indices(draw, x.shape[time] + 1, x.shape[batch])
    return draw.node(
        [x, lengths], like(x), options("ReverseSequence", seq_dim=time, batch_dim=batch)
    )


@case("SCATTER_ND", "float32 int32")
def scatters(draw):
    shape = draw.shape()
    depth = draw.size(1, len(shape))
    places = given(draw.rng.integers(0, shape[:depth], (6, depth), np.int32))
    return draw.node([places, draw.input((6, *shape[depth:])), list(shape)], result(draw.dtype))


@case("SPARSE_TO_DENSE", "float32 int32")
def sparse_values(draw):
    places, shape = draw.pick(([[0, 1], [2, 3], [2, 0]], [3, 4]), ([4, 0, 2], [6]))
    values = [draw.input(draw.pick((3,), ())), draw.input(())]
    return draw.node([given(np.int32(places)), shape, *values], result(draw.dtype))


@case("SEGMENT_SUM", "float32 int32", resolver=BUILTIN)
def sorted_segments(draw):
    ids = np.cumsum([0, *draw.rng.integers(0, 2, 6)]).astype(np.int32)
    return draw.node([draw.input((7, *draw.shape(0, 2))), given(ids)], result(draw.dtype))


@case(" ".join(f"UNSORTED_SEGMENT_{end}" for end in ["SUM", "PROD", "MAX", "MIN"]), "float32 int32")
def unsorted_segments(draw):
    ids = given(draw.rng.integers(-1, 4, draw.pick((5,), (2, 3)), np.int32))
    return draw.node([given(draw.array((*ids.shape, 2)) % 9), ids, [4]], result(draw.dtype))


@case("WHERE", "bool float32 int32")
def places_of_nonzeros(draw):
    x = draw.array(draw.shape())
    return draw.node([given(x * draw.array(x.shape, "bool"))], result("int64"))


@case("UNIQUE", "float32 int32")
def distinct_values(draw):
    x, (dtype, code) = given(draw.array(20) // 1 % 7), draw.pick(("int32", 2), ("int64", 4))
    return draw.node([x], [like(x), result(dtype)], options("Unique", idx_out_type=code))


@case("SHAPE", TYPES)
def shapes(draw):
    dtype = draw.pick("int32", "int64")
    settings = options("Shape", out_type=getattr(schema.TensorType, dtype.upper()))
    return draw.node([draw.input(draw.shape())], result(dtype), settings)


@case("RANK")
def ranks(draw):
    return draw.node([draw.input(draw.shape(0, 4))], result("int32"))


@case("BROADCAST_ARGS", "int32 int64")
def broadcast_shapes(draw):
    shapes = [given(np.array(shape, draw.dtype)) for shape in ([draw.size(), 1, 3], [4, 1])]
    return draw.node(shapes, result(draw.dtype))


@case("FILL", "float32 int32 bool")
def fills(draw):
    return draw.node([given(np.int32(draw.shape())), draw.input(())], result(draw.dtype))


@case("RANGE", "float32 int32", tolerance=0)
def ranges(draw):
    ends = draw.pick((1, 20, 3), (9, -4, -2), (2, 2, 1))
    unit = 0.1 if draw.dtype == "float32" else 1
    return draw.node([given(np.array(x * unit, draw.dtype)) for x in ends], result(draw.dtype))


@case("ONE_HOT", "float32 int32 bool")
def one_hot(draw):
    places = given(draw.rng.integers(-2, 6, draw.shape(0, 3), np.int32))
    settings = options("OneHot", axis=draw.size(-1, len(places.shape)))
    return draw.node([places, 4, draw.input(()), draw.input(())], result(draw.dtype), settings)


@case("MATRIX_DIAG MATRIX_SET_DIAG", TYPES)
def diagonals(draw):
    x = draw.input(draw.shape(2, 3))
    diagonal = draw.input((*x.shape[:-2], min(x.shape[-2:])), x)
    return draw.node([x, diagonal] if "SET" in draw.op else [x], like(x))


@case("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", f"float32 {CODES}")
def resizes(draw):
    x = draw.input((draw.size(1, 2), draw.size(1, 9), draw.size(1, 30), 3))
    size = [draw.pick(1, 9, 15, 2 * length, length, draw.size(1, 33)) for length in x.shape[1:3]]
    mode = draw.pick({}, {"align_corners": True}, {"half_pixel_centers": True})
    return draw.node([x, size], like(x), options(draw.op.title().replace("_", ""), **mode))


@case("DENSIFY")
def sparse_weights(draw):
    """A 4x6 matrix in blocks of 1x2, with compressed rows."""

    def level(size=0, segments=None, places=None):
        if segments is None:
            return schema.DimensionMetadataT(denseSize=size)
        segments, places = (schema.Int32VectorT(values=x) for x in (segments, places))
        return schema.DimensionMetadataT(1, 0, 1, segments, 1, places)

    levels = [level(4), level(segments=[0, 2, 2, 3, 5], places=[0, 2, 1, 0, 1]), level(2)]
    sparsity = schema.SparsityParametersT([0, 1, 2], [1], levels)
    stored, dense = constant(draw.array(10), fields={"sparsity": sparsity}), result()
    stored.shape = (4, 6)
    return chain(Op("DENSIFY", [stored], [dense]), Op("ADD", [dense, draw.input(6)], [result()]))
