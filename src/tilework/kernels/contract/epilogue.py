"""From accumulators to a step's result: in the same kernel where possible, else in a second."""

from collections.abc import Callable, Mapping, Sequence

from tilework.core.spec import Form
from tilework.core.symbols import gcd
from tilework.core.types import Shape
from tilework.graph import build as g
from tilework.graph.fused import Fused
from tilework.graph.graph import substitute
from tilework.graph.value import Value, ancestry
from tilework.kernels.codegen.buffers import Storage
from tilework.kernels.codegen.expression import Expression
from tilework.kernels.codegen.index import Index
from tilework.kernels.codegen.signature import Signature
from tilework.kernels.codegen.vector import Vector
from tilework.kernels.family import Family, per_word
from tilework.kernels.map.family import MapFamily
from tilework.kernels.reduce.family import ReduceFamily
from tilework.ops.movement import Broadcast


class Epilogue:
    """Takes vectors of `lanes` accumulators, on rows of `columns`.

    Sums that are split are written raw and padded to whole vectors. So are rows that end inside a
    word, unless the device stores single elements. `finish` then adds the launch that merges them
    and applies the rest of the step.
    """

    def __init__(
        self, family: Family, shape: Shape, lanes: int, splits: int = 1, narrowest: int = 1
    ) -> None:
        """`shape` is the anchor's, with the columns last. No store is below `narrowest` lanes."""
        self._family, self._shape, self._splits = family, shape, splits
        self._anchor, self._root = family.step.anchors[0], family.step.root
        self.piece = gcd(shape[-1], lanes)
        fewest = per_word(self._root.dtype)
        if self.piece < fewest and family.capabilities.stores_singly(self._root.dtype.itemsize):
            self.piece = fewest = 1
        self.is_raw = splits > 1 or self.piece < max(fewest, narrowest)
        if self.is_raw:
            self.piece = lanes
        #: The length of a row as it is written.
        self.columns = -(-shape[-1] // self.piece) * self.piece

    @property
    def form(self) -> Form:
        if not self.is_raw:
            return self._root.form
        return Form((self._splits, *self._shape[:-1], self.columns), self._anchor.dtype)

    def signature(self, weights: Value) -> Signature:
        """The weights share a buffer with vectors such as a bias, and if possible with no more.

        That buffer is then the same in every plan, whichever launch reads the bias. A larger
        constant, such as a slice of position embeddings, may follow the sizes of the call.
        """
        step, device = self._family.step, self._family.capabilities
        if not weights.is_constant:
            return Signature(device)

        def is_leaf(x: Value) -> bool:
            return x is self._anchor or (x.is_constant and not isinstance(x.op, Broadcast))

        found = ancestry([self._root], is_leaf)
        constants = [x for x in found if x.is_constant and is_leaf(x) and x.size > 1]
        vectors = [x for x in constants if x.size in x.shape]
        signature = Signature(device, [weights, *vectors])
        others = [x for x in constants if x not in vectors]
        if len(step.parameters) + len(others) <= device.max_buffers - 2:
            for constant in others:
                signature.set_apart(constant)
        return signature

    def store(
        self,
        code: Expression,
        result: Storage,
        start: Index,
        totals: Sequence[Vector],
        split: Index,
        beside: Mapping[Value, Vector] | None = None,
    ) -> str:
        """Consecutive accumulators from `start`, which counts through rows of `columns`.

        `beside` has the sums of a second anchor, at the places of the only one of the `totals`.
        """
        if self.is_raw:
            return code.store(result, start + split * (self.form.size // self._splits), totals)
        values, offset = [], 0
        for total in totals:
            given = {self._anchor: total, **(beside or {})}
            values.append(code.run(self._root, start + offset, total.lanes, given))
            offset += total.lanes
        if self.piece < per_word(result.dtype):
            elements = (x.part(lane, 1) for x in values for lane in range(x.lanes))
            return "\n".join(
                code.store_element(result, start + i, x) for i, x in enumerate(elements)
            )
        return code.store(result, start, values)

    def finish(self, launch: Value) -> Value:
        if not self.is_raw:
            return launch
        family, sums = self._family, g.slice_axis(launch, -1, 0, self._shape[-1])
        total = g.reduce("sum", sums, 0) if self._splits > 1 else sums
        root = substitute(self._root, {self._anchor: g.reshape(total, self._anchor.shape)})
        stage = ReduceFamily if self._splits > 1 else MapFamily
        step = Fused(family.step.parameters, root)
        return stage(step, family.capabilities).build_default()


def copier(family: Family) -> Callable[[Value], Value]:
    def copy(value: Value) -> Value:
        return MapFamily(Fused(family.step.parameters, value), family.capabilities).build_default()

    return copy
