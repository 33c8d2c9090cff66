"""A model's weights are on the device once, whatever the sizes of its calls."""

import tracemalloc

import numpy as np
import pytest
from onnx import numpy_helper
from support.environment import open_device
from support.onnx_models import assert_close, parsed, session
from support.pretend import PROFILES
from support.steps import weights
from support.warm import onnx_model

import tilework as tw
from tilework.core.spec import Form
from tilework.core.types import FLOAT32
from tilework.graph import build as g
from tilework.graph.fused import Fused
from tilework.graph.graph import Graph
from tilework.graph.passes import lower
from tilework.graph.value import apply, placeholder
from tilework.kernels.catalogue import family_of
from tilework.kernels.codegen.blocks import in_panels
from tilework.kernels.codegen.buffers import Packed
from tilework.runtime import packing
from tilework.runtime.routines import Routine
from tilework.runtime.workspace import Workspace

DENSE = """g (float[B, N, 96] x) => (float[B, N, 96] y) {
    wide = MatMul (x, first)
    biased = Add (wide, bias)
    positive = Relu (biased)
    narrow = MatMul (positive, second)
    y = Add (narrow, x)
}"""
CLASSIFIER = """g (float[B, 32, H, W] x) => (float[B, 200, 1, 1] y) {
    features = Conv <pads = [1, 1, 1, 1]> (x, first, bias)
    pooled = GlobalAveragePool (features)
    y = Conv (pooled, second)
}"""
MODELS = {
    "dense": (
        DENSE,
        {"first": (96, 320), "bias": (320,), "second": (320, 96)},
        [(1, 1, 96), (1, 3, 96), (4, 70, 96)],
    ),
    "classifier": (
        CLASSIFIER,
        {"first": (128, 32, 3, 3), "bias": (128,), "second": (200, 128, 1, 1)},
        [(1, 32, 2, 2), (3, 32, 9, 11)],
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_plans_for_any_sizes_share_the_weights(device, name):
    text, shapes, calls = MODELS[name]
    rng, model = np.random.default_rng(0), parsed(text)
    arrays = {key: rng.standard_normal(x, np.float32) / 16 for key, x in shapes.items()}
    model.graph.initializer.extend(numpy_helper.from_array(x, key) for key, x in arrays.items())
    loaded, oracle = tw.load(model.SerializeToString(), device=device), session(model)
    for shape in calls:
        inputs = {"x": rng.standard_normal(shape, np.float32)}
        assert_close(list(loaded.run(inputs).values()), oracle.run(None, inputs))
    stored = sum(array.nbytes for array in arrays.values())
    assert stored <= loaded.memory(inputs).weights <= 1.15 * stored


def test_loading_and_packing_never_hold_a_second_copy_on_the_host(device, tmp_path):
    count, rng = 16, np.random.default_rng(0)
    arrays = {f"w{i}": rng.standard_normal((512, 512), np.float32) / 22 for i in range(count)}
    layers = "\n".join(f"x{i + 1} = MatMul (x{i}, w{i})" for i in range(count))
    model = onnx_model(f"g (float[1, 512] x0) => (float[1, 512] x{count}) {{{layers}}}", **arrays)
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    x = arrays["w0"][:1]
    # Otherwise the first use of a template would be counted.
    tw.load(path, device=device, stateful=False)(x)
    for _ in ("cold", "warm"):
        tracemalloc.start()
        got = tw.load(path, device=device)(x)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 1.7 * path.stat().st_size
        assert_close([got], session(model).run(None, {"x0": x}))


def large_buffers(function, rows, capabilities, choose, precision="fp32"):
    x = placeholder(Form((rows, 512), FLOAT32))
    lowered = lower(Graph((x,), (function(x),)), capabilities, precision)
    steps = [x for x in lowered.graph.nodes() if isinstance(x.op, Fused) and x.op.anchors]
    family = family_of(steps[0].op, capabilities)
    routines = (Routine(steps[0], family, choice) for choice in choose(family))
    tensors = (x for routine in routines for call in routine.calls for x in call.tensors)
    return {x.digest for x in tensors if x.is_constant and x.form.nbytes >= 512 * 512}


@pytest.mark.parametrize("profile", ["processor", "staging"])
def test_every_tiling_reads_the_same_buffer(profile):
    def layer(x):
        return g.matmul(x, weights((512, 320))) + weights((320,)) + weights((x.shape[0], 320))

    def some(family):
        return family.choices()[::29]

    def default(family):
        return [family.default()]

    capabilities = PROFILES[profile]
    found = large_buffers(layer, 2, capabilities, some)
    for rows in (5, 40, 150):
        found |= large_buffers(layer, rows, capabilities, default)
    assert len(found) == 1


def test_matrix_units_take_large_weights_at_every_size():
    def layer(x):
        return g.matmul(g.convert(x, "float16"), weights((512, 320), "float16"))

    capabilities = open_device("desktop").capabilities
    sizes = (large_buffers(layer, n, capabilities, lambda x: [x.default()]) for n in (1, 3, 900))
    assert len(set().union(*sizes)) == 1


def _shuffled(x):
    """Any few of its rows need most of a tensor that is computed."""
    order = np.random.default_rng(0).permutation(len(x))
    return g.take_clamped(g.constant(x[order] - 1) + 1, g.constant(order.argsort(), "int32"))


_TABLES = {
    "as it lies": lambda x: g.constant(x),
    "transposed": lambda x: g.transpose(g.constant(x.T.copy())),
    "joined": lambda x: g.concat([g.constant(x[:1001]), g.constant(x[1001:] - 1) + 1], 0),
    "shuffled": _shuffled,
}


@pytest.mark.parametrize("name", _TABLES)
@pytest.mark.parametrize("dtype", ["int8", "float16"])
def test_a_table_is_packed_in_pieces(device, monkeypatch, name, dtype):
    monkeypatch.setattr(packing, "_PIECE_BYTES", 1 << 13)
    rng = np.random.default_rng(0)
    table, after = (rng.integers(-99, 99, shape).astype(dtype) for shape in [(7007, 13), 5])
    pack = apply(Packed(), _TABLES[name](table), g.constant(after))
    workspace = device.holding(lambda: Workspace(device))
    held, got = workspace.weights([pack]), np.empty(pack.form.nbytes, "uint8")
    device.holding(lambda: device.read([(held[pack.digest].region, got)]))
    gap = bytes(-table.nbytes % 128)
    assert got.tobytes().startswith(table.tobytes() + gap + after.tobytes())
    pieces = len(list(packing.packing([pack])))
    assert pieces == 2 if name == "shuffled" else pieces > 10


def test_packing_a_table_of_blocks_holds_little_of_it():
    codes = np.random.default_rng(0).integers(0, 256, (1 << 15, 1024), "uint8")
    scales = g.constant(np.ones((len(codes), 1), "float16"))
    table = g.block_quantized(g.constant(codes), scales, bits=8, block=1024)
    tracemalloc.start()
    for _, _, job in packing.packing([apply(Packed(), in_panels(table.inputs[0]))]):
        job.result()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.75 * codes.nbytes
