"""Leaves a model's large weights where they lie in the file, which protobuf would copy twice."""

import os
from collections.abc import Iterator

from tilework.graph.value import LARGE_BYTES
from tilework.importers.limits import MAX_LAYERS

_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
#: The messages that lead to tensors: what each holds under these field numbers.
_PARTS = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node", 5: "tensor"},
    "function": {7: "node"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {9: "raw_data"},
}
_RAW_DATA, _FLOAT_DATA, _IS_FLOAT = 9 << 3 | _DELIMITED, 4 << 3 | _DELIMITED, bytes([2 << 3, 1])
# Beyond this many fields, Python takes longer to walk them than the copies do.
_MOST_FIELDS = MAX_LAYERS

#: The raw data that was left out, by the token that has taken its place.
LeftOut = dict[bytes, memoryview]


def without_weights(data: bytes | memoryview) -> tuple[bytes | memoryview, LeftOut]:
    """Whatever is out of the ordinary stays whole, for protobuf to judge."""
    left_out: LeftOut = {}
    allowance = iter(range(_MOST_FIELDS))

    def rewritten(message: memoryview, kind: str) -> bytes:
        if kind == "raw_data":
            left_out[token := os.urandom(16)] = message
            return token
        fields, parts = list(_fields(message, allowance)), list[bytes | memoryview]()
        lists_floats = kind == "tensor" and _lists_floats(message, fields)
        for tag, start, content, end in fields:
            tag = _RAW_DATA if lists_floats and tag == _FLOAT_DATA else tag
            inner = _PARTS[kind].get(tag >> 3)
            if inner and tag & 7 == _DELIMITED and end - content >= LARGE_BYTES:
                changed = rewritten(message[content:end], inner)
                parts += [_encoded(tag), _encoded(len(changed)), changed]
            else:
                parts.append(message[start:end])
        return b"".join(parts)

    try:
        return rewritten(memoryview(data), "model"), left_out
    except (IndexError, KeyError, RecursionError):
        return data, {}


def _lists_floats(tensor: memoryview, fields: list[tuple[int, int, int, int]]) -> bool:
    """Whether its data are one packed list of floats, which has the same bytes as raw data."""
    data = [tag for tag, *_ in fields if tag >> 3 in (_RAW_DATA >> 3, _FLOAT_DATA >> 3)]
    return data == [_FLOAT_DATA] and any(tensor[a:b] == _IS_FLOAT for _, a, _, b in fields)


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
