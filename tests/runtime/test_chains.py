"""Launches that are chained give the bits that they give one by one."""

from types import SimpleNamespace

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from support.environment import open_device
from support.pretend import PROFILES

import tilework as tw
from tilework.backends.device import Region
from tilework.backends.opencl.runtimes import POCL
from tilework.core.errors import DeviceError
from tilework.core.kernel import KernelText
from tilework.core.spec import Form
from tilework.graph import build as g
from tilework.graph.graph import Graph
from tilework.graph.value import placeholder
from tilework.kernels.chaining import may_link
from tilework.kernels.codegen.launch import Kernel
from tilework.runtime import chains
from tilework.runtime.planning import Traced, make_plan
from tilework.runtime.routines import RoutineCache
from tilework.runtime.tuning import CANDIDATES
from tilework.runtime.tuning.bench import Bench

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
    if POCL in real.identity:
        pytest.skip("PoCL miscompiles a chain's barriers, which are in branches within a loop")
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
    monkeypatch.setattr(chains, "chains_of", lambda kernels, _: [None] * len(kernels))
    apart = tw.compile(layers, device=chaining, precision=precision)
    for x, got in zip(inputs, results, strict=True):
        assert_close(got, x, tolerance)
        assert np.array_equal(got, apart(x))
    assert 8 * chained <= queued[-1]


def test_small_weights_share_a_buffer(chaining, monkeypatch):
    written, write = [], chaining.write
    model, x = tw.compile(layers, device=chaining), rows(37)
    monkeypatch.setattr(chaining, "write", lambda at, data: written.append(at) or write(at, data))
    assert_close(model(x), x)
    weights = [at for at in written if at.nbytes >= WEIGHTS[0].nbytes]
    assert len(weights) >= len(WEIGHTS)
    assert len({at.buffer for at in weights}) == 1


def test_a_chain_follows_the_callers_tensors(chaining):
    model, inputs = tw.compile(layers, device=chaining), [rows(37) for _ in range(4)]
    results = [model(tw.tensor(x, device=chaining)) for x in inputs]
    for x, got in zip(inputs, results, strict=True):
        assert_close(got.numpy(), x)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_no_link_sees_what_an_earlier_call_left(chaining, precision):
    """The calls alternate, so a read that comes too early, or from a stale cache, changes bits."""
    model = tw.compile(layers, device=chaining, precision=precision)
    inputs = [tw.tensor(rows(800), device=chaining) for _ in range(2)]
    wanted = [model(x).numpy() for x in inputs]
    for _ in range(5 if chaining.id == "chains" else 300):
        results = [model(x) for x in inputs]
        assert all(map(np.array_equal, (x.numpy() for x in results), wanted))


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


def test_a_chain_that_does_not_compile_is_launched_apart(chaining, queued, own_cache, monkeypatch):
    real = chaining.compile

    def refusing(sources):
        built = iter(real([x for x in sources if x.name != "chain"]))
        return [DeviceError("too long") if x.name == "chain" else next(built) for x in sources]

    monkeypatch.setattr(chaining, "compile", refusing)
    assert_close(tw.compile(layers, device=chaining)(x := rows(37)), x)
    assert queued[-1] >= 3 * len(WEIGHTS)
    assert tw.compile(layers, device=chaining).tune({"x": x}, budget=0).kernels > 0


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


def test_tuning_keeps_a_model_chained_and_right(chaining, queued, own_cache, monkeypatch):
    def layer(x):
        return tw.tanh(x @ WEIGHTS[0]) @ WEIGHTS[1]

    monkeypatch.setitem(CANDIDATES, "rapid", 3)
    model, x = tw.compile(layer, device=chaining), rows(37)
    before = model(x)
    report = model.tune({"x": x}, mode="rapid")
    assert (report.candidates, report.discarded) == (6, 0)
    np.testing.assert_allclose(model(x), before, atol=1e-6)
    assert queued[-1] == 1


def test_a_step_of_open_size_is_not_timed_as_a_link(chaining, own_cache, monkeypatch):
    timed, seconds = [], Bench.seconds

    def noting(bench, plans, *tensors):
        timed.extend(bool(call.chain) for x in plans for call in x.plan.steps[0].calls)
        return seconds(bench, plans, *tensors)

    monkeypatch.setattr(Bench, "seconds", noting)
    model = tw.compile(lambda x: tw.tanh(x @ WEIGHTS[0]) @ WEIGHTS[1], device=chaining)
    model(rows(36))
    model.tune({"x": rows(37)}, budget=0)
    assert timed == [False, False]


def test_an_interrupted_binding_leaves_the_kernel_no_buffer(chaining, monkeypatch):
    """A driver may look at every argument of a launch, even at one that has since been freed."""
    recordings, given, strikes, launch = [], {}, [], chaining.launch
    monkeypatch.setattr(chaining, "launch", lambda x: recordings.append(x) or launch(x))
    model = tw.compile(lambda x: tw.tanh(x @ WEIGHTS[0]) @ WEIGHTS[1], device=chaining)
    model(rows(37))

    def set_arg(index, memory):
        if strikes:
            raise strikes.pop()
        given[index] = memory

    (links,), link = recordings[-1].queued, recordings[-1][0]
    monkeypatch.setattr(links, "kernel", SimpleNamespace(set_arg=set_arg))
    link.bind(0, region := Region(chaining.allocate(256), 0, 256))
    assert any(x is region.buffer.memory for x in given.values())
    strikes.append(KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        link.bind(0, None)
    link.bind(0, None)
    assert not any(x is region.buffer.memory for x in given.values())


@pytest.mark.parametrize(("group_size", "is_link"), [(256, True), (512, False)])
def test_a_large_group_is_no_link(group_size, is_link):
    """Beside a long recurrence's 512 work-items, a product would have half of its registers."""
    text = KernelText("any", ("y",), (), group_size, "", "", "")
    assert may_link(Kernel(text, 1, (), Form((8,), np.dtype("f4"))), PROFILES["chains"]) == is_link


@pytest.mark.parametrize(("size", "are_links"), [(1 << 12, True), (1 << 22, False)])
def test_a_step_that_waits_for_memory_is_no_link(size, are_links):
    x = placeholder(Form((8, size), np.dtype("f4")))
    graph = Graph((x,), (g.reduce("max", g.reduce("sum", x, 0) * g.reduce("max", x, 0), 0),))
    plan, _ = make_plan(Traced(graph), RoutineCache(PROFILES["chains"]))
    assert {bool(call.chain) for call in plan.steps[0].calls} == {are_links}


def chosen(kinds, operators=1000):
    """For each launch, the kernels of its chain. A dot is a launch that cannot be a link."""
    body = "+" * operators
    links = [KernelText(x, ("y",), (), 64, "", "", body) if x != "." else None for x in kinds]
    found = chains.chains_of(links, PROFILES["chains"])
    return ["".join(text.name for text in x.kernels) if x else "" for x in found]


@pytest.mark.parametrize("period", ["ab", "abcde", "abcdefg", "abcdefghijklm"])
def test_repeated_layers_compile_each_kernel_about_once(period):
    found = chosen("xyz" + period * 9)
    assert sum(map(len, set(found))) <= 2 * len(period) + 6
    assert found.count("") <= 9


@pytest.mark.parametrize(("operators", "kernels"), [(9000, 6), (500, 10), (1, 16)])
def test_a_chain_has_more_kernels_if_they_are_short(operators, kernels):
    assert len(chosen("abcdefghijklmnopqrstuvwxyz", operators)[0]) == kernels


def test_a_link_with_no_neighbour_is_left_to_itself():
    assert chosen("abc.ab..c") == ["abc"] * 3 + ["", "abc", "abc", "", "", ""]
