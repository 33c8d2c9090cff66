"""Models that keep state in variables."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from support.tflite_cases_layers import loop, with_variable
from support.tflite_models import Op, constant, file_of, given, options, result
from support.tflite_oracle import assert_same, litert, run

import tilework as tw


def delay_line(initial):
    """Gives its last three inputs, and remembers two."""
    x = given(np.zeros(1, np.int8), 0.1, -5, name="x")
    old, new, output = (result("int8", 0.1, -5, shape=(size,)) for size in (2, 2, 3))
    output.name = "y"

    def use(variable):
        return [
            Op("READ_VARIABLE", variable, [old]),
            Op("CONCATENATION", [old, x], [output], options("Concatenation")),
            Op("SLICE", [output, [1], [2]], [new]),
            Op("ASSIGN_VARIABLE", [*variable, new], []),
        ]

    graphs = with_variable(constant(np.full(2, initial, np.int8), 0.1, -5), use)
    graphs[0].outputs = [output]
    return file_of(*graphs)


def test_a_variable_is_passed_from_call_to_call(device):
    data = delay_line(initial=-5)
    model = tw.load(data, device=device)
    assert (list(model.inputs), list(model.outputs)) == (["x", "memory"], ["y", "memory_next"])
    oracle = Interpreter(
        model_content=data, experimental_op_resolver_type=OpResolverType.BUILTIN_REF
    )
    oracle.allocate_tensors()
    spec = model.inputs["memory"]
    state = tw.full(spec.shape, 0, spec.dtype, device=device, quant=spec.quant)
    for x in np.int8([[7], [-90], [33], [1]]):
        y, state = model(x, state)
        oracle.set_tensor(oracle.get_input_details()[0]["index"], x)
        oracle.invoke()
        want = oracle.get_tensor(oracle.get_output_details()[0]["index"])
        np.testing.assert_array_equal(y.numpy(), want)


def test_a_first_state_that_the_caller_cannot_know_is_refused():
    with pytest.raises(tw.UnsupportedError, match="'memory' does not start as"):
        tw.load(delay_line(initial=9), device="reference")


def test_a_loop_that_counts_to_an_input_may_be_long():
    graphs = loop(given(np.int32(0)), given(np.float32([4, -4, 1])), trips=500)
    inputs = [tensor.data for tensor in graphs[0].inputs]
    data = file_of(*graphs)
    assert_same(run(tw.load(data, device="reference"), inputs), litert(data, inputs), 0)
