"""Decoders with a key-value cache, as ONNX with random weights, written as exporters write them."""

from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper

_LOWEST = np.finfo(np.float32).min
_MICROSOFT = "com.microsoft"


class Dimensions(NamedTuple):
    """Those of SmolLM2-135M by default."""

    layers: int = 30
    heads: int = 9
    kv_heads: int = 3
    depth: int = 64
    hidden: int = 1536
    vocabulary: int = 49152
    positions: int = 8192

    @property
    def width(self):
        return self.heads * self.depth


class _Builder:
    def __init__(self, size):
        self.size, self.rng = size, np.random.default_rng(0)
        self.nodes, self.weights, self.inputs, self.outputs = [], [], [], []
        self.ids = self.input("input_ids", ["batch", "tokens"], TensorProto.INT64)

    def input(self, name, shape, dtype=TensorProto.FLOAT):
        self.inputs.append(helper.make_tensor_value_info(name, dtype, shape))
        return name

    def output(self, x, name):
        self.nodes.append(helper.make_node("Identity", [x], [name]))
        self.outputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))

    def node(self, operator, *inputs, results=1, **attributes):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        name = f"{operator.lower()}_{len(self.nodes)}"
        made = [f"{name}_{number}" for number in range(results)]
        self.nodes.append(helper.make_node(operator, names, made, name, **attributes))
        return made[0] if results == 1 else made

    def constant(self, array):
        array = np.float32(array) if isinstance(array, float) else np.asarray(array)
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def random(self, shape, spread=1.0):
        return self.rng.standard_normal(shape, np.float32) * np.float32(spread)

    def gain(self):
        return 1 + self.random(self.size.width, 0.1)

    def dense(self, x, inputs, outputs):
        return self.node("MatMul", x, self.random((inputs, outputs), inputs**-0.5))

    def length(self, x, axis):
        return self.node("Gather", self.node("Shape", x), axis)

    def shape(self, *sizes):
        parts = (self.node("Unsqueeze", n, [0]) if isinstance(n, str) else [n] for n in sizes)
        return self.node("Concat", *parts, axis=0)

    def past(self, layer, heads, length="past", name="past"):
        shape = ["batch", heads, length, self.size.depth]
        return [self.input(f"{name}.{layer}.{part}", shape) for part in ("key", "value")]

    def present(self, layer, keys, values):
        self.output(keys, f"present.{layer}.key")
        self.output(values, f"present.{layer}.value")

    def heads(self, x, count):
        projected = self.dense(x, self.size.width, count * self.size.depth)
        shape = self.shape(self.length(x, 0), self.length(x, 1), -1, self.size.depth)
        return self.node("Transpose", self.node("Reshape", projected, shape), perm=[0, 2, 1, 3])

    def appended(self, layer, past, *new):
        cache = [self.node("Concat", *pair, axis=-2) for pair in zip(past, new, strict=True)]
        self.present(layer, *cache)
        return cache

    def attention(self, queries, keys, values, mask=None):
        width, scale = self.size.width, self.size.depth**-0.25
        columns = self.node("Mul", self.node("Transpose", keys, perm=[0, 1, 3, 2]), scale)
        scores = self.node("MatMul", self.node("Mul", queries, scale), columns)
        if mask:
            cut = self.node("Slice", mask, [0], self.shape(self.length(keys, 2)), [3])
            scores = self.node("Add", scores, cut)
        mixed = self.node("MatMul", self.node("Softmax", scores), values)
        tokens = self.node("Transpose", mixed, perm=[0, 2, 1, 3])
        return self.dense(self.node("Reshape", tokens, [0, 0, width]), width, width)

    def gated(self, x):
        gate, up = (self.dense(x, self.size.width, self.size.hidden) for _ in range(2))
        active = self.node("Mul", self.node("Mul", gate, self.node("Sigmoid", gate)), up)
        return self.dense(active, self.size.hidden, self.size.width)

    def embedded(self):
        return self.node("Gather", self.random((self.size.vocabulary, self.size.width)), self.ids)

    def frequencies(self):
        return np.float32(1e5 ** -np.linspace(0, 1, self.size.depth // 2, endpoint=False))

    def model(self, x):
        self.output(self.dense(x, self.size.width, self.size.vocabulary), "logits")
        outputs = [self.outputs[-1], *self.outputs[:-1]]
        graph = helper.make_graph(self.nodes, "decoder", self.inputs, outputs, self.weights)
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid(_MICROSOFT, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8)


def grouped_query(size):
    """A Llama from the builder of ONNX Runtime GenAI."""
    net = _Builder(size)
    mask = net.input("attention_mask", ["batch", "total"], TensorProto.INT64)
    last, total = (
        net.node("Cast", count, to=TensorProto.INT32)
        for count in (net.node("Sub", net.node("ReduceSum", mask, [1]), [1]), net.length(mask, 1))
    )
    angles = np.outer(np.arange(size.positions, dtype=np.float32), net.frequencies())
    tables = [net.constant(function(angles)) for function in (np.cos, np.sin)]

    def normalised(x, skip):
        operands = ("SkipSimplifiedLayerNormalization", x, skip, net.gain())
        return net.node(*operands, results=4, domain=_MICROSOFT, epsilon=1e-5)[::3]

    x = net.embedded()
    y = net.node("SimplifiedLayerNormalization", x, net.gain(), epsilon=1e-5)
    for layer in range(size.layers):
        packed = net.dense(y, size.width, (size.heads + 2 * size.kv_heads) * size.depth)
        mixed, *cache = net.node(
            *("GroupQueryAttention", packed, "", "", *net.past(layer, size.kv_heads)),
            *(last, total, *tables),
            results=3,
            domain=_MICROSOFT,
            num_heads=size.heads,
            kv_num_heads=size.kv_heads,
            do_rotary=1,
        )
        net.present(layer, *cache)
        y, x = normalised(x, net.dense(mixed, size.width, size.width))
        y, x = normalised(x, net.gated(y))
    return net.model(y)


def plain(size):
    """A Llama from PyTorch's exporter."""
    net, half = _Builder(size), size.depth // 2
    padding = net.input("attention_mask", ["batch", "total"], TensorProto.INT64)
    positions = net.input("position_ids", ["batch", "tokens"], TensorProto.INT64)
    pasts = [net.past(layer, size.kv_heads) for layer in range(size.layers)]
    mask = _with_padding(net, _causal(net, pasts[0][0], net.length(padding, 1)), padding)
    places = net.node("Cast", net.node("Unsqueeze", positions, [1, 3]), to=TensorProto.FLOAT)
    angles = net.node("MatMul", places, net.frequencies()[None])
    cos, sin = (net.node(f, net.node("Concat", angles, angles, axis=-1)) for f in ("Cos", "Sin"))

    def normalised(x):
        power = net.node("ReduceMean", net.node("Pow", x, 2.0), axes=[-1])
        factor = net.node("Div", 1.0, net.node("Sqrt", net.node("Add", power, 1e-5)))
        return net.node("Mul", net.gain(), net.node("Mul", x, factor))

    def rotated(x):
        first, second = (net.node("Slice", x, [at], [at + half], [3]) for at in (0, half))
        turned = net.node("Concat", net.node("Neg", second), first, axis=-1)
        return net.node("Add", net.node("Mul", x, cos), net.node("Mul", turned, sin))

    def repeated(x):
        batch, heads, *rest = (net.length(x, axis) for axis in range(4))
        shape = net.shape(batch, heads, size.heads // size.kv_heads, *rest)
        copies = _expanded(net, net.node("Unsqueeze", x, [2]), shape)
        return net.node("Reshape", copies, net.shape(batch, size.heads, *rest))

    x = net.embedded()
    for layer, past in enumerate(pasts):
        y = normalised(x)
        q, k, v = (net.heads(y, count) for count in (size.heads, size.kv_heads, size.kv_heads))
        cache = net.appended(layer, past, rotated(k), v)
        x = net.node("Add", x, net.attention(rotated(q), *map(repeated, cache), mask))
        x = net.node("Add", x, net.gated(normalised(x)))
    return net.model(normalised(x))


def cross_attending(size):
    """Whisper's decoder, which is given each layer's keys and values of the sound."""
    net = _Builder(size)
    pasts = [net.past(layer, size.kv_heads) for layer in range(size.layers)]
    start = net.length(pasts[0][0], 2)
    end = net.node("Add", start, net.length(net.ids, 1))
    table = net.random((size.positions, size.width))
    places = net.node("Slice", table, net.shape(start), net.shape(end), [0])
    x, mask = net.node("Add", net.embedded(), places), _causal(net, pasts[0][0], end)

    def normalised(x):
        return net.node("LayerNormalization", x, net.gain(), net.random(size.width, 0.1))

    for layer, past in enumerate(pasts):
        y = normalised(x)
        q, k, v = (net.heads(y, size.heads) for _ in range(3))
        x = net.node("Add", x, net.attention(q, *net.appended(layer, past, k, v), mask))
        sound = net.past(layer, size.heads, "frames", "encoder")
        x = net.node("Add", x, net.attention(net.heads(normalised(x), size.heads), *sound))
        x = net.node("Add", x, net.gated(normalised(x)))
    return net.model(normalised(x))


def _causal(net, past, total):
    """`[batch, 1, tokens, total]`: the lowest float where a key comes after its query."""
    start, tokens = net.length(past, 2), net.length(net.ids, 1)
    lowest = numpy_helper.from_array(np.float32([_LOWEST]))
    upper = net.node(
        "Trilu", net.node("ConstantOfShape", net.shape(tokens, total), value=lowest), 1
    )
    places = net.node(
        "Reshape", net.node("Range", start, net.node("Add", start, tokens), 1), [-1, 1]
    )
    is_later = net.node("Greater", net.node("Range", 0, total, 1), places)
    square = net.node("Mul", upper, net.node("Cast", is_later, to=TensorProto.FLOAT))
    shape = net.shape(net.length(net.ids, 0), 1, -1, -1)
    return _expanded(net, net.node("Unsqueeze", square, [0, 1]), shape)


def _with_padding(net, mask, padding):
    """An assignment to a slice of the mask, which is exported as a scatter."""
    end = net.shape(net.length(padding, 1))
    part = net.node("Slice", mask, [0], end, [3])
    flags = net.node("Cast", net.node("Unsqueeze", padding, [1, 2]), to=TensorProto.FLOAT)
    filled = net.node("Where", net.node("Equal", net.node("Add", part, flags), 0.0), _LOWEST, part)
    grids = []
    for axis in range(4):
        places = net.node("Range", 0, net.length(mask, axis), 1)
        places = net.node("Slice", places, [0], end, [0]) if axis == 3 else places
        along = net.node("Reshape", places, [-1] + [1] * (3 - axis))
        grids.append(net.node("Unsqueeze", _expanded(net, along, net.node("Shape", part)), [-1]))
    return net.node("ScatterND", mask, net.node("Concat", *grids, axis=-1), filled)


def _expanded(net, x, shape):
    """PyTorch's `expand`, in which -1 keeps a size."""
    return net.node("Expand", x, net.node("Where", net.node("Equal", shape, -1), 1, shape))


def feeds(names, size, batch, tokens, past, frames=0):
    """Random inputs for one call of any of these decoders."""
    rng = np.random.default_rng([batch, tokens, past])
    given = {
        "input_ids": rng.integers(0, size.vocabulary, (batch, tokens)),
        "attention_mask": np.ones((batch, past + tokens), np.int64),
        "position_ids": np.tile(np.arange(past, past + tokens), (batch, 1)),
    }
    for name in names:
        if name not in given:
            length = past if name.startswith("past") else frames
            shape = (batch, size.kv_heads, length, size.depth)
            given[name] = rng.standard_normal(shape, np.float32)
    return {name: given[name] for name in names}
