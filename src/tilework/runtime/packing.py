"""Packs weights on several threads, a little ahead of their uploads."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from tilework.core.capabilities import ALIGNMENT
from tilework.core.files import THREADS
from tilework.core.threads import Job, in_background
from tilework.core.types import Array
from tilework.graph.parts.boxes import whole, with_span
from tilework.graph.parts.cutting import cut
from tilework.graph.value import Value, ancestry, apply
from tilework.kernels.codegen.buffers import Packed, packed_bytes
from tilework.ops.base import Constant
from tilework.ops.movement import Span

# Packs in the making are this share of all at most, so that the host never has a second copy.
_SHARE, _FEW_BYTES = 0.25, 1 << 18
_PIECE_BYTES, _MOST_PIECES, _MOST_GROWTH = 2 << 20, 64, 8


def packing(packs: Sequence[Value]) -> Iterator[tuple[Value, int, Job[Array]]]:
    """In order: a pack, an offset in it, and the job that gives its bytes from there on.

    Other threads have started on the next few.
    """
    room = _SHARE * sum(pack.form.nbytes for pack in packs)
    if room > 2 * _PIECE_BYTES:
        # Until glibc has freed a larger block, it gives memory back, and each pack faults anew.
        np.empty(4 * _PIECE_BYTES, np.uint8)
    started: deque[tuple[Value, int, Job[Array]]] = deque()
    sizes: deque[int] = deque()
    for pack in packs:
        offset = 0
        for piece in (
            _pieces(pack) if pack.form.nbytes > max(room / 2, 2 * _PIECE_BYTES) else [pack]
        ):
            size, job = piece.form.nbytes, Job(partial(packed_bytes, piece))
            while started and (len(started) > THREADS or size + sum(sizes) > room):
                sizes.popleft()
                yield started.popleft()
            if size > _FEW_BYTES:
                in_background(job.attempt)
            started.append((pack, offset, job))
            sizes.append(size)
            offset += size
            del job
    while started:
        yield started.popleft()


def _pieces(pack: Value) -> list[Value]:
    """Of a table that fills the room by itself. Threads share them, and reuse their memory."""
    return [apply(Packed(), x) for part in pack.inputs for x in _by_rows(part)]


def _by_rows(x: Value) -> list[Value]:
    most = max(_PIECE_BYTES, x.form.nbytes // _MOST_PIECES)
    if x.form.nbytes <= most:
        return [x]
    rows, row_bytes = x.shape[0], x.form.nbytes // x.shape[0]
    # Only the last piece may end in padding.
    unit = ALIGNMENT // math.gcd(row_bytes, ALIGNMENT)
    step = max(most // (row_bytes * unit), 1) * unit
    spans = (Span(first, min(step, rows - first)) for first in range(0, rows, step))
    pieces = [cut(x, with_span(whole(x.shape), 0, span)) for span in spans]
    # Where a recipe cannot be cut, each piece would compute all of it.
    computed = (y for y in ancestry(pieces) if not isinstance(y.op, Constant))
    largest = min(_MOST_GROWTH * step * row_bytes, x.form.nbytes - 1)
    is_cut = all(y.is_constant and y.form.nbytes <= largest for y in computed)
    return pieces if is_cut else [x]
