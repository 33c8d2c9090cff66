"""How much code a driver's compiler sees in a kernel, once it has inlined and unrolled it."""

import functools
import re
from collections import Counter

from tilework.core.kernel import KernelText

# Drivers inline these built-ins, with their tables and their reduction of arguments.
_BUILT_INS = {
    "exp": 16,
    **dict.fromkeys(("log", "log1p", "sinh", "cosh", "asin", "acos", "atan"), 64),
    **dict.fromkeys(("asinh", "acosh", "atanh", "sin", "cos", "tan", "pow", "fmod"), 128),
}
_OPERATORS = "+-*/%&|^~<>"
# A guarded read is a branch, which costs a compiler far more than arithmetic does.
_BRANCH = 16
_CALL = re.compile(r"\b\w+(?=\()")
_ALIAS = re.compile(r"^#define (\w+)(?:\(.*?\))? (.*)", re.MULTILINE)
_FUNCTION = re.compile(r"^\w+ (\w+)\([^)]*\) \{", re.MULTILINE)
_COUNTED_LOOP = r"for \(int \w+ = 0; \w+ < (\d+); \w+\+\+\) \{"
_HINTED, _COUNTED = re.compile(rf"UNROLL\s+{_COUNTED_LOOP}"), re.compile(_COUNTED_LOOP)
_BRACE = re.compile("[{}]")


@functools.lru_cache(256)
def code_size(kernel: KernelText) -> int:
    """Its operators and calls. Vectors are narrow or native, so lanes are not counted."""
    return _size(kernel.body, _helpers(kernel.functions), _HINTED)


@functools.lru_cache(256)
def _helpers(functions: str) -> dict[str, int]:
    """The size of each. It is defined after those that it calls."""
    sizes = dict(_BUILT_INS)
    found = [*_ALIAS.finditer(functions), *_FUNCTION.finditer(functions)]
    for match in sorted(found, key=re.Match.start):
        if match.re is _ALIAS:
            sizes[match[1]] = sizes.get(match[2]) or _size(match[2], sizes, _COUNTED)
        else:
            # A helper's loops are short, so compilers unroll them unasked.
            sizes[match[1]] = _size(_braced(functions, match.end()), sizes, _COUNTED)
    return sizes


def _size(text: str, helpers: dict[str, int], unrolled: re.Pattern[str]) -> int:
    if loop := unrolled.search(text):
        inside = _braced(text, loop.end())
        around = text[: loop.start()] + text[loop.end() + len(inside) + 1 :]
        return int(loop[1]) * _size(inside, helpers, unrolled) + _size(around, helpers, unrolled)
    calls = sum(n * helpers.get(name, 1) for name, n in Counter(_CALL.findall(text)).items())
    return calls + sum(map(text.count, _OPERATORS)) + _BRANCH * text.count("?")


def _braced(text: str, start: int) -> str:
    """From `start`, which follows an opening brace, to the brace that closes it."""
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return text[start : brace.start()]
    raise ValueError("a kernel's braces do not match")
