"""Block-quantized weights take no more of the device than of the file, whatever reads them."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from support.onnx_models import MICROSOFT, assert_close, model_of, session
from support.plans import counted_plans
from support.pretend import with_buffers

import tilework as tw

WORDS, WIDTH, BLOCK = 1008, 256, 32
node = helper.make_node


def tied(form, dtype=np.float32):
    """A table that is gathered from and then multiplied by, and the bytes that it has."""
    rng = np.random.default_rng(0)
    codes = rng.integers(256, size=(WORDS, WIDTH // 2), dtype=np.uint8)
    scales = rng.uniform(0.01, 0.02, (WORDS, WIDTH // BLOCK)).astype(dtype)
    zeros = rng.integers(256, size=(WORDS, WIDTH // BLOCK // 2), dtype=np.uint8)
    constants, blocks = {"w": codes, "s": scales, "z": zeros}, {"block_size": BLOCK}
    if form == "operators":
        constants["shape"] = np.array([WORDS, -1, BLOCK // 2])
        nodes = [
            node("GatherBlockQuantized", ["w", "ids", "s", "z"], "x", domain=MICROSOFT, **blocks),
            node("Reshape", ["w", "shape"], "b"),
            node("MatMulNBits", "xbsz", "y", domain=MICROSOFT, K=WIDTH, N=WORDS, **blocks),
        ]
    else:
        for name, shape in (("w", (WORDS, WIDTH)), ("z", scales.shape)):
            raw = constants[name].tobytes()
            constants[name] = helper.make_tensor(name, TensorProto.INT4, shape, raw, True)
        nodes = [
            node("DequantizeLinear", "wsz", "t", axis=1, **blocks),
            node("Gather", ["t", "ids"], "x"),
            node("Gemm", "xt", "y", transB=1),
        ]
    model = model_of(nodes, {"ids": np.zeros(1, np.int64)}, constants=constants)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "tokens"
    return model, codes.nbytes + scales.nbytes + zeros.nbytes


def check(model, nbytes, device, counts, precision="fp32", tolerance=1e-4):
    loaded = tw.load(model.SerializeToString(), device=device, precision=precision)
    with counted_plans() as plans:
        for count in counts:
            inputs = {"ids": np.arange(count) * 331 % WORDS - 5}
            want = session(model).run(None, inputs)
            assert_close(list(loaded.run(inputs).values()), want, tolerance)
    held = {x.digest: x.form.nbytes for plan in plans for x in plan.weights.values()}
    assert 0.9 * nbytes < sum(held.values()) <= 1.15 * nbytes
    return loaded


@pytest.mark.parametrize("form", ["operators", "dequantized"])
def test_all_plans_and_a_gather_share_one_packed_copy(one_device, form):
    check(*tied(form), one_device, (1, 20, 13))


@pytest.mark.slow
def test_a_table_beyond_one_buffer_is_shared_in_parts(one_device):
    check(*tied("operators"), with_buffers(one_device, 1 << 16), (1, 3))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["operators", "dequantized"])
def test_on_each_device_and_in_halves(device, form):
    check(*tied(form), device, (1, 20, 13))
    check(*tied(form), device, (1, 70), "fp16", 2e-3)
    check(*tied(form, np.float16), device, (1, 70), "fp32", 2e-3)


def test_blocks_down_the_columns_of_a_product(one_device):
    rng = np.random.default_rng(0)
    inputs = {"x": rng.standard_normal((3, 200), np.float32)}
    constants = {
        "w": rng.integers(-128, 128, (200, 21), np.int8),
        "s": rng.uniform(0.01, 0.02, (4, 21)).astype(np.float32),
    }
    nodes = [node("DequantizeLinear", "ws", "t", axis=0, block_size=64), node("MatMul", "xt", "y")]
    loaded = tw.load(
        model_of(nodes, inputs, constants=constants).SerializeToString(), device=one_device
    )
    want = inputs["x"] @ (constants["w"] * np.repeat(constants["s"].astype(float), 64, 0)[:200])
    np.testing.assert_allclose(loaded.run(inputs)["y"], want, atol=1e-4)
    assert "_q8_" in loaded.profile(inputs)[-1].kernel


def coded(name, codes, kind):
    return helper.make_tensor(name, getattr(TensorProto, kind), codes.shape, codes.ravel().tolist())


#: The type of the codes, their shape, that of the scales, the attributes, and what comes next.
BY_CHANNELS = {
    "columns": ("INT4", (250, 64), (64,), {"axis": 1}, ["Identity"]),
    "rows": ("UINT4", (64, 250), (64,), {"axis": 0}, ["Transpose"]),
    "one scale": ("INT4", (250, 64), (), {}, ["Identity"]),
    "one odd block": ("UINT4", (250, 64), (1, 64), {"axis": 0, "block_size": 250}, ["Identity"]),
    "blocks as rows": ("INT4", (128, 128), (128,), {"axis": 0}, ["Reshape", "Transpose"]),
    "bytes": ("INT8", (256, 1024), (1024,), {"axis": 1}, ["Identity"]),
}


@pytest.mark.parametrize("name", BY_CHANNELS)
def test_a_scale_for_each_channel_is_one_block_a_row(one_device, name, own_cache, tmp_path):
    (kind, shape, scales, attributes, moves), rng = BY_CHANNELS[name], np.random.default_rng(0)
    bits = int(kind[-1])
    codes = rng.integers(2**bits, size=shape) - 2 ** (bits - 1) * (kind[0] == "I")
    constants = {
        "w": coded("w", codes, kind),
        "s": np.array(rng.uniform(0.01, 0.02, scales), np.float32),
        "z": coded("z", np.array(rng.integers(8, size=scales)), kind),
        "n": np.array([64, 256]),
    }
    nodes = [node("DequantizeLinear", "wsz", "0", **attributes)]
    nodes += [node(x, f"{i}n"[: 1 + (x == "Reshape")], f"{i + 1}") for i, x in enumerate(moves)]
    nodes += [node("MatMul", f"x{len(moves)}", "y")]
    inputs = {"x": rng.standard_normal((3, 250 if 250 in shape else 256), np.float32)}
    model = model_of(nodes, inputs, constants=constants)
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    for is_stored in (False, True):
        with counted_plans() as plans:
            loaded = tw.load(path, device=one_device)
            assert_close(list(loaded.run(inputs).values()), session(model).run(None, inputs))
        assert is_stored != bool(plans)
    assert loaded.memory(inputs).weights <= 1.15 * codes.size * bits / 8


def test_a_table_with_a_scale_for_each_row_is_held_once(device):
    rng = np.random.default_rng(0)
    codes = rng.integers(-8, 8, (WORDS, WIDTH))
    constants = {"w": coded("w", codes, "INT4"), "s": rng.uniform(0.01, 0.02, WORDS).astype("f4")}
    nodes = [
        node("DequantizeLinear", "ws", "t", axis=0),
        node("Gather", ["t", "ids"], "x"),
        node("Gemm", "xt", "y", transB=1),
    ]
    model = model_of(nodes, {"ids": np.zeros(1, np.int64)}, constants=constants)
    check(model, codes.size // 2 + 4 * WORDS, device, [1])


def test_coded_activations_still_meet_nibbles_as_integers(one_device):
    rng = np.random.default_rng(0)
    inputs, codes = {"x": rng.integers(-99, 99, (3, 64), np.int8)}, rng.integers(-8, 8, (64, 32))
    scales = rng.uniform(0.01, 0.02, 32).astype("f4")
    constants = {"w": coded("w", codes, "INT4"), "s": scales, "r": np.array(0.5, "f4")}
    nodes = [node("DequantizeLinear", *names) for names in (("xr", "a"), ("ws", "b"))]
    model = model_of([*nodes, node("MatMul", "ab", "y")], inputs, constants=constants)
    got = tw.load(model.SerializeToString(), device=one_device).run(inputs)["y"]
    np.testing.assert_array_equal(got, (inputs["x"] @ codes).astype("f4") * (scales / 2))


@pytest.mark.parametrize(("kind", "rows"), [(1, 1), pytest.param(0, 20, marks=pytest.mark.slow)])
def test_the_levels_of_bitsandbytes_stay_packed(device, kind, rows):
    rng = np.random.default_rng(0)
    inputs = {"x": rng.standard_normal((rows, WIDTH), np.float32)}
    constants = {"w": rng.integers(256, size=32 * WIDTH, dtype=np.uint8)}
    constants["s"] = rng.uniform(0.01, 0.02, WIDTH).astype(np.float32)
    sizes = {"K": WIDTH, "N": 64, "block_size": 64, "quant_type": kind}
    product = node("MatMulBnb4", "xws", "y", domain=MICROSOFT, **sizes)
    model = model_of([product], inputs, constants=constants)
    loaded = tw.load(model.SerializeToString(), device=device)
    assert_close(list(loaded.run(inputs).values()), session(model).run(None, inputs))
    assert loaded.memory(inputs).weights <= 1.15 * sum(x.nbytes for x in constants.values())


def test_plans_are_stored_tuned_and_verified(one_device, own_cache, tmp_path):
    (model, _), inputs = tied("operators"), {"ids": np.array([7])}
    (path := tmp_path / "tied.onnx").write_bytes(model.SerializeToString())
    want = session(model).run(None, inputs)
    tw.load(path, device=one_device).run(inputs)
    with counted_plans() as plans:
        loaded = tw.load(path, device=one_device)
        assert_close(list(loaded.run(inputs).values()), want, 1e-4)
    assert not plans
    assert loaded.verify(inputs).ok
    loaded.tune(inputs, budget=0.3)
    assert_close(list(loaded.run(inputs).values()), want, 1e-4)


@pytest.mark.parametrize("size", [1e-9, 1e5])
def test_weights_that_halves_cannot_hold(one_device, size):
    rng = np.random.default_rng(0)
    inputs = {"x": rng.standard_normal((40, 64), np.float32)}
    constants = {
        "w": rng.integers(256, size=(64, 2, 16), dtype=np.uint8),
        "s": np.full((64, 2), size, np.float32),
        "m": rng.standard_normal((64, 64), np.float32),
    }
    nodes = [
        node("MatMul", "xm", "a"),
        node("MatMulNBits", "aws", "b", domain=MICROSOFT, K=64, N=64, block_size=BLOCK),
        node("MatMul", "bm", "y"),
    ]
    model = model_of(nodes, inputs, constants=constants)
    got = tw.load(model.SerializeToString(), device=one_device, precision="fp16").run(inputs)["y"]
    (want,) = session(model).run(None, inputs)
    assert np.abs(got - want).max() < 3e-3 * np.abs(want).max()
