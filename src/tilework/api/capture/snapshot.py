"""The arrays that a function names, as its last trace left them.

So only the function's own changes reach its next trace. If nothing else has changed, the function
itself runs. Otherwise a copy of it does, which names the saved arrays: the user's objects are
never put back as they were, since other code may be using them. Items that were added to a
collection count, since a new shape may need them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tilework.api.capture.arrays import Saved, Span, is_mapped, save, saved_bytes
from tilework.api.capture.objects import (
    Key,
    Parts,
    assign,
    begin_copy,
    count_items,
    goes_by_identity,
    is_argument,
    parts_of,
)
from tilework.api.capture.reach import Reach, Reached
from tilework.api.tensors import Tensor
from tilework.core.errors import ModelError
from tilework.core.types import Array, unnarrowed
from tilework.graph.value import constant

# A snapshot holds at most twice the bytes that operators took, and so many more.
_SPARE_BYTES, _SPARE_BYTES_FOR_GUESSES = 128 << 20, 16 << 20


class HasWeights:
    """A model. It keeps its own weights, so a function that names it need only keep the name."""


@dataclass
class _Node:
    """An array, a tensor or a model, or an object on the way to one."""

    thing: Any
    #: The parts that are nodes too, by their numbers.
    kept: dict[Key, int]
    #: All that it held, if it is a list, a tuple or a dict.
    items: Parts
    #: Plain values that a copy takes from here, so that they agree with its arrays.
    bookkeeping: Parts
    saved: Saved | None = None
    #: The nodes that share memory or a variable with this one, and so are copied with it.
    ties: list[int] = field(default_factory=list)
    #: Whether it may lose items without their being put back in a copy.
    may_shrink: bool = False


class Snapshot:
    """Its first node is the function."""

    def __init__(self, nodes: list[_Node]) -> None:
        self._nodes = nodes

    @staticmethod
    def take(fn: Callable[..., Any], originals: Mapping[int, Any], used_bytes: int) -> Snapshot:
        """`originals` has what each copy stands for, by the copy's `id`."""
        reach = Reach(fn)
        found = list(reach.found.values())
        arrays = list(_affordable(found, used_bytes))
        saved = {arrays[at]: x for at, x in save([np.asarray(x.thing) for x in arrays]).items()}
        spans = defaultdict(list)
        for item, view in saved.items():
            spans[view.span].append(item)
        ties: dict[Reached, list[Reached]] = defaultdict(list)
        for group in (*spans.values(), *reach.sharing_variables()):
            for item, following in zip(group, group[1:] + group[:1], strict=True):
                ties[item].append(following)
        needs = {item: [*item.followed.values(), *ties[item]] for item in found}
        leading = _dependents([x for x in found if x in saved or _is_fixed(x.thing)], needs)
        numbers = {item: at for at, item in enumerate(x for x in found if x in leading)}

        def original(thing: Any) -> Any:
            return originals.get(id(thing), thing)

        def named(key: Key) -> Key:
            return key[0], original(key[1])

        def node(item: Reached) -> _Node:
            kept = {named(k): numbers[x] for k, x in item.followed.items() if x in leading}
            items = {named(k): original(x) for k, x in item.parts.items() if k[0] == "item"}
            plain = {named(k): x for k, x in reach.bookkeeping(item).items()}
            tied = [numbers[x] for x in ties[item]]
            thing, may_shrink = original(item.thing), reach.may_refill(item)
            return _Node(thing, kept, items, plain, saved.get(item), tied, may_shrink)

        return Snapshot(list(map(node, numbers)))

    def restore(self, fn: Callable[..., Any]) -> Restored:
        nodes = self._nodes
        changed = [at for at, node in enumerate(nodes) if self._has_changed(node)]
        needs = {at: [*node.kept.values(), *node.ties] for at, node in enumerate(nodes)}
        return Restored(fn, nodes, _dependents(changed, needs))

    def detached(self) -> Detached:
        """For a pickle, in which the function may be no more than its name."""
        held = {0}
        for node in self._nodes:
            parts = parts_of(node.thing) if node.kept else {}
            held.update(
                at for key, at in node.kept.items() if parts.get(key) is self._nodes[at].thing
            )
        return Detached([_portable(node, at in held) for at, node in enumerate(self._nodes)])

    def _has_changed(self, node: _Node) -> bool:
        if node.saved:
            return not _is_array(node.thing) or not node.saved.matches(node.thing)
        return _is_rebound(node, self._nodes)


class Restored:
    """A function that names what a snapshot saved. Only the `stale` nodes are copied for it."""

    def __init__(self, fn: Callable[..., Any], nodes: Sequence[_Node], stale: set[int]) -> None:
        self._nodes, self._stale = nodes, stale
        self._copies: dict[int, Any] = {}
        self._memory: dict[Span, Array] = {}
        self._scopes: dict[int, dict[str, Any]] = {}
        self._unfilled: list[tuple[int, Parts]] = []
        self._numbers = {id(nodes[at].thing): at for at in stale}
        #: The `id` of each array that is as it was saved.
        self.unchanged = {id(x.thing) for at, x in enumerate(nodes) if x.saved and at not in stale}
        self.fn = self._restored(0) if 0 in stale else fn
        # Filling a copy after it is made lets copies refer to each other in circles.
        while self._unfilled:
            at, parts = self._unfilled.pop()
            for key, part in parts.items():
                how, name = key
                if goes_by_identity(name) and id(name) in self._numbers:
                    name = self._restored(self._numbers[id(name)])
                if how != "key":
                    assign(self._copies[at], (how, name), self._part(at, key, part))
        self._before = {at: parts_of(x) for at, x in self._copies.items() if not nodes[at].saved}

    def conclude(self, used_bytes: int) -> Snapshot:
        """After the function has run. The variables and attributes that it assigned in copies are
        assigned for it in the originals, unless they may describe a collection's copy that changed.
        """
        originals = {id(copy): self._nodes[at].thing for at, copy in self._copies.items()}
        changes = [
            (self._nodes[at].thing, key, part)
            for at, before in self._before.items()
            for key, part in parts_of(self._copies[at]).items()
            if part is not before.get(key, self)
        ]
        if not any(key[0] in ("item", "key") for _, key, _ in changes):
            for thing, key, part in changes:
                original = originals.get(id(part))
                assign(thing, key, part if original is None else original)
        return Snapshot.take(self.fn, originals, used_bytes)

    def _restored(self, at: int) -> Any:
        node = self._nodes[at]
        if at not in self._stale:
            return node.thing
        if at not in self._copies:
            self._copies[at] = self._array(node.saved, node.thing) if node.saved else self._copy(at)
        return self._copies[at]

    def _array(self, saved: Saved, original: Array | None) -> Array:
        if saved.span not in self._memory:
            self._memory[saved.span] = saved.span.content.copy()
        array = saved.view_of(self._memory[saved.span])
        if original is not None and type(original) not in (np.ndarray, np.memmap):
            array = array.view(type(original))
            vars(array).update(vars(original))
        return array

    def _copy(self, at: int) -> Any:
        node = self._nodes[at]
        now = parts_of(node.thing)
        parts = node.items | now
        is_rebound = _is_rebound(node, self._nodes)
        parts |= {k: x for k, x in node.bookkeeping.items() if is_rebound or k[0] != "item"}
        parts |= dict.fromkeys(node.kept)
        keys = [key for key in parts if is_argument(node.thing, key)]
        arguments = {key: self._part(at, key, parts.pop(key)) for key in keys}
        self._unfilled.append((at, parts))
        return begin_copy(node.thing, arguments, self._scopes)

    def _part(self, at: int, key: Key, part: Any) -> Any:
        kept = self._nodes[at].kept
        return self._restored(kept[key]) if key in kept else part


@dataclass(frozen=True)
class Detached:
    """A snapshot with only a type in place of each object that the function still leads to."""

    nodes: list[_Node]

    def attach(self, fn: Callable[..., Any]) -> Snapshot:
        nodes = [replace(node) for node in self.nodes]
        pending: list[tuple[int, Any]] = [(0, fn)] if nodes else []
        seen = set()
        for at, thing in pending:
            if at in seen:
                continue
            seen.add(at)
            node = nodes[at]
            if isinstance(node.thing, _Kind):
                node.thing = node.thing.check(thing, node)
            parts = parts_of(node.thing) if node.kept or node.items else {}
            parts = node.bookkeeping | parts
            node.items = {k: parts.get(k) for k in node.items if k in parts or k in node.kept}
            pending += [(number, parts.get(key)) for key, number in node.kept.items()]
        return Snapshot(nodes)


@dataclass(frozen=True)
class _Kind:
    name: str

    def check(self, thing: Any, node: _Node) -> Any:
        """What is found in an object's place. An array is saved, and need not be there."""
        if type(thing).__name__ == self.name:
            return thing
        if node.saved:
            return None
        for kind in (dict, list, tuple):
            if kind.__name__ == self.name:
                return kind()
        raise ModelError(f"fn named a {self.name} when it was pickled, which is not there now")


def _is_rebound(node: _Node, nodes: Sequence[_Node]) -> bool:
    """Whether one of its names stands for another thing than it did."""
    if not node.kept or (node.may_shrink and count_items(node.thing) < len(node.items)):
        return False
    parts = parts_of(node.thing)
    return any(parts.get(key, node) is not nodes[at].thing for key, at in node.kept.items())


def _affordable(found: Iterable[Reached], used_bytes: int) -> Iterator[Reached]:
    """The arrays to save. One that dwarfs all that the operators took is a data set."""
    total = 0
    for item in found:
        if _is_array(item.thing) and is_mapped(item.thing):
            spare = _SPARE_BYTES_FOR_GUESSES if item.is_guess else _SPARE_BYTES
            if total + (size := saved_bytes(item.thing)) <= 2 * used_bytes + spare:
                total += size
                yield item


def _portable(node: _Node, is_held: bool) -> _Node:
    thing = node.thing
    if isinstance(thing, Tensor):
        thing = _Weights(thing)
    elif not isinstance(thing, np.generic) and (is_held or node.saved):
        thing = _Kind(type(thing).__name__)
    # A key that goes by its identity would find nothing in another process.
    kept, items, plain = (
        {key: part for key, part in parts.items() if not goes_by_identity(key[1])}
        for parts in (node.kept, dict.fromkeys(node.items), node.bookkeeping)
    )
    return replace(node, thing=thing, kept=kept, items=items, bookkeeping=plain)  # type: ignore[arg-type]


@dataclass(frozen=True)
class _Weights:
    """Pickles a tensor as a constant, which needs no device."""

    tensor: Tensor

    def __reduce__(self) -> tuple[Any, ...]:
        return _constant_tensor, (self.tensor.numpy(), self.tensor.quant)


def _constant_tensor(array: Array, quant: Any) -> Tensor:
    return Tensor(constant(unnarrowed(array)), quant)


def _is_array(thing: Any) -> bool:
    return issubclass(type(thing), np.ndarray) and not thing.dtype.hasobject


def _is_fixed(thing: Any) -> bool:
    """Whether it holds numbers that cannot change, so that only its name needs keeping."""
    if issubclass(type(thing), Tensor):
        return thing._tracer is None
    return issubclass(type(thing), np.number | HasWeights)


def _dependents(sources: Iterable[Any], needs: Mapping[Any, Sequence[Any]]) -> set[Any]:
    """The `sources`, and all that need one of them, however indirectly."""
    users = defaultdict(list)
    for user, needed in needs.items():
        for item in needed:
            users[item].append(user)
    found = set(sources)
    pending = list(found)
    while pending:
        new = set(users[pending.pop()]) - found
        found |= new
        pending += new
    return found
