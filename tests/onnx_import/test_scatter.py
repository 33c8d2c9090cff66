"""Scatters with so many updates that they are sorted, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import helper
from support.onnx_draws import Draw
from support.onnx_models import assert_close, assert_matches_runtime, model_of, one_node, run

from tilework.graph.build import scatter


@pytest.fixture
def always_sorted(monkeypatch):
    monkeypatch.setattr(scatter, "_MOST_COMPARISONS", 0)


def drawn(seed, reduction, dtype):
    draw, count = Draw(seed), Draw(seed).pick(1, 2, 7, 16, 33)

    def data(*shape):
        return (draw.floats(*shape) * 2).astype(np.int8).astype(dtype)

    if seed % 2:
        operands = data(3, 9, 2), draw.indices(-9, 8, 2, count, 2), data(2, count, 2)
        return one_node("ScatterElements", *operands, fed=3, axis=1, reduction=reduction)
    operands = data(4, 4, 3), draw.indices(-4, 3, count, 2), data(count, 3)
    return one_node("ScatterND", *operands, fed=3, reduction=reduction)


@pytest.mark.parametrize("dtype", ["float32", "int32", "uint8", "bool"])
@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min", "mean"])
def test_sorting_changes_no_answer(reduction, dtype, monkeypatch):
    cases = [drawn(seed, reduction, dtype) for seed in range(8)]
    if reduction != "mean" and dtype != "bool":
        for case in cases:
            assert_matches_runtime(*case)
    wanted = [run(*case) for case in cases]
    monkeypatch.setattr(scatter, "_MOST_COMPARISONS", 0)
    for case, want in zip(cases, wanted, strict=True):
        assert_close(run(*case), want)


@pytest.mark.parametrize(("seed", "reduction"), [(1, "none"), (3, "add")])
def test_a_sorted_scatter_on_the_device(device, always_sorted, seed, reduction):
    assert_matches_runtime(*drawn(seed, reduction, "float32"), device)


@pytest.mark.slow
def test_unpooling_a_whole_image(device):
    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    nodes = [
        helper.make_node("MaxPool", "x", "pi", **window),
        helper.make_node("MaxUnpool", "pi", "y", **window),
    ]
    inputs = {"x": Draw(0).floats(1, 16, 128, 128)}
    assert_matches_runtime(model_of(nodes, inputs), inputs, device, tolerance=0)
