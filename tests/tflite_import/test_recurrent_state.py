"""Recurrent layers whose variable tensors carry over from call to call."""

import copy
import itertools
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from support import tflite_cases_recurrent
from support.tflite_cases_layers import loop
from support.tflite_catalogue import CASES
from support.tflite_models import Graph, Op, chain, constant, file_of, given, options, result
from support.tflite_oracle import assert_same, run

import tilework as tw
from tilework.runtime.executor import Executor

RECURRENT = [case for case in CASES if case.op.endswith(("LSTM", "RNN", "SVDF"))]
ONE = np.ones((1, 1, 1), "float32")


def stream(data, inputs, calls):
    """What one of LiteRT's interpreters gives for the same inputs, again and again."""
    oracle = Interpreter(
        model_content=data, experimental_op_resolver_type=OpResolverType.BUILTIN_REF
    )
    oracle.allocate_tensors()
    for _ in range(calls):
        for detail, array in zip(oracle.get_input_details(), inputs, strict=True):
            oracle.set_tensor(detail["index"], array)
        oracle.invoke()
        yield [oracle.get_tensor(detail["index"]) for detail in oracle.get_output_details()]


def variable():
    return result(shape=(1, 1), fields={"isVariable": True})


def adding(x, total=None):
    """An RNN of one unit that gives the running sum of its inputs."""
    weights = [constant(np.float32(value)) for value in ([[1]], [[1]], [0])]
    inputs = [x, *weights, total or variable()]
    return Op("UNIDIRECTIONAL_SEQUENCE_RNN", inputs, [result()], options("SequenceRNN"))


def adder(signature=(1, 1, 1), device="reference", **settings):
    x = given(np.ones(np.abs(signature), "float32"), name="x", fields={"shapeSignature": signature})
    return tw.load(file_of(chain(adding(x))), device=device, **settings)


def totals(model, calls, x=ONE):
    return [np.asarray(model(x)).ravel()[-1] for _ in range(calls)]


def check(case, seed, device, **settings):
    data, inputs = case.model(seed)
    model = tw.load(data, device=device, **settings)
    wanted = list(stream(data, inputs, 3))
    for want in wanted:
        assert_same(run(model, inputs), want, 2 * case.tolerance)
    model.reset()
    assert_same(run(model, inputs), wanted[0], case.tolerance)


@pytest.mark.parametrize("case", RECURRENT, ids=str)
def test_every_layer_carries_on_as_litert_does(case, monkeypatch):
    for seed in range(3):
        check(case, seed, "reference", stateful=True)
    monkeypatch.setattr(tflite_cases_recurrent, "STEPS", 1)
    for seed in range(3):
        check(case, seed, "reference")


def test_an_integer_lstm_carries_on_bit_for_bit(device):
    case = next(case for case in RECURRENT if (case.op, case.dtype) == ("LSTM", "int8"))
    check(case, 0, device)


@pytest.mark.parametrize(
    ("signature", "steps", "stateful", "wanted"),
    [
        ((1, 1, 1), 1, None, [1, 2, 3]),
        ((-1, 1, 1), 1, None, [1, 2, 3]),
        ((1, 1, 1), 1, False, [1, 1, 1]),
        ((1, 2, 1), 2, None, [2, 2, 2]),
        ((1, 2, 1), 2, True, [2, 4, 6]),
        ((1, -1, 1), 1, None, [1, 1, 1]),
        ((1, -1, 1), 3, True, [3, 6, 9]),
    ],
)
def test_which_layers_carry_on(signature, steps, stateful, wanted):
    model = adder(signature, stateful=stateful)
    assert (len(model.inputs), len(model.outputs)) == (1, 1)
    assert totals(model, 3, np.ones((1, steps, 1), "float32")) == wanted


@pytest.mark.parametrize(("steps", "wanted"), [(1, [1, 3, 6]), (2, [3, 3, 3])])
def test_a_layer_whose_input_has_no_declared_shape(steps, wanted):
    x = given(np.ones((1, steps, 1), "float32"))
    first = adding(x)
    model = tw.load(file_of(chain(first, adding(first.outputs[0]))), device="reference")
    assert totals(model, 3, x.data) == wanted


def test_other_layers_see_a_variable_as_it_is_when_they_run():
    x, total, before = given(ONE), variable(), result()
    ops = [Op("NEG", [total], [before]), adding(x, total), adding(x, total)]
    data = file_of(Graph(ops, [x], [before, ops[2].outputs[0], total]))
    model = tw.load(data, device="reference")
    for want in stream(data, [ONE], 3):
        assert_same(run(model, [ONE]), want, 0)


@pytest.mark.parametrize(("stateful", "wanted"), [(None, [4, 20]), (False, [4, 4])])
def test_a_layer_in_a_loop_carries_on_from_trip_to_trip(stateful, wanted):
    graphs = loop(given(np.int32(0)), given(ONE), trips=3)
    body = next(graph for graph in graphs[1:] if len(graph.outputs) > 1)
    body.ops.append(adding(body.inputs[1]))
    body.outputs = [body.outputs[0], body.ops[-1].outputs[0]]
    model = tw.load(file_of(*graphs), device="reference", stateful=stateful)
    # The trips take 1 to 1, 2 and 4, and then 1 to 5, 10 and 20.
    assert [model(np.int32(0), ONE)[1].item() for _ in range(2)] == wanted


def test_arrays_and_tensors_share_one_stream(device):
    model, x = adder(device=device), tw.tensor(ONE, device=device)
    assert [*totals(model, 2), *totals(model, 2, x), *totals(model, 1)] == [1, 2, 3, 4, 5]
    model(ONE)[:] = 100
    assert totals(model, 1) == [7]


def test_only_a_call_that_succeeds_advances_the_state(device, monkeypatch, own_cache):
    model, inputs = adder(device=device), {"x": ONE}
    assert totals(model, 1) == [1]
    model.prepare({"x": ONE.shape})
    assert model.profile(inputs) and model.verify(inputs).ok and model.memory(inputs)
    model.tune(inputs, budget=0)
    model.close()

    def interrupted(*arguments, real=Executor.run, **settings):
        real(*arguments, **settings)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Executor, "run", interrupted)
        model(ONE)
    assert totals(model, 1) == [2]


def test_a_new_batch_size_starts_from_zeros_and_can_be_prepared(monkeypatch):
    model = adder((-1, 1, 1))
    assert totals(model, 2) == [1, 2]
    model.prepare({"x": (3, 1, 1)})
    with monkeypatch.context() as patch:
        patch.setattr(Executor, "_plan", None)
        assert totals(model, 3, np.ones((3, 1, 1), "float32")) == [1, 2, 3]
    assert totals(model, 2) == [1, 2]


def test_a_pickle_keeps_the_option_and_not_the_state():
    model, x = adder((1, 2, 1), stateful=True), np.ones((1, 2, 1), "float32")
    assert totals(model, 1, x) == [2]
    assert totals(pickle.loads(pickle.dumps(model)), 2, x) == [2, 4]
    assert totals(model, 1, x) == [4]


def test_a_copy_has_a_state_of_its_own():
    model = adder()
    assert totals(model, 2) == [1, 2]
    assert totals(copy.copy(model), 1) == [1]
    assert totals(model, 1) == [3]


@pytest.mark.parametrize("by_name", [False, True])
def test_an_interrupt_at_any_line_of_the_interface_leaves_the_state(by_name):
    model = adder()
    total = totals(model, 1)[0]

    def trace(frame, event, _):
        if event == "line" and next(lines) == moment:
            raise KeyboardInterrupt
        return trace if frame.f_globals["__name__"].startswith("tilework.api") else None

    for moment in itertools.count():  # noqa: B007
        lines, before = itertools.count(), sys.gettrace()
        sys.settrace(trace)
        try:
            model.run({"x": ONE}) if by_name else model(ONE)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(before)
        total += 1
        assert totals(model, 1) == [total]
    assert moment > 20


def test_a_state_that_the_device_lost_asks_for_a_reset(device, monkeypatch):
    model, x = adder(device=device), tw.tensor(ONE, device=device)
    assert totals(model, 1, x) == [1]
    with monkeypatch.context() as patch, pytest.raises(tw.DeviceError):
        patch.setattr(device, "launch", lambda launches: None)
        model(x).numpy()
    with pytest.raises(tw.DeviceError, match=r"reset\(\)"):
        model(ONE)
    model.reset()
    assert totals(model, 2) == [1, 2]


def test_threads_take_turns_in_one_stream():
    model = adder()
    with ThreadPoolExecutor(4) as pool:
        seen = [x for part in pool.map(totals, [model] * 4, [100] * 4) for x in part]
    assert sorted(seen) == list(range(1, 401))


@pytest.mark.parametrize("specs", [(), (tw.Spec((1, 1, 1), "float32"),)])
def test_a_compiled_function_advances_the_models_that_it_calls(specs, device):
    first, second = adder(), adder()
    inner = tw.compile(lambda x: first(first(x) * 0 + x), *specs, device="reference")
    outer = tw.compile(lambda x: inner(x) + 100 * second(x), *specs, device=device)
    assert totals(outer, 2, tw.tensor(ONE, device=device)) == [102, 204]
    assert totals(first, 1) == [5]
    assert totals(outer, 1) == [307]
    inner.reset()
    assert totals(outer, 1) == [402]
    outer.reset()
    assert totals(outer, 1) == [102]


def test_a_compiled_function_may_reset_a_model():
    model = adder()

    def twice_from_zero(x):
        model.reset()
        return model(model(x))

    assert totals(tw.compile(twice_from_zero, device="reference"), 2) == [2, 2]
    assert totals(model, 1) == [3]


def test_a_function_that_loads_a_stateful_model_each_time_is_refused():
    with pytest.raises(tw.InputError, match="load it outside"):
        tw.compile(lambda x: adder()(x), device="reference")(ONE)


def test_stateful_is_a_bool_or_none():
    with pytest.raises(tw.InputError, match="stateful must be"):
        adder(stateful="yes")
