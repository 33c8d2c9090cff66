"""Einstein summation, as a chain of matrix products."""

import string
from collections import Counter
from math import prod

from tilework.core.errors import InputError
from tilework.graph import build as g
from tilework.graph.value import Value
from tilework.importers.onnx.registry import operator

#: A tensor, with a letter for each axis.
Term = tuple[Value, str]


@operator("Einsum")
def einsum(first: Value, *others: Value, equation: str) -> Value:
    inputs = (first, *others)
    labels, output = _labels(equation, [x.ndim for x in inputs])
    terms = [_diagonals(term) for term in zip(inputs, labels, strict=True)]
    while len(terms) > 1:
        needed = output + "".join(letters for _, letters in terms[2:])
        terms[:2] = [_contract(terms[0], terms[1], needed)]
    return g.convert(_arranged(_summed(terms[0], output), output), first.dtype)


def _labels(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """Each input's letters and the output's, with an ellipsis spelled out in other characters."""
    left, arrow, output = equation.replace(" ", "").partition("->")
    written = left.split(",")
    letters = left.replace("...", "").replace(",", "")
    if len(written) != len(ranks) or not set(letters) <= set(string.ascii_letters):
        raise InputError(f"the equation {equation!r} does not suit {len(ranks)} inputs")
    counts = [
        rank - len(text.replace("...", "")) for text, rank in zip(written, ranks, strict=True)
    ]
    spare = "".join(chr(256 + index) for index in range(max(counts)))
    labels = [
        text.replace("...", spare[len(spare) - count :])
        for text, count in zip(written, counts, strict=True)
    ]
    if not arrow:
        output = "..." + "".join(sorted(letter for letter in letters if letters.count(letter) == 1))
    output = output.replace("...", spare)
    if list(map(len, labels)) != ranks or not set(output) <= set("".join(labels)):
        raise InputError(f"the equation {equation!r} does not suit inputs of ranks {ranks}")
    return labels, output


def _diagonals(term: Term) -> Term:
    """Keeps the diagonal of axes that share a letter."""
    x, letters = term
    for letter, count in Counter(letters).items():
        if count > 1:
            rest = letters.replace(letter, "")
            order = sorted(range(x.ndim), key=lambda axis: letters[axis] == letter)
            x, letters = g.transpose(x, order), rest + letter
            length = x.shape[-1]
            flat = g.reshape(x, (*x.shape[: len(rest)], length**count))
            x = g.slice_axis(flat, -1, None, None, sum(length**power for power in range(count)))
    return x, letters


def _summed(term: Term, kept: str) -> Term:
    x, letters = term
    dropped = [axis for axis, letter in enumerate(letters) if letter not in kept]
    remaining = "".join(letter for letter in letters if letter in kept)
    return (g.reduce("sum", g.widen(x), dropped) if dropped else x), remaining


def _arranged(term: Term, order: str) -> Value:
    return g.transpose(term[0], map(term[1].index, order))


def _contract(left: Term, right: Term, needed: str) -> Term:
    left = _without_ones(left, right)
    right = _without_ones(right, left)
    left, right = _summed(left, needed + right[1]), _summed(right, needed + left[1])
    rows, columns = (
        "".join(c for c in a[1] if c not in b[1]) for a, b in ((left, right), (right, left))
    )
    batch = "".join(c for c in left[1] if c in right[1] and c in needed)
    inner = "".join(c for c in left[1] if c in right[1] and c not in needed)
    sizes = {c: n for x, letters in (left, right) for c, n in zip(letters, x.shape, strict=True)}

    def matrices(term: Term, *groups: str) -> Value:
        x = _arranged(term, "".join(groups))
        if x.shape != tuple(sizes[letter] for letter in "".join(groups)):
            raise InputError(f"the shapes {left[0].shape} and {right[0].shape} do not suit")
        return g.reshape(x, [prod(sizes[letter] for letter in group) for group in groups])

    a, b = matrices(left, batch, rows, inner), matrices(right, batch, inner, columns)
    if a.dtype != b.dtype:
        a, b = g.widen(a), g.widen(b)
    letters = batch + rows + columns
    return g.reshape(g.matmul(a, b), [sizes[letter] for letter in letters]), letters


def _without_ones(term: Term, other: Term) -> Term:
    """An axis of length 1 broadcasts against the other term's, which is as if it were absent."""
    x, letters = term
    ones = [
        axis for axis, letter in enumerate(letters) if x.shape[axis] == 1 and letter in other[1]
    ]
    return g.squeeze(x, ones), "".join(c for axis, c in enumerate(letters) if axis not in ones)
