"""torchvision's ResNet-50 and MobileNetV2, and MiniLM's encoder, as ONNX with random weights."""

import math

import numpy as np
from onnx import TensorProto, helper, numpy_helper


class _Builder:
    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.nodes, self.weights = [], []

    def node(self, operator, *inputs, **attributes):
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        name = f"{operator.lower()}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [name], name, **attributes))
        return name

    def random(self, shape, spread):
        return self.rng.standard_normal(shape, np.float32) * np.float32(spread)

    def around(self, centre, size):
        return (centre * self.rng.uniform(0.8, 1.2, size)).astype(np.float32)

    def conv(self, x, channels, filters, size, stride=1, groups=1, gain=1.0):
        """With batch norm, whose statistics keep the activations near unit size."""
        shape = (filters, channels // groups, size, size)
        weights = self.random(shape, math.sqrt(2 / math.prod(shape[1:])))
        geometry = {"strides": [stride] * 2, "pads": [size // 2] * 4, "kernel_shape": [size] * 2}
        y = self.node("Conv", x, weights, group=groups, **geometry)
        scale, variance = self.around(gain, filters), self.around(1, filters)
        shift, mean = self.random(filters, 0.1), self.random(filters, 0.1)
        return self.node("BatchNormalization", y, scale, shift, mean, variance)

    def dense(self, x, inputs, outputs):
        product = self.node("MatMul", x, self.random((inputs, outputs), inputs**-0.5))
        return self.node("Add", product, self.random(outputs, 0.1))

    def classifier(self, x, channels):
        pooled = self.node("Flatten", self.node("GlobalAveragePool", x))
        weights = self.random((1000, channels), channels**-0.5)
        scores = self.node("Gemm", pooled, weights, self.random(1000, 0.1), transB=1)
        return self.model(scores, ["batch", 3, 224, 224], ["batch", 1000])

    def model(self, output, input_shape, output_shape):
        ends = (
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)]
            for name, shape in (("input", input_shape), (output, output_shape))
        )
        graph = helper.make_graph(self.nodes, "network", *ends, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)

    def _constant(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(self.weights)}"))
        return self.weights[-1].name


def resnet50():
    net = _Builder()
    x = net.node("Relu", net.conv("input", 3, 64, 7, 2))
    x = net.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    channels = 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            y = net.node("Relu", net.conv(x, channels, width, 1))
            y = net.node("Relu", net.conv(y, width, width, 3, stride))
            y = net.conv(y, width, 4 * width, 1, gain=0.25)
            if block == 0:
                x = net.conv(x, channels, 4 * width, 1, stride, gain=0.7)
            x, channels = net.node("Relu", net.node("Add", y, x)), 4 * width
    return net.classifier(x, channels)


def residual_stack(blocks, channels=16):
    """Eleven layers to a block, so that 16 blocks have as many as ResNet-50."""
    net = _Builder()
    x = net.conv("input", 3, channels, 7, 4)
    for _ in range(blocks):
        y = x
        for size in (1, 3, 1):
            y = net.node("Relu", net.conv(y, channels, channels, size, gain=0.25))
        x = net.node("Relu", net.node("Add", y, x))
    return net.classifier(x, channels)


def mobilenet_v2():
    net = _Builder()

    def relu6(x):
        return net.node("Clip", x, np.float32(0), np.float32(6))

    x, channels = relu6(net.conv("input", 3, 32, 3, 2)), 32
    stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    for filters, blocks, stride in stages:
        for block in range(blocks):
            wide = channels if filters == 16 else 6 * channels
            y = x if wide == channels else relu6(net.conv(x, channels, wide, 1))
            y = relu6(net.conv(y, wide, wide, 3, 1 if block else stride, groups=wide))
            y = net.conv(y, wide, filters, 1, gain=0.4 if block else 0.7)
            x, channels = net.node("Add", x, y) if block else y, filters
    return net.classifier(relu6(net.conv(x, channels, 1280, 1)), 1280)


def encoder(layers=6, width=384, heads=12):
    net, x = _Builder(), "input"

    def split(y, order):
        parts = net.node("Reshape", net.dense(y, width, width), np.array([0, 0, heads, -1]))
        return net.node("Transpose", parts, perm=order)

    def normalised(y, residual):
        scale, shift = net.around(1, width), net.random(width, 0.1)
        return net.node("LayerNormalization", net.node("Add", y, residual), scale, shift)

    for _ in range(layers):
        scores = net.node("MatMul", split(x, [0, 2, 1, 3]), split(x, [0, 2, 3, 1]))
        shares = net.node("Softmax", net.node("Mul", scores, np.float32((heads / width) ** 0.5)))
        mixed = net.node("MatMul", shares, split(x, [0, 2, 1, 3]))
        joined = net.node("Reshape", net.node("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, -1])
        x = normalised(net.dense(joined, width, width), x)
        wide = net.dense(x, width, 4 * width)
        gate = net.node("Erf", net.node("Div", wide, np.float32(2**0.5)))
        gated = net.node("Mul", wide, net.node("Add", gate, np.float32(1)))
        x = normalised(net.dense(net.node("Mul", gated, np.float32(0.5)), 4 * width, width), x)
    return net.model(x, ["batch", "tokens", width], ["batch", "tokens", width])


NETWORKS = {"ResNet-50": resnet50, "MobileNetV2": mobilenet_v2}


def images(batch):
    return np.random.default_rng(1).standard_normal((batch, 3, 224, 224), np.float32)
