"""Recurrent layers, unrolled. One product projects all inputs; each step adds one more."""

from collections.abc import Callable, Sequence
from typing import Literal

from tilework.core.errors import InputError
from tilework.core.types import FLOAT32
from tilework.graph import build as g
from tilework.graph.value import Value
from tilework.importers.common import MAX_TRIPS, check_limit, count_layers
from tilework.importers.onnx.arguments import Floats, Strings
from tilework.importers.onnx.operators.activations import Activation, named
from tilework.importers.onnx.operators.control import at
from tilework.importers.onnx.operators.indexing import checked_lengths
from tilework.importers.onnx.operators.quantized_microsoft import dynamic_quantize_matmul
from tilework.importers.onnx.operators.shapes import pieces
from tilework.importers.onnx.registry import MICROSOFT, operator

Direction = Literal["forward", "reverse", "bidirectional"]
#: From a step's projected input and the states to the next states, the output first.
Cell = Callable[..., tuple[Value, ...]]
#: For a direction's number: the projected input of all steps, and the cell.
Lane = Callable[[int, Value], tuple[Value, Cell]]
#: Multiplies by the weights of a direction.
Projection = Callable[[Value, int], Value]


@operator("RNN", since=7)
def rnn(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Strings = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: bool = False,
) -> tuple[Value, ...]:
    size = _state_size(r.shape, 1, direction, hidden_size)
    functions = _functions(activations, ("Tanh",), activation_alpha, activation_beta)

    def lane(index: int, inputs: Value) -> tuple[Value, Cell]:
        def cell(step: Value, h: Value) -> tuple[Value]:
            return (functions[index](_clipped(step + _by(r)(h, index), clip)),)

        return _by(w)(inputs, index) + sum(_row(b, index, size, 2)), cell

    return _unroll(lane, x, sequence_lens, [initial_h], size, direction, layout)


@operator("GRU", since=7)
def gru(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Strings = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: bool = False,
    linear_before_reset: bool = False,
) -> tuple[Value, ...]:
    size = _state_size(r.shape, 3, direction, hidden_size)
    functions = _functions(activations, ("Sigmoid", "Tanh"), activation_alpha, activation_beta)
    parts = [2 * size, size]

    def lane(index: int, inputs: Value) -> tuple[Value, Cell]:
        gate, propose = functions[2 * index : 2 * index + 2]
        input_bias, state_bias = _row(b, index, 3 * size, 2)
        (r_gates, r_new), (b_gates, b_new) = pieces(r, 1, parts), pieces(state_bias, 0, parts)

        def cell(step: Value, h: Value) -> tuple[Value]:
            x_gates, x_new = pieces(step, 1, parts)
            gates = gate(_clipped(x_gates + _by(r_gates)(h, index) + b_gates, clip))
            update, reset = pieces(gates, 1, [size, size])
            if linear_before_reset:
                recalled = reset * (_by(r_new)(h, index) + b_new)
            else:
                recalled = _by(r_new)(reset * h, index) + b_new
            return ((1 - update) * propose(_clipped(x_new + recalled, clip)) + update * h,)

        return _by(w)(inputs, index) + input_bias, cell

    return _unroll(lane, x, sequence_lens, [initial_h], size, direction, layout)


@operator("LSTM", since=7)
@operator("DynamicQuantizeLSTM", domain=MICROSOFT)
def lstm(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    p: Value | None = None,
    *scales_and_zero_points: Value,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Strings = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    input_forget: bool = False,
    layout: bool = False,
) -> tuple[Value, ...]:
    by_w, by_r = _by(w), _by(r)
    if scales_and_zero_points:
        by_w = _by_codes(w, *scales_and_zero_points[:2])
        by_r, r = _by_codes(r, *scales_and_zero_points[2:]), g.move_axis(r, 1, 2)
    size = _state_size(r.shape, 4, direction, hidden_size)
    defaults = ("Sigmoid", "Tanh", "Tanh")
    functions = _functions(activations, defaults, activation_alpha, activation_beta)

    def lane(index: int, inputs: Value) -> tuple[Value, Cell]:
        squash, propose, emit = functions[3 * index : 3 * index + 3]
        peepholes = _row(p, index, size, 3)

        def gate(total: Value, number: int, c: Value) -> Value:
            return squash(_clipped(total if p is None else total + peepholes[number] * c, clip))

        def cell(step: Value, h: Value, c: Value) -> tuple[Value, Value]:
            admit, output, forget, new = pieces(step + by_r(h, index), 1, [size] * 4)
            admitted = gate(admit, 0, c)
            kept = 1 - admitted if input_forget else gate(forget, 2, c)
            c = kept * c + admitted * propose(_clipped(new, clip))
            return gate(output, 1, c) * emit(c), c

        return by_w(inputs, index) + sum(_row(b, index, 4 * size, 2)), cell

    return _unroll(lane, x, sequence_lens, [initial_h, initial_c], size, direction, layout)


def _unroll(
    lane: Lane,
    x: Value,
    lengths: Value | None,
    initial: Sequence[Value | None],
    size: int,
    direction: Direction,
    batch_first: bool,
) -> tuple[Value, ...]:
    """The outputs of all steps, and the last states."""
    inputs = g.move_axis(g.widen(x), int(batch_first), 0)
    steps, batch, _ = inputs.shape
    check_limit(steps, MAX_TRIPS, "steps of a recurrent layer")
    count_layers(steps)
    if lengths is not None:
        lengths = g.reshape(checked_lengths(lengths, steps), (batch, 1))
        lengths = None if lengths.is_constant and (g.known(lengths) == steps).all() else lengths
    lanes = []
    for index in range(1 + (direction == "bidirectional")):
        projected, cell = lane(index, inputs)
        states = [_initial(state, index, (batch, size), batch_first) for state in initial]
        outputs = [states[0]] * steps
        for step in range(steps)[:: -1 if index or direction == "reverse" else 1]:
            following = cell(at(projected, 0, step), *states)
            outputs[step] = _while(lengths, step, following[0], 0)
            states = [_while(lengths, step, *pair) for pair in zip(following, states, strict=True)]
        every = g.stack(outputs, 0) if steps else g.full((0, batch, size), 0, FLOAT32)
        lanes.append([every, *(_while(lengths, 0, state, 0) for state in states)])
    results = (g.convert(g.stack(parts, -3), x.dtype) for parts in zip(*lanes, strict=True))
    return tuple(g.move_axis(result, -2, 0) if batch_first else result for result in results)


def _while(lengths: Value | None, step: int, running: Value, ended: g.Operand) -> Value:
    return running if lengths is None else g.where(lengths > step, running, ended)


def _initial(state: Value | None, index: int, shape: tuple[int, int], batch_first: bool) -> Value:
    if state is None:
        return g.full(shape, 0, FLOAT32)
    return g.reshape(g.widen(at(state, int(batch_first), index)), shape)


def _state_size(shape: tuple[int, ...], gates: int, direction: Direction, given: int | None) -> int:
    size = shape[-1] if given is None else given
    if shape != (1 + (direction == "bidirectional"), gates * size, size):
        raise InputError(f"R {shape} does not suit a {direction} layer of {size} cells")
    return size


def _functions(names: Strings, defaults: Strings, alpha: Floats, beta: Floats) -> list[Activation]:
    alphas, betas = iter(alpha), iter(beta)
    return [named(name, alphas, betas) for name in names or defaults * 2]


def _row(table: Value | None, index: int, size: int, count: int) -> tuple[Value, ...]:
    """A direction's `count` vectors of biases or peepholes."""
    if table is None:
        return (g.full((size,), 0, FLOAT32),) * count
    return pieces(g.widen(at(table, 0, index)), 0, [size] * count)


def _by(weights: Value) -> Projection:
    return lambda x, index: g.matmul(x, g.transpose(at(weights, 0, index)))


def _by_codes(*weights: Value) -> Projection:
    return lambda x, index: dynamic_quantize_matmul(x, *(at(part, 0, index) for part in weights))


def _clipped(x: Value, limit: float | None) -> Value:
    return x if limit is None else g.clip(x, -limit, limit)
