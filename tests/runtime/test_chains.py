"""Launches that are chained give the bits that they give one by one."""

import dataclasses

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from support.environment import open_device
from support.pretend import PROFILES

import tilework as tw
from tilework.core.errors import DeviceError
from tilework.core.kernel import KernelText
from tilework.core.spec import Form
from tilework.kernels.codegen.launch import Kernel
from tilework.runtime import planning
from tilework.runtime.chains import chains_of

RNG = np.random.default_rng(0)
WEIGHTS = (RNG.standard_normal((12, 48, 48)) / 5).astype("f4")


@pytest.fixture(scope="module")
def chaining():
    """The real thing where there is one."""
    real = open_device("opencl")
    if "chain" in real.capabilities.features:
        return real
    if real.kind == "gpu":
        pytest.skip("this GPU's groups may not be able to wait for each other")
    return open_device("chains")


@pytest.fixture
def queued(chaining, monkeypatch):
    """Grows by the number of launches that the driver is given for each replay."""
    counts, launch = [], chaining.launch

    def counted(launches):
        counts.append(len(getattr(launches, "queued", launches)))
        launch(launches)

    monkeypatch.setattr(chaining, "launch", counted)
    return counts


def layers(x, np=tw):
    for weights in WEIGHTS:
        y = np.tanh(x @ weights)
        x = x + y - np.max(y, axis=-1, keepdims=True) / 4 + np.mean(y, axis=0)
    return x


def rows(count):
    return RNG.standard_normal((count, 48)).astype("f4")


def assert_close(got, x, tolerance=1e-4):
    want = layers(x.astype("f8"), np)
    assert np.linalg.norm(got - want) <= tolerance * np.linalg.norm(want)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("fp16", 2e-2)])
def test_a_few_launches_give_the_bits_of_many(chaining, queued, monkeypatch, precision, tolerance):
    model, inputs = tw.compile(layers, device=chaining, precision=precision), [rows(37), rows(37)]
    results = [model(x) for x in inputs]
    chained = queued[-1]
    monkeypatch.setattr(planning, "chains_of", lambda kernels, _: [None] * len(kernels))
    apart = tw.compile(layers, device=chaining, precision=precision)
    for x, got in zip(inputs, results, strict=True):
        assert_close(got, x, tolerance)
        assert np.array_equal(got, apart(x))
    assert 8 * chained <= queued[-1]


def test_a_chain_follows_the_callers_tensors(chaining):
    model, inputs = tw.compile(layers, device=chaining), [rows(37) for _ in range(4)]
    results = [model(tw.tensor(x, device=chaining)) for x in inputs]
    for x, got in zip(inputs, results, strict=True):
        assert_close(got.numpy(), x)


def test_steps_of_a_chain_run_alone_too(chaining):
    model, x = tw.compile(layers, device=chaining), rows(37)
    assert model.verify({"x": x}).ok
    assert all(step.seconds > 0 for step in model.profile({"x": x}))
    assert_close(model(x), x)


def test_chained_launches_take_new_sizes(chaining, queued):
    """The sums have one group whatever the length, which is only an argument."""

    def pooled(x):
        total = tw.sum(x, axis=0, keepdims=True)
        for weights in WEIGHTS[:4]:
            total = total @ weights / x.shape[1] + tw.mean(x, axis=0)
        return total

    model = tw.compile(pooled, device=chaining)
    for count in (20, 21, 27, 22, 27):
        x = rows(count)
        want = x.sum(0, keepdims=True, dtype="f8")
        for weights in WEIGHTS[:4]:
            want = want @ weights / 48 + x.mean(0, dtype="f8")
        before = model.stats().launches
        np.testing.assert_allclose(model(x), want, atol=1e-5)
        assert queued[-1] < model.stats().launches - before


def test_an_overflow_inside_a_chain_is_noticed(chaining):
    def grown(x):
        for weights in WEIGHTS[:5]:
            x = x @ weights
        return x

    model, x = tw.compile(grown, device=chaining, precision="fp16"), rows(37)
    model(x)
    want = grown(x.astype("f8") * 1e4)
    assert np.abs(want).max() > 65504
    assert np.linalg.norm(model(x * 1e4) - want) <= 2e-2 * np.linalg.norm(want)


def test_a_chain_that_does_not_compile_is_launched_apart(chaining, queued, monkeypatch):
    real = chaining.compile

    def refusing(sources):
        built = iter(real([x for x in sources if x.kernels == 1 and x.name != "chain"]))
        return [DeviceError("too long") if x.name == "chain" else next(built) for x in sources]

    monkeypatch.setattr(chaining, "compile", refusing)
    assert_close(tw.compile(layers, device=chaining)(x := rows(37)), x)
    assert queued[-1] >= 3 * len(WEIGHTS)


def test_a_stored_plan_keeps_its_chains(chaining, queued, own_cache, tmp_path):
    names = ["x", *(f"y{i}" for i in range(4))]
    nodes = [helper.make_node("MatMul", [names[i], f"w{i}"], [names[i + 1]]) for i in range(4)]
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, [37, 48]) for n in names[::4])
    weights = [numpy_helper.from_array(WEIGHTS[i], f"w{i}") for i in range(4)]
    file = helper.make_model(helper.make_graph(nodes, "layers", [x], [y], weights))
    (path := tmp_path / "layers.onnx").write_bytes(file.SerializeToString())
    first = tw.load(path, device=chaining)(array := rows(37))
    again = tw.load(path, device=chaining)
    assert np.array_equal(again(array), first)
    assert (again.stats().plans, queued[-1]) == (0, 1)


def chosen(kinds, **changes):
    """For each launch, the kernels of its chain. A capital letter is a launch with `changes`."""

    def kernel(kind):
        text = KernelText(kind.lower(), ("y",), (), 64, "", "", "")
        small = Kernel(text, 4, (), Form((1,), np.dtype("f4")))
        return dataclasses.replace(small, **changes) if kind.isupper() else small

    chains = chains_of(list(map(kernel, kinds)), PROFILES["chains"])
    return ["".join(text.name for text in x.kernels) if x else "" for x in chains]


@pytest.mark.parametrize("period", ["ab", "abcde", "abcdefg", "abcdefghijklm"])
def test_repeated_layers_compile_each_kernel_about_once(period):
    chains = chosen("xyz" + period * 9)
    assert sum(map(len, set(chains))) <= 2 * len(period) + 6
    assert chains.count("") <= 9


@pytest.mark.parametrize("changes", [{"groups": 1000}, {"operations": 1 << 40}])
def test_a_large_launch_is_left_to_itself(changes):
    assert chosen("abcAabAc", **changes) == ["abc"] * 3 + ["", "abc", "abc", "", ""]
