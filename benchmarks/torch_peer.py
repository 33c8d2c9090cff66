"""The networks in PyTorch, as CUDA graphs: the vendor's kernels with no launch overhead."""

import copy

import torch
import torch.nn.functional as F
from onnx import helper, numpy_helper

torch.backends.cudnn.benchmark = True
torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False

_OPERATORS = {
    "Conv": lambda x, w, b, strides, pads, group, **_: F.conv2d(
        x, w, b, strides, pads[0], 1, group
    ),
    "Relu": F.relu_,
    "Clip": lambda x, *_: F.relu6(x, inplace=True),
    "Add": torch.add,
    "MaxPool": lambda x, kernel_shape, strides, pads: F.max_pool2d(
        x, kernel_shape, strides, pads[0]
    ),
    "GlobalAveragePool": lambda x: F.adaptive_avg_pool2d(x, 1),
    "Flatten": lambda x: x.flatten(1),
    "Gemm": lambda x, w, b, **_: F.linear(x, w, b),
}


def convolutional(model, precision):
    """Batch norm is folded. In fp16 the layout is channels last, as cuDNN prefers."""
    dtype = torch.float16 if precision == "fp16" else torch.float32
    layout = torch.channels_last if precision == "fp16" else torch.contiguous_format
    stored, layers = _weights(model), []
    for node in model.graph.node:
        if node.op_type == "BatchNormalization":
            scale, shift, mean, variance = (stored[name] for name in node.input[1:])
            factor = scale / torch.sqrt(variance + 1e-5)
            function, (x, weights), _, attributes = layers.pop()
            stored[weights] = (stored[weights] * factor.view(-1, 1, 1, 1)).to(memory_format=layout)
            stored[node.name] = shift - mean * factor
            layers.append((function, [x, weights, node.name], node.output[0], attributes))
        else:
            attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
            layers.append((_OPERATORS[node.op_type], list(node.input), node.output[0], attributes))
    stored = {name: tensor.to(dtype) for name, tensor in stored.items()}

    def forward(x):
        values = {**stored, "input": x.to(dtype, memory_format=layout)}
        for function, inputs, output, attributes in layers:
            values[output] = function(*(values[name] for name in inputs), **attributes)
        return values[output].float()

    return forward


def encoder(model, heads=12):
    """With PyTorch's fused attention, GELU and layer norm."""
    stored = [x for x in _weights(model).values() if x.is_floating_point() and x.ndim]

    def forward(x):
        weights = iter(stored)

        def dense(y):
            return F.linear(y, next(weights).T, next(weights))

        def normalised(y):
            return F.layer_norm(y, y.shape[-1:], next(weights), next(weights))

        for _ in range(len(stored) // 16):
            q, k, v = (dense(x).unflatten(-1, (heads, -1)).transpose(1, 2) for _ in "qkv")
            mixed = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
            x = normalised(dense(mixed) + x)
            x = normalised(dense(F.gelu(dense(x))) + x)
        return x

    return forward


def in_halves(module, x):
    """A module's eager and compiled forms in fp16, with their input. Images are channels last."""
    module, x = copy.deepcopy(module).half(), x.half() if x.is_floating_point() else x
    if x.ndim == 4:
        module, x = (y.to(memory_format=torch.channels_last) for y in (module, x))
    yield "eager", module, x
    torch.compiler.reset()
    yield "compiled", torch.compile(module, dynamic=False), x


def captured(forward, source):
    """A CUDA graph, and the tensor that it writes. The caller keeps the arguments alive."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.no_grad():
        with torch.cuda.stream(stream):
            for _ in range(3):
                forward(source)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            return graph, forward(source)


def as_cuda_graph(forward, example):
    """Two functions from a host array to a host array. The second copies through pinned memory."""
    source = torch.from_numpy(example).cuda()
    graph, result = captured(forward, source)

    def replay(array, alive=forward):
        source.copy_(torch.from_numpy(array))
        graph.replay()
        return result.cpu().numpy()

    inward, outward = (x.cpu().pin_memory() for x in (source, result))

    def replay_pinned(array):
        source.copy_(inward.copy_(torch.from_numpy(array)), non_blocking=True)
        graph.replay()
        return outward.copy_(result).clone().numpy()

    return replay, replay_pinned


def _weights(model):
    return {x.name: torch.tensor(numpy_helper.to_array(x)).cuda() for x in model.graph.initializer}
