"""Generators for recurrent layers."""

import numpy as np

from support.tflite_cases import case
from support.tflite_models import constant, given, options, result

BATCH, STEPS, FEATURES, UNITS = 2, 4, 3, 5
TANH = 4


def variable(width, dtype="float32", scale=None, zero=0):
    return result(dtype, scale, zero, shape=(BATCH, width), fields={"isVariable": True})


def sequence(draw, time_major):
    shape = (STEPS, BATCH) if time_major else (BATCH, STEPS)
    shape = (*shape, FEATURES) if "SEQUENCE" in draw.op else (BATCH, FEATURES)
    return draw.input(shape) if draw.is_coded else given(draw.array(shape, "float32"))


def matrix(draw, *shape):
    if draw.dtype == "float32":
        return draw.floats(*shape)
    return constant(np.maximum(draw.array(shape, "int8"), -127), draw.scale() / 10)


def vector(draw, size, dtype):
    if draw.is_coded:
        return constant(draw.array(size, dtype) * 9, 1e-4)
    return matrix(draw, size) if dtype == "int16" else draw.floats(size)


def lstm_weights(draw, first_gate, width):
    """The operands from 1 to 17."""
    # LiteRT's integer peepholes run over the output's width, not the cell's.
    has_peepholes = draw.flag() and (width == UNITS or not draw.is_coded)

    def gates(make, count=4):
        return [make() if gate >= first_gate else None for gate in range(count)]

    return [
        *gates(lambda: matrix(draw, UNITS, FEATURES)),
        *gates(lambda: matrix(draw, UNITS, width)),
        *gates(lambda: vector(draw, UNITS, "int16") if has_peepholes else None, 3),
        *gates(lambda: vector(draw, UNITS, "int32")),
        matrix(draw, width, UNITS) if width != UNITS else None,
        vector(draw, width, "int32") if width != UNITS and draw.flag() else None,
    ]


def lstm_options(draw, table, **more):
    activation = TANH if draw.dtype != "float32" else draw.pick(TANH, TANH, 1, 3)
    clips = {"cell_clip": draw.pick(0.0, 0.7, 10.0), "proj_clip": draw.pick(0.0, 0.3)}
    return options(table, fused_activation_function=activation, **clips, **more)


@case("LSTM UNIDIRECTIONAL_SEQUENCE_LSTM", "float32 int8")
@case("LSTM UNIDIRECTIONAL_SEQUENCE_LSTM", "hybrid", tolerance=0.03)
def lstms(draw):
    time_major, first_gate, width = draw.flag(), draw.pick(0, 0, 1), draw.pick(UNITS, UNITS, 4)
    weights = lstm_weights(draw, first_gate, width)
    settings = lstm_options(draw, "LSTM")
    if draw.op != "LSTM":
        settings = lstm_options(draw, "UnidirectionalSequenceLSTM", time_major=time_major)
    inputs = [sequence(draw, time_major), *weights]
    if draw.is_coded:
        coding = "int8", draw.scale() / 5, draw.size(-20, 20)
        state = [variable(width, *coding), variable(UNITS, "int16", 2.0 ** draw.size(-15, -9))]
        hidden = result(*coding) if width == UNITS else result("int8", 0.007)
        inner = [*(result() for _ in range(4)), hidden]
        inputs += [*state, *[None] * 4]
        return draw.node(inputs, result(*coding), settings, intermediates=inner)
    inputs += [variable(width), variable(UNITS)]
    if draw.dtype == "float32" and draw.flag():
        inputs += [draw.floats(UNITS) if gate >= first_gate else None for gate in range(4)]
    return draw.node(inputs, result(), settings)


def both_ways(draw, inputs, settings, auxiliary_weights):
    # LiteRT's batch-major RNN forgets to give the backward direction its own input.
    extra = draw.pick(None, "weighted", "backward" if settings.timeMajor else None)
    inputs += [extra and sequence(draw, settings.timeMajor)]
    inputs += [
        draw.floats(UNITS, FEATURES) if extra == "weighted" else None for _ in auxiliary_weights
    ]
    return draw.node(inputs, [result() for _ in range(2 - settings.mergeOutputs)], settings)


@case("BIDIRECTIONAL_SEQUENCE_LSTM")
def bidirectional_lstms(draw):
    flags = {"time_major": draw.flag(), "merge_outputs": draw.flag()}
    # LiteRT's merged batch-major output changes from run to run.
    flags["merge_outputs"] &= flags["time_major"]
    width = draw.pick(UNITS, 4)
    forward, backward = lstm_weights(draw, 0, width), lstm_weights(draw, 0, width)
    states = map(variable, (width, UNITS, width, UNITS))
    inputs = [sequence(draw, flags["time_major"]), *forward, *backward, *states]
    return both_ways(
        draw, inputs, lstm_options(draw, "BidirectionalSequenceLSTM", **flags), range(8)
    )


@case("RNN UNIDIRECTIONAL_SEQUENCE_RNN BIDIRECTIONAL_SEQUENCE_RNN")
def rnns(draw):
    def operands():
        shapes = (UNITS, FEATURES), (UNITS, UNITS), (UNITS,)
        return [*(draw.floats(*shape) for shape in shapes), variable(UNITS)]

    settings = {"fused_activation_function": draw.pick(TANH, 1), "time_major": draw.flag()}
    inputs = [sequence(draw, settings["time_major"]), *operands()]
    if draw.op == "RNN":
        return draw.node(inputs, result(), options("RNN", fused_activation_function=TANH))
    if draw.op.startswith("UNI"):
        return draw.node(inputs, result(), options("SequenceRNN", **settings))
    table = options("BidirectionalSequenceRNN", merge_outputs=draw.flag(), **settings)
    return both_ways(draw, inputs + operands(), table, range(2))
