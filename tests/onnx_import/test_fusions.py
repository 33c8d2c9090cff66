"""Blocks of networks as PyTorch exports them: their answers, and how few steps they take."""

import numpy as np
import pytest
from onnx import helper
from support.environment import open_device
from support.onnx_draws import Draw
from support.onnx_models import assert_close, model_of, one_node, session
from support.pretend import Pretender

import tilework as tw
from tilework.graph.fused import Fused


class Block:
    """Nodes are added by calling their operators' names. Arrays become constants."""

    def __init__(self, **inputs):
        self.inputs, self._nodes, self._constants = inputs, [], {}

    def __getattr__(self, operator):
        def add(*operands, **attributes):
            names = [x if isinstance(x, str) else self._constant(x) for x in operands]
            result = f"{operator}{len(self._nodes)}"
            self._nodes.append(helper.make_node(operator, names, [result], **attributes))
            return result

        return add

    def _constant(self, x):
        self._constants[name := f"constant{len(self._constants)}"] = np.asarray(x)
        return name

    def model(self, *outputs):
        return model_of(self._nodes, self.inputs, outputs, self._constants), self.inputs


def steps_taken(model, inputs, device, want=None, precision="fp32", **tolerance):
    with tw.load(model.SerializeToString(), device=device, precision=precision) as loaded:
        got = list(loaded.run(inputs).values())
        assert_close(got, want or session(model).run(None, inputs), **tolerance)
        return len(loaded.profile(inputs))


@pytest.mark.parametrize(("groups", "channels", "precision"), [(4, 24, "fp32"), (16, 16, "fp16")])
def test_a_group_norm_reads_its_image_twice(groups, channels, precision, device):
    draw = Draw(0)
    x = draw.floats(2, 16, 12, channels) + 20
    # The first pixel is the one that squares are taken about.
    x[1, 0, 0] = 900
    block, (scale, bias) = Block(x=x), draw.floats(2, channels, 1, 1)
    flat = block.Reshape(block.Transpose("x", perm=[0, 3, 1, 2]), [0, groups, -1])
    normal = block.InstanceNormalization(flat, np.ones(groups, "f"), np.zeros(groups, "f"))
    y = block.Add(block.Mul(block.Reshape(normal, [2, channels, 16, 12]), scale), bias)
    exact = x.astype(float).reshape(2, -1, groups, channels // groups)
    exact = (exact - exact.mean((1, 3), keepdims=True)) / exact.std((1, 3), keepdims=True)
    want = np.float32(exact.reshape(x.shape) * scale.ravel() + bias.ravel())
    model = block.model(block.Transpose(y, perm=[0, 2, 3, 1]))
    most = 3 + device.capabilities.gathers_slowly
    assert steps_taken(*model, device, [want], precision) <= most


@pytest.mark.parametrize(("side", "steps"), [(9, 4), (36, 5)])
def test_a_wide_gpus_group_norm_leaves_the_layers_around_it_in_halves(side, steps, one_device):
    draw = Draw(0)
    block = Block(x=draw.floats(2, side, side, 8))
    image = block.Conv(block.Transpose("x", perm=[0, 3, 1, 2]), draw.floats(8, 8, 1, 1))
    flat = block.Reshape(image, [0, 2, -1])
    normal = block.InstanceNormalization(flat, np.ones(2, "f"), np.zeros(2, "f"))
    y = block.Conv(block.Reshape(normal, [2, 8, side, side]), draw.floats(8, 8, 1, 1))
    model, inputs = block.model(block.Transpose(y, perm=[0, 2, 3, 1]))
    device = Pretender(one_device, "desktop")
    with tw.load(model.SerializeToString(), device=device, precision="fp16") as loaded:
        want = session(model).run(None, inputs)
        assert_close(list(loaded.run(inputs).values()), want, tolerance=2e-3)
        kernels = [step.kernel for step in loaded.profile(inputs)]
    assert len(kernels) == steps and kernels[0].startswith("conv_f16")


@pytest.mark.parametrize(("last_bits", "is_right"), [(3, True), (1 << 20, False)])
def test_a_norms_statistics_are_verified_as_floats(last_bits, is_right, one_device, monkeypatch):
    block, reference = Block(x=Draw(0).floats(2, 16, 12, 8)), Fused.reference
    first = block.Transpose("x", perm=[0, 3, 1, 2])
    normal = block.InstanceNormalization(first, np.ones(8, "f"), np.zeros(8, "f"))
    model, inputs = block.model(block.Transpose(normal, perm=[0, 2, 3, 1]))

    def nudged(step, *arrays):
        want = reference(step, *arrays)
        # A CPU gathers the statistics in a further step, which is a copy and so must be exact.
        computes = any(node.dtype == "float32" for node in step.nodes)
        return want + last_bits if want.dtype == "int32" and computes else want

    monkeypatch.setattr(Fused, "reference", nudged)
    assert tw.load(model.SerializeToString(), device=one_device).verify(inputs).ok == is_right


@pytest.mark.parametrize("is_shared", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_windows_and_rolls_take_no_steps(is_shared, device):
    draw = Draw(0)
    block = Block(x=draw.floats(2, 6, 8, 16))

    def rolled(y, shift):
        for axis in (1, 2):
            parts = (block.Slice(y, [a], [b], [axis]) for a, b in ((shift, 99), (0, shift)))
            y = block.Concat(*parts, axis=axis)
        return y

    def regrouped(y, split, joined):
        return block.Reshape(
            block.Transpose(block.Reshape(y, split), perm=[0, 1, 3, 2, 4, 5]), joined
        )

    normal = block.LayerNormalization("x", *draw.floats(2, 16))
    windows = regrouped(rolled(normal, 1), [2, 2, 3, 2, 4, 16], [8, 12, 16])
    # This bias tells the places of a window apart, so the order matters.
    mixed = block.Add(block.MatMul(windows, draw.floats(16, 16)), draw.floats(12, 16))
    y = block.Add("x", rolled(regrouped(mixed, [2, 2, 2, 3, 4, 16], [2, 6, 8, 16]), -1))
    y = block.LayerNormalization(y, *draw.floats(2, 16))
    steps = steps_taken(*block.model(y, *[normal, mixed] * is_shared), device)
    assert steps == 3 or is_shared


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_requantizing_is_a_table_or_nothing(dtype, device):
    codes = np.arange(512).astype(dtype).reshape(4, 128)
    block = Block(x=codes)

    def coded(y, scale, zero):
        parameters = np.float32(scale), np.array(zero, dtype)
        codes = block.QuantizeLinear(y, *parameters)
        return codes, block.DequantizeLinear(codes, *parameters)

    x = block.DequantizeLinear("x", np.float32(0.031), np.array(9, dtype))
    same, x = coded(block.Reshape(x, [8, 64]), 0.031, 9)
    _, share = coded(block.Sigmoid(x), 0.0041, 0)
    y, _ = coded(block.Transpose(block.Mul(x, share)), 0.017, 21)
    assert steps_taken(*block.model(same, y), device) <= 2


@pytest.mark.parametrize(
    ("depth", "zeros", "steps"),
    [
        (64, (127, -128), 3),
        (9, (0, 5), 3),
        pytest.param(257, (-128, 0), 3, marks=pytest.mark.slow),
        pytest.param(300, (-128, -128), None, marks=pytest.mark.slow),
    ],
)
def test_two_tensors_of_bytes_are_multiplied_exactly_as_halves(depth, zeros, steps, one_device):
    """The last is too deep for that. Matrix units are emulated, unless the device has them."""
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-128, 128, x, np.int8) for x in ((2, 19, depth), (2, depth, 24)))
    a[0], b[0] = 127, 127
    a[0, :, 0] = 126
    block = Block(a=a, b=b)
    model, inputs = block.model(block.MatMulInteger("a", "b", *map(np.int8, zeros)))
    has_them = "matrix" in one_device.capabilities.features
    device = one_device if has_them else open_device("desktop")
    with tw.load(model.SerializeToString(), device=device) as loaded:
        assert np.array_equal(loaded(a, b), (np.int32(a) - zeros[0]) @ (np.int32(b) - zeros[1]))
        kernels = [step.kernel for step in loaded.profile(inputs)]
    assert len(kernels) == steps if steps else not any("f16" in x for x in kernels)


@pytest.mark.parametrize(("zero", "rounds"), [(0, False), (7, False), (7, True)])
def test_attention_on_bytes_is_one_kernel_unless_its_shares_are_rounded(zero, rounds, one_device):
    q, k, v = np.random.default_rng(0).integers(-128, 128, (3, 1, 2, 9, 8), np.int8)
    block = Block(q=q, k=k, v=v)
    q, k, v = (block.DequantizeLinear(x, np.float32(0.01), np.int8(zero)) for x in "qkv")
    shares = block.Softmax(block.MatMul(q, block.Transpose(k, perm=[0, 1, 3, 2])))
    if rounds:
        parameters = np.float32(1 / 255), np.int8(-128)
        shares = block.DequantizeLinear(block.QuantizeLinear(shares, *parameters), *parameters)
    model, inputs = block.model(block.MatMul(shares, v))
    with tw.load(model.SerializeToString(), device=one_device) as loaded:
        assert_close(list(loaded.run(inputs).values()), session(model).run(None, inputs))
        kernels = [step.kernel for step in loaded.profile(inputs)]
    assert any(x.startswith("attention") for x in kernels) != rounds


@pytest.mark.parametrize("mode", ["linear", pytest.param("nearest", marks=pytest.mark.slow)])
def test_grid_sample_is_one_step(mode, device):
    draw = Draw(0)
    block = Block(x=draw.floats(2, 5, 6, 8), grid=draw.floats(2, 4, 3, 2))
    y = block.GridSample(block.Transpose("x", perm=[0, 3, 1, 2]), "grid", mode=mode)
    assert steps_taken(*block.model(block.Transpose(y, perm=[0, 2, 3, 1])), device) == 1


@pytest.mark.parametrize("dtype", ["float16", "uint8"])
def test_rows_that_end_inside_a_word(dtype, device):
    x = np.abs(40 * Draw(0).floats(5, 67)).astype(dtype)
    block = Block(x=x)
    lowered, padded = block.Sub("x", block.ReduceMin("x", [1])), block.Pad("x", [0, 1, 0, 1])
    want = [x - x.min(1, keepdims=True), np.pad(x, [(0, 0), (1, 1)])]
    steps_taken(*block.model(lowered, padded), device, want, tolerance=0)


def test_a_dense_layer_of_halves(device):
    x, weights = np.float16(Draw(0).floats(2, 9, 128)), np.float16(Draw(1).floats(128, 64))
    want = np.float16(x.astype(float) @ weights)
    steps_taken(*one_node("MatMul", x, weights), device, [want], tolerance=2e-3)


@pytest.mark.parametrize("batch", [1, 3])
def test_a_wide_gpu_squeezes_in_one_step_and_excites_in_another(batch, one_device):
    draw = Draw(0)
    block = Block(x=draw.floats(batch, 5, 7, 24))
    x = block.Transpose("x", perm=[0, 3, 1, 2])
    squeezed = block.Relu(block.Conv(block.GlobalAveragePool(x), draw.floats(4, 24, 1, 1)))
    gate = block.Sigmoid(block.Conv(squeezed, draw.floats(24, 4, 1, 1), draw.floats(24)))
    model = block.model(block.Transpose(block.Mul(gate, x), perm=[0, 2, 3, 1]))
    assert steps_taken(*model, Pretender(one_device, "desktop")) == 2
