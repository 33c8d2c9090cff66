"""Runs a network token by token. Its keys and values stay on the device, and grow in place."""

import math
import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import astuple, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from tilework.backends.device import Device
from tilework.core.counters import Counters
from tilework.core.errors import DeviceError
from tilework.core.types import FLOAT32, INT32, Array
from tilework.graph import build as g
from tilework.graph.value import Value
from tilework.language.draws import draw_inputs, trace_draw
from tilework.language.network import TOKEN_AXIS, Network
from tilework.language.sampling import Sampling
from tilework.runtime.executor import Executor
from tilework.runtime.growth import Prefix
from tilework.runtime.reports import MemoryUse, Stats
from tilework.runtime.resident import Data, all_on_host, form_of, on_host
from tilework.runtime.storage.entries import own_storage
from tilework.runtime.widening import SpoiledError

#: A prompt goes through in runs of so many tokens, which bounds the intermediates.
CHUNK = 512
# Steps that are this quick together are queued before any is read, so that the device does not
# idle while the host prepares the next.
_BATCH_SECONDS, _MOST_STEPS = 0.02, 24
# The name of the ids tells the trace what is wanted: the next token, its logits, or all logits.
_BEST, _LAST, _EVERY = _KINDS = "ids", "last scored ids", "scored ids"


class _Cache(NamedTuple):
    """It never changes, so any number of streams may go on from one."""

    ids: tuple[int, ...]
    layers: Sequence[Data]


class Decoder:
    def __init__(self, network: Network, device: Device, precision: str) -> None:
        self.network, self.counters = network, Counters()
        self._names = [f"cache {number}" for number in range(len(network.empty_caches))]
        axes = dict.fromkeys(_KINDS, 1) | dict.fromkeys(self._names, TOKEN_AXIS)
        trace = partial(_trace, network, self._names)
        storage = network.storage and network.storage._replace(check=network.check)
        self._executor = Executor(trace, device, precision, open_axes=axes, storage=storage)
        self._sampler = Executor(trace_draw, device, storage=own_storage("draw"))
        self._latest = self._empty = _Cache((), network.empty_caches)
        self._kind, self._step_seconds = _BEST, math.inf
        self._widened = self._executor.widened

    def preload(self) -> None:
        self.network.check()
        self.counters.during(self._executor.preload)

    def logits(self, ids: Sequence[int]) -> Array:
        logits = np.empty((len(ids), self.network.vocabulary), FLOAT32)
        layers, chunk = self._empty.layers, CHUNK if self.network.scores_all else 1
        for start in range(0, len(ids), chunk):
            self.network.check()
            inputs = self._inputs(_EVERY, np.array([ids[start : start + chunk]], INT32), layers)
            made = self.counters.during(
                partial(self._executor.run, inputs, resident=True, waits=True)
            )
            logits[start : start + chunk] = self.counters.during(on_host, made["logits"])
            layers = [made[name] for name in self._names]
            if self._needs_floats(layers):
                return self.logits(ids)
        self.network.check()
        return logits

    def tokens(self, prompt: Sequence[int], count: int, sampling: Sampling) -> Iterator[int]:
        """The next `count`. Whatever the prompt shares with the latest text is not run again."""
        cache = self._shared_with(prompt[:-1])
        new, done, steps = prompt[len(cache.ids) :], 0, 1
        while done < count:
            began, draws = time.perf_counter(), range(done, min(done + steps, count))
            try:
                made = self.counters.during(self._advanced, cache, new, draws, sampling)
            except SpoiledError:
                # The layer that overflowed now stays in float32.
                continue
            except DeviceError:
                # The cache may be among the work that was lost.
                self._latest = self._empty
                raise
            if self._needs_floats(made[0].layers):
                cache, new = self._empty, [*cache.ids, *new]
                continue
            # A prompt, a new plan or a copy of the cache says nothing of the steps to come.
            self._step_seconds = min(self._step_seconds, (time.perf_counter() - began) / len(draws))
            steps = min(max(int(_BATCH_SECONDS / max(self._step_seconds, 1e-6)), 1), _MOST_STEPS)
            self._latest, tokens = made
            cache, new, done = made[0], tokens[-1:], draws.stop
            yield from tokens

    def memory(self) -> MemoryUse:
        """That of a step after the latest text, or else of a short prompt."""
        self.network.check()
        layers = self._latest.layers
        inputs = self._inputs(
            self._kind, np.zeros((1, 1 if self._latest.ids else 2), INT32), layers
        )
        use = self.counters.during(self._executor.memory, inputs)
        held = sum(form_of(x.buffer if isinstance(x, Prefix) else x).nbytes for x in layers)
        return replace(use, planned=use.planned + held)

    def stats(self) -> Stats:
        return Stats(*astuple(self.counters))

    def close(self) -> None:
        self._latest = self._empty
        self._executor.close()
        self._sampler.close()

    def _needs_floats(self, layers: Sequence[Data]) -> bool:
        """Whether a text must be run again, because a key or a value has overflowed a half."""
        if not self.network.narrows_caches or form_of(layers[0]).dtype == FLOAT32:
            return False
        # Attention is then not finite either, which the executor notices.
        if (widened := self._executor.widened) != self._widened:
            if not all(np.isfinite(on_host(x)).all() for x in layers):
                self._empty = _Cache((), [x.astype(FLOAT32) for x in self.network.empty_caches])
            self._widened = widened
        return form_of(self._empty.layers[0]).dtype == FLOAT32

    def _shared_with(self, ids: Sequence[int]) -> _Cache:
        cache = self._latest
        pairs = enumerate(zip(cache.ids, ids, strict=False))
        length = next((i for i, (a, b) in pairs if a != b), min(len(cache.ids), len(ids)))
        if length == len(cache.ids):
            return cache
        # Sizes of 0 and 1 are never open, so keeping one token would cost a plan.
        if length < 2:
            self._latest = self._empty
            return self._empty
        layers = [self._executor.shortened(x, TOKEN_AXIS, length) for x in cache.layers]
        return _Cache(cache.ids[:length], layers)

    def _advanced(
        self, cache: _Cache, new: Sequence[int], draws: range, sampling: Sampling
    ) -> tuple[_Cache, list[int]]:
        """Adds the `new` ids, and draws tokens. Each goes to the next step without the host."""
        self._kind = kind = _BEST if sampling.is_greedy else _LAST
        self.network.check()
        layers = cache.layers
        drawn: list[Data] = []
        *earlier, ids = (np.array([new[i : i + CHUNK]], INT32) for i in range(0, len(new), CHUNK))
        for chunk in earlier:
            layers = self._step(kind, chunk, layers)[1]
        for draw in draws:
            made, layers = self._step(kind, drawn[-1] if drawn else ids, layers)
            if not sampling.is_greedy:
                inputs = {"logits": made["logits"], **draw_inputs(sampling, draw)}
                made = self._sampler.run(inputs, resident=True)
            drawn.append(made["token"])
        tokens = [int(token.item()) for token in all_on_host(drawn)]
        self.network.check()
        return _Cache((*cache.ids, *new, *tokens[:-1]), layers), tokens

    def _step(
        self, kind: str, ids: Data, layers: Sequence[Data]
    ) -> tuple[dict[Hashable, Data], list[Data]]:
        made = self._executor.run(self._inputs(kind, ids, layers), resident=True)
        return made, [made[name] for name in self._names]

    def _inputs(self, name: str, ids: Data, layers: Sequence[Data]) -> dict[str, Data]:
        return {name: ids, **dict(zip(self._names, layers, strict=True))}


def _trace(
    network: Network, names: Sequence[str], inputs: Mapping[str, Value]
) -> dict[Hashable, Value]:
    (kind,) = inputs.keys() & _KINDS
    ids, caches = inputs[kind], [inputs[name] for name in names]
    logits, caches = network.forward(ids, caches, kind != _EVERY)
    logits = g.reshape(g.widen(logits), (-1, network.vocabulary))
    outputs: dict[Hashable, Value] = dict(zip(names, caches, strict=True))
    if kind != _BEST:
        return {"logits": logits, **outputs}
    with g.layer("best token"):
        return {"token": g.reduce("argmax", logits, 1, keepdims=True), **outputs}
