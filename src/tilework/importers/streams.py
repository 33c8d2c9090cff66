"""Gives each use of a random operator its own numbers, anew in each call."""

import zlib
from collections import Counter
from collections.abc import Hashable

import numpy as np

from tilework.core.types import UINT32, Shape
from tilework.graph import state
from tilework.graph.build import random
from tilework.importers.limits import check_shape
from tilework.importers.tracing import model_state, trace_notes

_NEXT_CALL = np.array([0, 1], UINT32)
# Any odd step gives each use its own key. A large one keeps the keys of two seeds apart.
_NEXT_USE = 0x85EBCA6B


def stream_for(shape: Shape, seed: Hashable | None, name: str) -> random.Stream:
    """As in ONNX Runtime, each node with a seed has its own generator, so equal seeds draw alike.

    The counter tells calls apart and the key tells uses apart, so no pass can merge two draws.
    """
    check_shape(shape)
    calls = state.ENTROPY if seed is None else model_state().variable("calls", np.zeros(2, UINT32))
    notes = trace_notes()
    if calls not in notes:
        counter = state.read(calls)
        state.write(calls, counter + _NEXT_CALL)
        notes[calls] = counter, Counter()
    counter, uses = notes[calls]
    generator = None if seed is None else (seed, name)
    uses[generator] += 1
    return random.Stream(counter, zlib.crc32(repr(seed).encode()) + uses[generator] * _NEXT_USE)
