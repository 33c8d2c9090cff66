"""Leaves a model's large weights where they lie in the file, which protobuf would copy twice."""

from collections.abc import Callable, Iterator

from tilework.graph.value import LARGE_BYTES
from tilework.importers.limits import MAX_LAYERS

# The tags of ModelProto.graph, GraphProto.initializer and TensorProto.raw_data.
_GRAPH, _INITIALIZER, _RAW_DATA = 7 << 3 | 2, 5 << 3 | 2, 9 << 3 | 2
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
# Beyond this many fields, Python takes longer to walk them than the copies do.
_MOST_FIELDS = MAX_LAYERS

#: The raw data that was left out, by the number of its initializer in the main graph.
LeftOut = dict[int, memoryview]


def without_weights(data: bytes) -> tuple[bytes, LeftOut]:
    """Whatever is out of the ordinary stays whole, for protobuf to judge."""
    left_out: LeftOut = {}
    count, budget = 0, iter(range(_MOST_FIELDS))

    def initializer(tensor: memoryview) -> bytes | memoryview:
        nonlocal count
        count += 1
        if len(tensor) < LARGE_BYTES:
            return tensor
        return _rewritten(tensor, budget, _RAW_DATA, lambda raw: left_out.update({count - 1: raw}))

    def graph(message: memoryview) -> bytes:
        return _rewritten(message, budget, _INITIALIZER, initializer)

    try:
        return _rewritten(memoryview(data), budget, _GRAPH, graph), left_out
    except (IndexError, KeyError):
        return data, {}


def _rewritten(
    message: memoryview,
    budget: Iterator[int],
    wanted: int,
    change: Callable[[memoryview], bytes | memoryview | None],
) -> bytes:
    """With the content of each field under one tag changed, or dropped."""
    parts: list[bytes | memoryview] = []
    for tag, start, content, end in _fields(message, budget):
        if tag != wanted:
            parts.append(message[start:end])
        elif (changed := change(message[content:end])) is not None:
            parts += [bytes([tag]), _encoded(len(changed)), changed]
    return b"".join(parts)


def _fields(message: memoryview, budget: Iterator[int]) -> Iterator[tuple[int, int, int, int]]:
    """Each field's tag, and where it starts, its content starts, and it ends."""
    start = 0
    for _ in budget:
        if start == len(message):
            return
        tag, content = _decoded(message, start)
        if tag & 7 == _VARINT:
            _, end = _decoded(message, content)
        elif tag & 7 == _DELIMITED:
            length, content = _decoded(message, content)
            end = content + length
        else:
            end = content + _FIXED_BYTES[tag & 7]
        if end > len(message):
            break
        yield tag, start, content, end
        start = end
    raise IndexError("the fields do not end with the message")


def _decoded(message: memoryview, at: int) -> tuple[int, int]:
    number = 0
    for length in range(10):
        number |= (message[at + length] & 0x7F) << 7 * length
        if message[at + length] < 0x80:
            return number, at + length + 1
    raise IndexError("a number does not end")


def _encoded(number: int) -> bytes:
    groups = [number >> shift & 0x7F for shift in range(0, number.bit_length() or 1, 7)]
    return bytes([0x80 | group for group in groups[:-1]] + groups[-1:])
