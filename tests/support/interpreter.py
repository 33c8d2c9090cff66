"""Runs one work-item of a generated kernel on the host, with no memory behind its buffers.

Integers are exact, and one that leaves its 32 bits by signed arithmetic is a fault, as is an access
outside a buffer. What is read is known only by where it came from, which survives moves and casts.
"""

import functools
import operator
import re
from typing import NamedTuple

_TOKEN = re.compile(r"0x[\da-f]+u?|\d+\.\d*(?:e[-+]?\d+)?f?|\w+|<<|>>|&&|\|\||\+\+|[-+*<>=!]=|\S")
_TYPE = re.compile(r"(?:bool|u?int|float|u?long|wide|double)\d*$|matrix_")
_WORD = re.compile(r"(.*?)(\d*)$")
_LEVELS = ["||", "&&", "|", "^", "&", "== !=", "< > <= >=", "<< >>", "+ -", "* / %"]
_PRECEDENCE = {sign: level for level, signs in enumerate(_LEVELS, 1) for sign in signs.split()}
_OPERATORS = {
    **{"|": operator.or_, "^": operator.xor, "&": operator.and_, "<<": operator.lshift},
    **{">>": operator.rshift, "+": operator.add, "-": operator.sub, "*": operator.mul},
    **{"==": operator.eq, "!=": operator.ne, "<": operator.lt, ">": operator.gt},
    **{"<=": operator.le, ">=": operator.ge, "/": lambda a, b: int(a / b)},
}
_UNPACKED_BYTES = {"char": 1, "uchar": 1, "short": 2, "ushort": 2, "half": 2, "long": 8}
_UNALIGNED_BYTES = {"read_uchars": 1, "read_ushorts": 2, "read_uints": 4, "read_ulongs": 8}
_KEEPING = ("to_", "from_bits", "pack_", "round_to_half")
# Of a longer loop that is not over lanes, these first iterations are run, and then its last.
_ITERATIONS = 2


class Fault(AssertionError):
    pass


class Unsigned(int):
    """A `uint`. A plain `int` is a signed one, and `None` a value that is not known."""


class Stored(NamedTuple):
    """A lane that was read from this byte of a buffer."""

    buffer: str
    byte: int


class WorkItem:
    """Runs at once. A vector is a list, and `content` gives a `Stored` integer's value."""

    def __init__(
        self, kernel, sizes, group, item, content=lambda stored: 2**31 - 1, subgroup_size=0
    ):
        """`sizes` has the bytes of each buffer, by name."""
        self._sizes, self._place, self._content = sizes, (group, item), content
        self._subgroup_size = subgroup_size
        arrays = re.findall(r"(\w+)\[(\d+)\]", kernel.text.local_memory)
        self._lengths = {name: int(length) for name, length in arrays}
        self._names = dict(zip(kernel.text.arguments, kernel.arguments, strict=True))
        self._names.update({name: name for name in sizes})
        self._written_bytes = kernel.text.written_bytes
        self._writes_unaligned, self._elements = kernel.text.writes_unaligned, {}
        #: The first byte of each store, and its lanes.
        self.writes = []
        #: Of all its loops.
        self.iterations = 0
        self._run(_parsed(kernel.text.body))

    def _run(self, statement):
        """Gives whether it ended in `continue`."""
        match statement:
            case ("block", statements):
                return any(map(self._run, statements))
            case ("set", name, value):
                self._names[name] = self._value(value)
            case ("array", name, length):
                self._lengths[name] = length
            case ("put", (_, name, index) as target, value):
                self._value(target)
                self._elements[name, self._value(index)] = self._value(value)
            case ("do", value):
                self._value(value)
            case ("if", test, yes, no):
                return self._run(yes if self._value(test) else no)
            case ("for", start, test, steps, body):
                self._run(start)
                self._loop(test, steps, body)
        return statement == ("continue",)

    def _loop(self, test, steps, body):
        done = 0
        while self._value(test):
            before = self.iterations
            self._run(body)
            earlier, done = dict(self._names), done + 1
            self._run(steps)
            self.iterations += 1
            if done == _ITERATIONS and not steps[1][0][1].startswith("lane"):
                strides = {x: self._names[x] - earlier[x] for _, x, _ in steps[1]}
                each = self.iterations - before
                self.iterations += each * self._skip(test, strides)

    def _skip(self, test, strides):
        """Moves the counters on to the last iteration, and gives by how many."""
        first = {name: self._names[name] for name in strides}

        def goes_on(count):
            self._names.update({name: first[name] + count * strides[name] for name in strides})
            try:
                return self._value(test)
            except Fault:
                return False

        count = 0
        for bit in reversed(range(31)):
            count += (1 << bit) * goes_on(count + (1 << bit))
        goes_on(count)
        return count

    def _value(self, node):
        if not isinstance(node, tuple):
            return self._names.get(node) if isinstance(node, str) else node
        match node:
            case ("call", name, arguments):
                return self._call(name, [self._value(x) for x in arguments])
            case ("?", test, yes, no):
                test = self._value(test)
                if test is None:
                    self._value(yes), self._value(no)
                return None if test is None else self._value(yes if test else no)
            case ("&&", a, b):
                return self._value(a) and self._value(b)
            case ("||", a, b):
                return self._value(a) or self._value(b)
            case (".", vector, letters):
                vector = self._value(vector)
                if not isinstance(vector, list):
                    return None
                order = "0123456789abcdef" if letters[0] == "s" else "xyzw"
                return _vector([vector[order.index(x)] for x in letters.removeprefix("s")])
            case ("[", name, index):
                index = self._value(index)
                if index is not None and not 0 <= index < self._lengths[name]:
                    raise Fault(f"{name}[{index}] lies outside its array")
                return self._elements.get((name, index)) if name.startswith("lanes") else None
            case (sign, a, b):
                return _binary(sign, self._value(a), self._value(b))

    def _call(self, name, arguments):
        word, digits = _WORD.match(name).groups()
        count, first = int(digits or 1), arguments[0] if arguments else None
        buffer, _, verb = word.rpartition("_")
        if buffer in self._sizes:
            unit = nbytes = count * (self._written_bytes if verb == "write" else 4)
            if verb == "write" and self._writes_unaligned:
                nbytes, unit = 4 * count, self._written_bytes
            byte = self._access(buffer, first, nbytes, unit)
            if verb == "write":
                return self.writes.append((byte, _lanes(arguments[1])))
            return None if byte is None else _vector(_spaced(Stored(buffer, byte), count, 4))
        if size := _UNALIGNED_BYTES.get(word):
            byte = self._access(first, arguments[1], size * count, size)
            return _vector(_spaced(Stored(first, byte), size * count // 4, 4))
        if word == "read_clamped":
            places = (min(max(arguments[1] + i, 0), arguments[2]) for i in range(count))
            return [Stored(first, self._access(first, place, 4)) for place in places]
        if word == "copy_async" and arguments[4]:
            self._access(arguments[2], arguments[3], 16)
        if word in ("group_index", "item_index"):
            return _signed(self._place[word == "item_index"])
        if word == "choose" and all(isinstance(x, list) for x in arguments):
            return [{0: no, 1: yes}.get(test) for test, yes, no in zip(*arguments, strict=True)]
        if word == "any_lane":
            return True
        if word == "subgroup_index":
            return self._place[1] // self._subgroup_size
        if word.startswith("make_"):
            lanes = [lane for x in arguments for lane in _lanes(x)]
            return _vector(lanes * count if len(lanes) == 1 else lanes)
        if word.startswith("unpack_") and isinstance(_lanes(first)[0], Stored):
            return _vector(_spaced(_lanes(first)[0], count, _UNPACKED_BYTES[verb]))
        if word in ("to_int", "to_uint") and isinstance(first, int):
            return Unsigned(first % 2**32) if word == "to_uint" else _wrapped(first)
        if word.startswith(_KEEPING):
            return None if isinstance(first, int) else first
        if word == "clamp":
            parts = zip(*map(_lanes, arguments), strict=False)
            return _vector([self._clamp(*part) for part in parts])
        if word == "quotient" and isinstance(first, int):
            x, multiplier, shift = (x % 2**32 for x in (first, *arguments[1]))
            return _wrapped(((x * multiplier >> 32) + x) % 2**32 >> shift)
        if not all(isinstance(x, int) for x in arguments):
            return None
        return {"min": min, "max": max}[word](arguments) if word in ("min", "max") else None

    def _clamp(self, x, lowest, highest):
        x = self._content(x) if isinstance(x, Stored) else highest if x is None else x
        known = all(isinstance(y, int) for y in (x, lowest, highest))
        return min(max(x, lowest), highest) if known else None

    def _access(self, buffer, position, nbytes, unit=None):
        if not isinstance(position, int):
            return None
        byte = position * (unit or nbytes)
        if not 0 <= byte <= self._sizes[buffer] - nbytes:
            raise Fault(f"byte {byte} lies outside {buffer}, of {self._sizes[buffer]}")
        return byte


def _lanes(value):
    return value if isinstance(value, list) else [value]


def _vector(lanes):
    return lanes if len(lanes) > 1 else lanes[0]


def _spaced(first, count, gap):
    return [Stored(first.buffer, first.byte + i * gap) for i in range(count)]


def _wrapped(x):
    return (int(x) + 2**31) % 2**32 - 2**31


def _signed(x):
    if not -(2**31) <= x < 2**31:
        raise Fault(f"an int overflows, to {x}")
    return x


def _binary(sign, a, b):
    if sign == ">>" and isinstance(a, Stored) and isinstance(b, int):
        return Stored(a.buffer, a.byte + b // 8)
    if not (isinstance(a, int) and isinstance(b, int)):
        return None
    result = _OPERATORS[sign](a, b)
    if isinstance(result, bool):
        return result
    return Unsigned(result % 2**32) if Unsigned in (type(a), type(b)) else _signed(result)


@functools.lru_cache(16)
def _parsed(body):
    return _Parser(f"{{{body}}}").statement()


class _Parser:
    def __init__(self, text):
        self._tokens = [x for x in reversed(_TOKEN.findall(text)) if x != "UNROLL"]

    def _takes(self, token):
        return self._tokens[-1] == token and self._tokens.pop()

    def _expect(self, token):
        assert self._takes(token), (token, self._tokens[:-12:-1])

    def _until(self, end, parse):
        found = []
        while not self._takes(end):
            found.append(parse())
            self._takes(",")
        return found

    def statement(self):
        if self._takes("{"):
            return "block", self._until("}", self.statement)
        if self._takes("if"):
            test, yes = self._operand(), self.statement()
            return "if", test, yes, self.statement() if self._takes("else") else ("block", [])
        if self._takes("for"):
            self._expect("(")
            start, (test,) = self.statement(), self._until(";", self._expression)
            return "for", start, test, ("block", self._until(")", self._simple)), self.statement()
        if _TYPE.match(self._tokens[-1]):
            self._tokens.pop()
            if self._tokens[-2] == "[":
                ((_, name, length),) = self._until(";", self._expression)
                return "array", name, length
        statements = self._until(";", self._simple)
        return statements[0] if len(statements) == 1 else ("block", statements)

    def _simple(self):
        target = self._expression()
        if self._takes("++"):
            value = "+", target, 1
        elif self._tokens[-1] in ("=", "+=", "-=", "*="):
            sign, value = self._tokens.pop()[:-1], self._expression()
            value = (sign, target, value) if sign else value
        else:
            return ("continue",) if target == "continue" else ("do", target)
        if isinstance(target, str):
            return "set", target, value
        return ("put", target, value) if target[0] == "[" else ("do", ("+", target, value))

    def _expression(self, level=0):
        node = self._operand()
        while (found := _PRECEDENCE.get(self._tokens[-1], 0)) > level:
            node = self._tokens.pop(), node, self._expression(found)
        if level or not self._takes("?"):
            return node
        yes = self._expression()
        self._expect(":")
        return "?", node, yes, self._expression()

    def _operand(self):
        node = token = self._tokens.pop()
        if token in "-~":
            return "-", 0 if token == "-" else -1, self._operand()
        if token == "!":
            return "==", self._operand(), 0
        if token == "(":
            (node,) = self._until(")", self._expression)
        elif token[0].isdigit():
            number = None if "." in token or token[-1] == "L" else int(token.rstrip("u"), 0)
            node = Unsigned(number) if token[-1] == "u" else number
        elif self._takes("("):
            node = "call", token, self._until(")", self._expression)
        elif self._takes("["):
            node = "[", token, *self._until("]", self._expression)
        while self._takes("."):
            node = ".", node, self._tokens.pop()
        return node
