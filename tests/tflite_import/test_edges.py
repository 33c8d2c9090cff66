"""Operators at the ends of their ranges, against LiteRT's reference kernels."""

import numpy as np
import pytest
from support.tflite_catalogue import CASES
from support.tflite_models import (
    Op,
    Tensor,
    chain,
    constant,
    file_of,
    given,
    options,
    packed,
    result,
    unpacked,
)
from support.tflite_oracle import litert, run

import tilework as tw
from tilework.core.spec import Form
from tilework.graph.value import ancestry, placeholder
from tilework.importers import read_model

INF, NAN = np.inf, np.nan
FAR = np.float32([INF, -INF, NAN, 3e9, -3e9, 1e20, 70_000, 300.7, -300.7, 255.9, -1.5, -0.5])
X = np.arange(6, dtype=np.float32)


def ours(graph, device="reference"):
    with tw.load(file_of(graph), device=device) as model:
        return run(model, [tensor.data for tensor in graph.inputs])


def together(*ops):
    return chain(*ops, outputs=[op.outputs[0] for op in ops])


def casts_saturate():
    x, types = given(FAR), ["int8", "uint8", "int16", "uint16", "int32", "uint32"]
    return together(*(Op("CAST", [x], [result(dtype)]) for dtype in types))


def cast_to_four_bits():
    codes = Tensor("int4")
    return chain(Op("CAST", [given(FAR[3:] / 40)], [codes]), Op("CAST", [codes], [result()]))


def sign_of_nan():
    return chain(Op("SIGN", [given(np.append(FAR, np.float32(0)))], [result()]))


def floored_infinities():
    a, b = np.float32([[INF], [-INF], [-7.5], [1]]), np.float32([INF, -INF, 2, -0.1])
    return chain(
        Op("FLOOR_DIV", [given(a[:2]), given(b[2:])], [first := result()]),
        Op("FLOOR_DIV", [given(a[2:]), given(b)], [second := result()]),
        outputs=[first, second],
    )


def scalars_chosen_by_a_vector():
    return chain(Op("SELECT", [given([False]), given(X[1]), given(X[2])], [result()]))


def shapes_given_twice():
    x, settings = given(X), options("Reshape", new_shape=[3, 2])
    shapes = np.int32([2, 3]), np.int64([2, 3]), np.int32([[2, 3]])
    return together(*(Op("RESHAPE", [x, shape], [result()], settings) for shape in shapes))


@pytest.mark.parametrize(
    "make",
    [
        casts_saturate,
        cast_to_four_bits,
        sign_of_nan,
        floored_infinities,
        scalars_chosen_by_a_vector,
        shapes_given_twice,
    ],
)
def test_against_litert(device, make):
    graph = make()
    want = litert(file_of(graph), [tensor.data for tensor in graph.inputs])
    for got, expected in zip(ours(graph, device), want, strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize("length", [2, 3, 4])
def test_a_backward_slice_by_length_reaches_the_first_element(length):
    settings = options("StridedSlice", offset=True)
    (got,) = ours(
        chain(Op("STRIDED_SLICE", [given(X), [3], [-length], [-1]], [result()], settings))
    )
    np.testing.assert_array_equal(got, X[3::-1][:length])


def test_comparisons_of_coarse_codes_compare_their_values():
    a, b = np.arange(-128, 128, dtype=np.int8)[:, None], np.int8([-100, -1, 0, 7, 90])
    (got,) = ours(chain(Op("LESS", [given(a, 3.5, 2), given(b, 1.25, -4)], [result("bool")])))
    np.testing.assert_array_equal(got, 3.5 * (a - 2.0) < 1.25 * (b + 4.0))


def test_arithmetic_to_four_bits_is_refused():
    codes = Tensor("int4", scale=0.1)
    graph = chain(Op("RELU", [given(np.int8([99]), 0.1)], [codes]), Op("CAST", [codes], [result()]))
    with pytest.raises(tw.UnsupportedError, match="output of type int4"):
        ours(graph)


def test_weights_in_another_file_are_refused():
    weights = constant(X, fields={"externalBuffer": 1})
    with pytest.raises(tw.UnsupportedError, match="weights in another file"):
        ours(chain(Op("ADD", [given(X), weights], [result()])))


@pytest.mark.parametrize("operator", ["IF", "WHILE", "STABLEHLO_COMPOSITE"])
def test_a_quotient_in_a_body_is_exact_if_it_is_quantized_outside(operator):
    """A driver whose own division happens to be exact would hide this from a comparison."""
    (case,) = (case for case in CASES if (case.op, case.dtype) == (operator, "int8"))
    data, (codes,) = case.model(0)
    blueprint = read_model(data)
    outputs = blueprint.trace(
        dict.fromkeys(blueprint.inputs, placeholder(Form(codes.shape, codes.dtype)))
    )
    functions = [getattr(value.op, "function", None) for value in ancestry(outputs.values())]
    assert "divide" not in functions and functions.count("divide_exactly") == 2


@pytest.mark.parametrize("empty", ["builtinCode", "deprecatedBuiltinCode"])
def test_an_operators_code_is_in_either_field(empty):
    """Old converters fill one, and `ai-edge-quantizer` the other."""
    model = unpacked(chain(Op("SUB", [given(X), given(X * X)], [result()])))
    setattr(model.operatorCodes[0], empty, 0)
    data = packed(model)
    np.testing.assert_array_equal(
        tw.load(data, device="reference")(X, X * X), *litert(data, [X, X * X])
    )
