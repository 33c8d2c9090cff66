"""Reading block-quantized weights, which are unpacked in registers.

They lie as `[panel, word, row]`: a vector holds the same word of neighbouring rows. All of a
model's products and gathers read that one layout.
"""

from typing import NamedTuple

from tilework.core.symbols import is_multiple
from tilework.core.types import FLOAT32
from tilework.graph import build as g
from tilework.graph.value import Value
from tilework.kernels.codegen.block import Block
from tilework.kernels.codegen.index import Index
from tilework.kernels.codegen.vector import Vector, join, suffix
from tilework.ops.blocks import Blocks, Factor

#: Rows that lie side by side: a line of the cache.
PANEL = 16
_MANTISSA, _EXPONENT_BIAS = 23, 127


def in_panels(words: Value) -> Value:
    padded = g.pad_axis(words, 0, 0, -words.shape[0] % PANEL)
    return g.transpose(g.reshape(padded, (-1, PANEL, words.shape[1])), (0, 2, 1))


class Rows(NamedTuple):
    """Reads `lanes` neighbouring rows at once, and nothing unless `guard` holds."""

    code: Block
    blocks: Blocks
    panels: Value
    #: As `start_of` gives it.
    start: str
    lanes: int
    guard: str = ""

    def weight(self, first: Index, k: int) -> Vector:
        """One of the eight elements of each row from `first`, a multiple of eight, on."""
        return self._scaled(self.level(first, k), first)

    def any_weight(self, at: Index) -> Vector:
        blocks, code = self.blocks, self.code
        codes = self._masked(self._field(0, at, blocks.low_bits), blocks.low_bits)
        if extra := blocks.high_bits:
            k, word = code.integer(at), self._word(1, at // (32 // extra))
            place = (
                f"({k} & 6) * 4 + (({k} >> 2) & {8 // extra - 2}) * {extra} + ({k} & 1) * {extra}"
            )
            high = self._masked(self._uint(f"{word} >> to_uint({place})"), extra)
            codes = self._uint(f"{codes} | ({high} << 4u)")
        return self._scaled(self._level(codes, 0), at)

    def level(self, first: Index, k: int) -> Vector:
        """As `weight`, before any of the factors."""
        bits, extra = self.blocks.bits, self.blocks.high_bits
        if not extra:
            word, bit = divmod(k * bits, 32)
            return self._level(self._field(0, first + 4 * word, bits), bit)
        # Every other code gets a byte. The eight have two neighbouring fields of each high byte.
        byte, odd = divmod(k, 2)
        low = f"({self._field(0, first, 4)} >> {4 * odd}u) & 0x0f0f0f0fu"
        fields = self._shifted(self._word(1, first // (32 // extra)), first // 4, 8 // extra, extra)
        high = f"({fields} << {4 - extra * odd}u) & {((1 << extra) - 1) * 0x10101010:#x}u"
        return self._level(self._uint(f"({low}) | ({high})"), 8 * byte)

    def factor(self, role: str, at: Index) -> Vector | None:
        product = None
        for number, factor in enumerate(self.blocks.factors):
            if factor.role == role:
                value = self._number(2 + number, factor, at)
                product = value if product is None else self._float(f"{product} * {value}")
        return product

    def _scaled(self, level: Vector, at: Index) -> Vector:
        if zero := self.factor("zero", at):
            level = self._float(f"{level} - {zero}")
        offset = self.factor("offset", at)
        return self._float(f"{level} * {self.factor('scale', at)}" + f" + {offset}" * bool(offset))

    def _level(self, word: Vector, bit: int) -> Vector:
        """Converting an integer is slow, so the code becomes part of a float's mantissa.

        That float is a power of two plus the code, and the difference is exact.
        """
        bits = self.blocks.bits
        if bit >= 16:
            word, bit = self._uint(f"{word} >> 16u"), bit - 16
        if self.blocks.levels:
            return self._looked_up(self._masked(self._uint(f"{word} >> {bit}u"), bits))
        power = _MANTISSA - bit
        mask, exponent = (1 << bits) - 1 << bit, power + _EXPONENT_BIAS << _MANTISSA
        biased = f"from_bits{suffix(self.lanes)}(({word} & {mask:#x}u) | {exponent:#x}u)"
        return self._float(f"{biased} - {(1 << power) + self.blocks.zero}.0f")

    def _looked_up(self, codes: Vector) -> Vector:
        table = self.code.signature.storage(g.constant(self.blocks.levels, FLOAT32))
        first = self.code.signature.argument("levels", table.offset)
        read = self.code.signature.accessor(table.buffer, 1)
        reads = (f"{read}({first} + to_int({codes.part(i)}))" for i in range(self.lanes))
        words = join([Vector(x, "uint", 1) for x in reads])
        return self._float(f"from_bits{suffix(self.lanes)}({words})")

    def _number(self, part: int, factor: Factor, at: Index) -> Vector:
        n, size = suffix(self.lanes), factor.dtype.itemsize
        word = self._field(part, at // factor.span, 8 * size)
        if size == 4:
            return self._float(f"from_bits{n}({word})")
        if size == 1:
            signed = f"to_int{n}({word} << 24u) >> 24"
            byte = signed if factor.dtype.kind == "i" else f"to_int{n}({word} & 255u)"
            return self._float(f"to_float{n}({byte})")
        if self.code.signature.capabilities.gathers_slowly and self.lanes > 1:
            return self._float(f"unpack_half{n}(pack_short{n}(to_int{n}({word} & 65535u)))")
        halves = (Vector(f"unpack_half({word.part(i)})", "float", 1) for i in range(self.lanes))
        return self.code.named(join(list(halves)))

    def _field(self, part: int, at: Index, bits: int) -> Vector:
        """Its lowest bits are those of number `at` in a part of the row."""
        return self._shifted(self._word(part, at // (32 // bits)), at, 32 // bits, bits)

    def _shifted(self, word: Vector, at: Index, count: int, bits: int) -> Vector:
        if not all(is_multiple(x, count) for x in at.terms.values()):
            return self._uint(
                f"{word} >> to_uint(({self.code.integer(at)} & {count - 1}) * {bits})"
            )
        shift = at.constant % count * bits
        return self._uint(f"{word} >> {shift}u") if shift else word

    def _word(self, part: int, number: Index) -> Vector:
        code, step = self.code, PANEL // self.lanes
        first = (
            code.signature.argument(f"part{part}_start", self.blocks.starts[part] * step)
            if part
            else 0
        )
        varying = f"{self.start} + {first} + {code.integer(Index(number.terms))} * {step}"
        position = f"{code.let('int', 1, varying, 'i')} + {number.constant * step}"
        buffer = code.signature.storage(self.panels).buffer
        return code.words(buffer, position, self.lanes, self.guard)

    def _masked(self, word: Vector, bits: int) -> Vector:
        return self._uint(f"{word} & {(1 << bits) - 1}u")

    def _uint(self, text: str) -> Vector:
        return self.code.let("uint", self.lanes, text)

    def _float(self, text: str) -> Vector:
        return self.code.let("float", self.lanes, text)


def start_of(code: Block, panels: Value, row: Index, lanes: int) -> str:
    """The position of the first words of `lanes` rows. The panels are first in their buffer."""
    assert code.signature.storage(panels).offset == 0
    step, number = PANEL // lanes, code.integer(row // lanes)
    stride = code.signature.argument("panel_stride", panels.shape[1] * step)
    text = f"({number} >> {step.bit_length() - 1}) * {stride} + ({number} & {step - 1})"
    return code.let("int", 1, text, "i").text
