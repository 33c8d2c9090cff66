"""Recurrent layers. One product projects all inputs; each step adds one more.

Tensors have the direction as their first axis, so that both directions share each step's launches.
"""

from collections.abc import Callable, Sequence
from typing import Literal

from tilework.core.errors import InputError
from tilework.core.symbols import same
from tilework.core.types import DType, real_type
from tilework.graph import build as g
from tilework.graph.recurrence import Cell, recur
from tilework.graph.value import Value
from tilework.importers.onnx.arguments import Floats, Strings
from tilework.importers.onnx.operators.activations import Activation, named
from tilework.importers.onnx.operators.control import at
from tilework.importers.onnx.operators.indexing import checked_lengths
from tilework.importers.onnx.operators.quantized_microsoft import dynamic_quantize_matmul
from tilework.importers.onnx.operators.shapes import pieces
from tilework.importers.onnx.registry import MICROSOFT, operator

Direction = Literal["forward", "reverse", "bidirectional"]
#: For some directions: the projected input of all steps, and the cell.
Lane = Callable[[range, Value], tuple[Value, Cell]]
#: Multiplies by the weights of some directions.
Projection = Callable[[Value, range], Value]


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

    def lane(ways: range, inputs: Value) -> tuple[Value, Cell]:
        def cell(step: Value, h: Value) -> tuple[Value]:
            return (functions[ways[0]](_clipped(step + _by(r)(h, ways), clip)),)

        return _by(w)(inputs, ways) + sum(_row(b, ways, size, 2, x)), cell

    alike = _are_alike(activations, activation_alpha + activation_beta)
    return _layer(lane, x, sequence_lens, [initial_h], size, direction, layout, alike)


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

    def lane(ways: range, inputs: Value) -> tuple[Value, Cell]:
        gate, propose = functions[2 * ways[0] :][:2]
        input_bias, state_bias = _row(b, ways, 3 * size, 2, x)
        (r_gates, r_new), (b_gates, b_new) = pieces(r, 1, parts), pieces(state_bias, 2, parts)

        def cell(step: Value, h: Value) -> tuple[Value]:
            x_gates, x_new = pieces(step, 2, parts)
            gates = gate(_clipped(x_gates + _by(r_gates)(h, ways) + b_gates, clip))
            update, reset = pieces(gates, 2, [size, size])
            if linear_before_reset:
                recalled = reset * (_by(r_new)(h, ways) + b_new)
            else:
                recalled = _by(r_new)(reset * h, ways) + b_new
            return ((1 - update) * propose(_clipped(x_new + recalled, clip)) + update * h,)

        return _by(w)(inputs, ways) + input_bias, cell

    alike = _are_alike(activations, activation_alpha + activation_beta)
    return _layer(lane, x, sequence_lens, [initial_h], size, direction, layout, alike)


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

    def lane(ways: range, inputs: Value) -> tuple[Value, Cell]:
        squash, propose, emit = functions[3 * ways[0] :][:3]
        peepholes = _row(p, ways, size, 3, x)

        def gate(total: Value, number: int, c: Value) -> Value:
            return squash(_clipped(total if p is None else total + peepholes[number] * c, clip))

        def cell(step: Value, h: Value, c: Value) -> tuple[Value, Value]:
            admit, output, forget, new = pieces(step + by_r(h, ways), 2, [size] * 4)
            admitted = gate(admit, 0, c)
            kept = 1 - admitted if input_forget else gate(forget, 2, c)
            c = kept * c + admitted * propose(_clipped(new, clip))
            return gate(output, 1, c) * emit(c), c

        return by_w(inputs, ways) + sum(_row(b, ways, 4 * size, 2, x)), cell

    alike = (
        _are_alike(activations, activation_alpha + activation_beta) and not scales_and_zero_points
    )
    return _layer(lane, x, sequence_lens, [initial_h, initial_c], size, direction, layout, alike)


def _layer(
    lane: Lane,
    x: Value,
    lengths: Value | None,
    initial: Sequence[Value | None],
    size: int,
    direction: Direction,
    batch_first: bool,
    alike: bool,
) -> tuple[Value, ...]:
    """The outputs of all steps, and the last states. Directions that are `alike` run together."""
    inputs = g.move_axis(g.widen(x), int(batch_first), 0)
    steps, batch, width = inputs.shape
    if lengths is not None:
        lengths = g.reshape(checked_lengths(lengths, steps), (batch, 1))
        is_full = lengths.is_constant and all(same(n, steps) for n in g.known_sizes(lengths))
        lengths = None if is_full else lengths
    count = 1 + (direction == "bidirectional")

    def in_order(sequences: Sequence[Value], ways: range) -> Value:
        """Reverses time for the backward direction, on the way in and on the way out."""
        signs = (-1 if way or direction == "reverse" else 1 for way in ways)
        return g.stack(
            [g.slice_axis(x, 0, None, None, n) for x, n in zip(sequences, signs, strict=True)], 0
        )

    lanes = []
    for ways in [range(count)] if alike else [range(way, way + 1) for way in range(count)]:
        rows = g.reshape(in_order([inputs] * len(ways), ways), (len(ways), steps * batch, width))
        projected, cell = lane(ways, rows)
        projected = g.reshape(projected, (len(ways), steps, batch, projected.shape[2]))
        real = real_type(x.dtype)
        states = [_initial(state, ways, (batch, size), batch_first, real) for state in initial]
        running = None
        if lengths is not None:
            running = in_order(
                [g.reshape(g.iota(steps), (steps, 1, 1)) < lengths] * len(ways), ways
            )
            flags = g.broadcast_to(g.convert(running, projected.dtype), (*running.shape[:3], size))
            projected, cell = g.concat([flags, projected], 3), _pausing(cell, size)
        every, states = recur(cell, g.move_axis(projected, 1, 0), states)
        every = _while(running, g.move_axis(every, 0, 1), 0)
        every = in_order([at(every, 0, n) for n in range(len(ways))], ways)
        started = None if lengths is None else lengths > 0
        lanes.append([every, *(_while(started, state, 0) for state in states)])
    y, *last = (g.convert(g.concat(parts, 0), x.dtype) for parts in zip(*lanes, strict=True))
    results = g.move_axis(y, 0, 1), *last
    return tuple(g.move_axis(result, -2, 0) if batch_first else result for result in results)


def _pausing(cell: Cell, size: int) -> Cell:
    """A step's input starts with a flag for each unit. Where that is 0, the states stay."""

    def paused(step: Value, *states: Value) -> list[Value]:
        going, following = (
            g.slice_axis(step, 2, 0, size) > 0,
            cell(g.slice_axis(step, 2, size, None), *states),
        )
        return [g.where(going, *pair) for pair in zip(following, states, strict=True)]

    return paused


def _while(going: Value | None, running: Value, ended: g.Operand) -> Value:
    return running if going is None else g.where(going, running, ended)


def _initial(
    state: Value | None, ways: range, shape: tuple[int, int], batch_first: bool, dtype: DType
) -> Value:
    if state is None:
        return g.full((len(ways), *shape), 0, dtype)
    return g.reshape(
        g.widen(_of(g.move_axis(state, int(batch_first), 0), ways)), (len(ways), *shape)
    )


def _of(table: Value, ways: range) -> Value:
    return g.slice_axis(table, 0, ways.start, ways.stop)


def _are_alike(names: Strings, parameters: Floats) -> bool:
    half = len(names) // 2
    return not parameters and names[:half] == names[half:]


def _state_size(shape: tuple[int, ...], gates: int, direction: Direction, given: int | None) -> int:
    size = shape[-1] if given is None else given
    if shape != (1 + (direction == "bidirectional"), gates * size, size):
        raise InputError(f"R {shape} does not suit a {direction} layer of {size} cells")
    return int(size)


def _functions(names: Strings, defaults: Strings, alpha: Floats, beta: Floats) -> list[Activation]:
    alphas, betas = iter(alpha), iter(beta)
    return [named(name, alphas, betas) for name in names or defaults * 2]


def _row(table: Value | None, ways: range, size: int, count: int, like: Value) -> tuple[Value, ...]:
    """The directions' `count` vectors of biases or peepholes."""
    if table is None:
        return (g.full((1, 1, size), 0, real_type(like.dtype)),) * count
    return pieces(g.expand_dims(g.widen(_of(table, ways)), 1), 2, [size] * count)


def _by(weights: Value) -> Projection:
    def project(x: Value, ways: range) -> Value:
        matrices = at(weights, 0, ways[0]) if len(ways) == 1 else weights
        return g.matmul(x, g.move_axis(matrices, -1, -2))

    return project


def _by_codes(*weights: Value) -> Projection:
    return lambda x, ways: dynamic_quantize_matmul(x, *(at(part, 0, ways[0]) for part in weights))


def _clipped(x: Value, limit: float | None) -> Value:
    return x if limit is None else g.clip(x, -limit, limit)
