"""A work-group takes a few rows of the batch through all the steps, with their states local."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from tilework.core.spec import Form
from tilework.core.types import INT32
from tilework.graph import build as g
from tilework.graph.graph import substitute_all
from tilework.graph.passes.recurrences import LANES, LEAST_GROUP, UNROLLED_TERMS
from tilework.graph.recurrence import Recurrence
from tilework.graph.value import Value, placeholder
from tilework.kernels.codegen.expression import Expression, Place
from tilework.kernels.codegen.index import ZERO, Index, flatten, lane_index, variable
from tilework.kernels.codegen.signature import Signature
from tilework.kernels.codegen.vector import Vector, arithmetic_type, join, zero
from tilework.kernels.family import Family, ceil_div, powers_of_two, type_tag

# On a CPU, a product's sums are this many vectors for each row.
_VECTORS = 4


class RecurrentChoice(NamedTuple):
    #: The rows of the batch that share each read of the weights.
    rows: int
    group_size: int


class RecurrentFamily(Family):
    @cached_property
    def _op(self) -> Recurrence:
        assert isinstance(self.step.root.op, Recurrence)
        return self.step.root.op

    def space(self) -> Iterator[RecurrentChoice]:
        device = self.capabilities
        if not device.shares_work:
            # Half of the local memory is left for the products' padding.
            most = min(max(device.local_memory_bytes // (2 * self._op.stored_bytes), 1), 4)
            yield from (RecurrentChoice(rows, 1) for rows in powers_of_two(1, most))
        else:
            sizes = {min(LEAST_GROUP << more, device.max_group_size) for more in range(3)}
            yield from (RecurrentChoice(1, size) for size in sorted(sizes))

    def cost(self, choice: RecurrentChoice) -> float:
        (_, ways, batch, _), device = self.step.root.shape, self.capabilities
        if not device.shares_work:
            waves = ceil_div(ways * ceil_div(batch, choice.rows), device.compute_units)
            return waves * (2 + choice.rows)
        widest = max(x.shape[-1] for x in self._op.stored)
        return ceil_div(widest, LANES * choice.group_size) + choice.group_size / 1024

    def unrolled(self, choice: RecurrentChoice) -> tuple[int, ...]:
        return (choice.rows,)

    def build(self, choice: RecurrentChoice) -> Value:
        root, signature = self.step.root, Signature(self.capabilities, self.constants)
        tiles = ceil_div(root.shape[2], choice.rows)
        return signature.launch(
            "recurrent/recurrent.jinja",
            f"recurrent_{type_tag(root.dtype)}",
            root.form,
            root.shape[1] * tiles,
            choice.group_size,
            layer=_Layer(root, signature, choice.rows),
            rows=choice.rows,
            tiles=tiles,
            shape=root.shape,
        )


class _Local(NamedTuple):
    """A value of the cell in local memory, for each of the work-group's rows."""

    name: str
    base: str
    stride: int

    def element(self, member: object, column: object) -> str:
        return f"{self.name}[{member} * {self.stride} + {column}]"

    def assigned(self, member: object, column: str, vector: Vector) -> str:
        lanes = range(vector.lanes)
        return "\n".join(
            f"{self.element(member, f'{column} + {i}')} = {vector.part(i)};" for i in lanes
        )


class _CellCode(Expression):
    """Reads the values that are `ready` from local memory, in the template's row `member`."""

    ready: Mapping[Value, _Local] = {}

    def _compute(self, value: Value, place: Place) -> Vector:
        if (local := self.ready.get(value)) is None:
            return super()._compute(value, place)
        column = place.coordinates[-1]
        first = self.named(Vector(self.integer(column.at_lane(0)), "int", 1), "i")
        lanes = range(place.lanes if column.has_lane else 1)
        parts = [Vector(local.element("member", f"{first} + {i}"), local.base, 1) for i in lanes]
        return self.let(local.base, len(parts), join(parts).text)


class _Product(NamedTuple):
    """Its columns are made in `blocks` of some vectors, each a sum of `depth` terms."""

    operand: Value
    result: Value
    #: By direction, block, term and column.
    weights: Value
    depth: int
    blocks: int


class _Layer:
    """The statements of each phase of a step, in terms of the template's variables."""

    def __init__(self, root: Value, signature: Signature, rows: int) -> None:
        op, device = root.op, signature.capabilities
        assert isinstance(op, Recurrence)
        self._root, self._signature, self._rows = root, signature, rows
        self._in_order = device.walks_memory
        self._lanes, self._vectors = (
            (device.vector_lanes, _VECTORS) if self._in_order else (LANES, 1)
        )
        self.unrolled_terms = 1 if self._in_order else UNROLLED_TERMS
        self.span = self._lanes * self._vectors
        self._way = variable("way", root.shape[1])
        # The cell's input is gathered from the sequence, at the template's `step` and `row`.
        step, row = placeholder(Form((), INT32)), placeholder(Form((1,), INT32))
        self._given = {step: Vector("step", "int", 1), row: Vector("row", "int", 1)}
        x = g.take_clamped(g.take_clamped(root.inputs[0], step), row, 1)
        olds = (*op.stored, *op.cell.outputs)
        new = dict(zip(olds, substitute_all(olds, {op.cell.inputs[0]: x}), strict=True))
        self._states = op.states
        self._following = {
            state: new[y] for state, y in zip(op.states, op.cell.outputs, strict=True)
        }
        widths = [state.shape[-1] for state in op.states]
        self._offsets = dict(zip(op.states, accumulate(widths, initial=0), strict=False))
        #: States of one width are made together, since they share most of their work.
        self.widths = list(dict.fromkeys(widths))
        self.lanes = math.gcd(device.vector_lanes, *(x.shape[-1] for x in op.stored))
        self.products = [self._product(new[x]) for x in op.products]
        self.locals = {
            new[x]: _Local(
                f"local_{number}",
                arithmetic_type(x.dtype, device),
                ceil_div(x.shape[-1], self.span) * self.span if x in op.products else x.shape[-1],
            )
            for number, x in enumerate(op.stored)
        }

    def start(self, width: int) -> str:
        code, column = Expression(self._signature), self._column(width)
        lines = []
        for state in self._of_width(width):
            at = self._way, variable("row", self._root.shape[2]), column + self._offsets[state]
            vector = code.named(code.at(self._root.inputs[1], at, self.lanes))
            lines.append(self.locals[state].assigned("member", "column", vector))
        return "\n".join([code.flush(), *lines])

    def needs_staging(self, number: int) -> bool:
        return self.products[number].operand not in self._ready(number)

    def stage(self, number: int) -> str:
        operand = self.products[number].operand
        code, (vector,) = self._computed([operand], number)
        return "\n".join([code.flush(), self.locals[operand].assigned("member", "column", vector)])

    def declare_sums(self, product: _Product) -> str:
        sums = (x for row in self._sums(product) for x in row)
        return "\n".join(f"{x.type} {x} = {zero(x.base, x.lanes)};" for x in sums)

    def add_terms(self, product: _Product, first: str | int, count: int) -> str:
        """Those from `first`, which is a variable of the template, or a number."""
        code, operand, lines = Expression(self._signature), self.locals[product.operand], []
        block = variable("block", product.blocks)
        start = (
            ZERO + first if isinstance(first, int) else variable(first, product.depth - count + 1)
        )
        way = self._way if product.weights.shape[0] > 1 else ZERO
        for term in range(count):
            for number, sums in enumerate(zip(*self._sums(product), strict=True)):
                place = [block, start + term] if self._in_order else [start + term, block]
                column = lane_index(self._lanes) + number * self._lanes
                weights = code.at(product.weights, (way, *place, column), self._lanes)
                for member, total in enumerate(sums):
                    lines.append(
                        f"{total} += {operand.element(member, f'{first} + {term}')} * {weights};"
                    )
        return "\n".join([code.flush(), *lines])

    def keep_sums(self, product: _Product) -> str:
        local = self.locals[product.result]
        return "\n".join(
            local.assigned(member, f"block * {self.span} + {number * self._lanes}", total)
            for member, sums in enumerate(self._sums(product))
            for number, total in enumerate(sums)
        )

    def finish(self, width: int) -> str:
        """A row past the batch's end repeats the last, which is this work-item's too."""
        root, states = self._root, self._of_width(width)
        code, vectors = self._computed([self._following[x] for x in states], len(self.products))
        outer = variable("step", root.shape[0]), self._way, variable("row", root.shape[2])
        lines, result = [], self._signature.output(root.form)
        for state, vector in zip(states, vectors, strict=True):
            column = self._column(width).at_lane(0) + self._offsets[state]
            lines.append(self.locals[state].assigned("member", "column", vector))
            lines.append(code.store(result, flatten((*outer, column), root.shape), [vector]))
        return "\n".join([code.flush(), *lines])

    def _product(self, node: Value) -> _Product:
        operand, weights = node.inputs
        depth, width = weights.shape[-2:]
        blocks = ceil_div(width, self.span)
        padded = g.pad_axis(weights, -1, 0, blocks * self.span - width)
        packed = g.reshape(padded, (-1, depth, blocks, self.span))
        # A CPU's work-item reads memory in order, and a GPU's neighbours read neighbouring words.
        packed = g.move_axis(packed, 2, 1) if self._in_order else packed
        return _Product(operand, node, packed, depth, blocks)

    def _sums(self, product: _Product) -> list[list[Vector]]:
        base = self.locals[product.result].base
        return [
            [Vector(f"sum_{member}_{number}", base, self._lanes) for number in range(self._vectors)]
            for member in range(self._rows)
        ]

    def _of_width(self, width: int) -> list[Value]:
        return [state for state in self._states if state.shape[-1] == width]

    def _column(self, width: int) -> Index:
        return variable("vector", width // self.lanes) * self.lanes + lane_index(self.lanes)

    def _ready(self, products: int) -> dict[Value, _Local]:
        """What local memory holds after so many of a step's products."""
        made = (
            x for product in self.products[:products] for x in (product.operand, product.result)
        )
        return {x: self.locals[x] for x in (*self._states, *made)}

    def _computed(self, values: Sequence[Value], products: int) -> tuple[Expression, list[Vector]]:
        code = _CellCode(self._signature)
        code.ready = self._ready(products)
        at = self._way, ZERO, self._column(values[0].shape[-1])
        return code, [code.named(code.at(x, at, self.lanes, self._given)) for x in values]
