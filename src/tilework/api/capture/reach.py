"""Finds what a function names: directly, and through the objects and functions that it names."""

import functools
import inspect
import sys
import sysconfig
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from tilework.api.capture.objects import (
    Key,
    Parts,
    count_items,
    goes_by_identity,
    names_in,
    parts_of,
)

# A collection that is longer holds data, not layers. The walk as a whole has a bound too.
_MOST_ITEMS, _MOST_PARTS = 4096, 50_000
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
# Code that mentions one of these may read any attribute.
_REFLECTIVE = frozenset({"getattr", "vars", "__dict__", "attrgetter", "asdict", "astuple"})
# The standard library's own wrappers keep their contents under these.
_WRAPPED = ("func", "data", "maps")
# These read every attribute, and have no part in a result.
_INCIDENTAL = frozenset({"__repr__", "__str__", "__eq__", "__hash__", "__getstate__", "__del__"})


@dataclass(eq=False)
class Reached:
    thing: Any
    parts: Parts
    #: Only a key of a dict leads to it, and no code spells that key out.
    is_guess: bool
    followed: dict[Key, "Reached"] = field(default_factory=dict)


class Reach:
    """An attribute is followed if any code that is reached mentions its name, so that a data set
    which merely lies beside the weights is left alone. The code of installed libraries is not read.
    What is nearest to the function is found first.
    """

    def __init__(self, root: Any) -> None:
        self.found: dict[int, Reached] = {}
        self._home = _package(getattr(_innermost(root), "__module__", None))
        self._names: set[Hashable] = set()
        self._pending: deque[Reached] = deque()
        self._keys: deque[tuple[Reached, Key]] = deque()
        self._is_guessing, self._room = False, _MOST_PARTS
        #: The attributes that wait for some code to mention their name.
        self._waiting: dict[Hashable, list[tuple[Reached, Key]]] = defaultdict(list)
        self._is_reflective = False
        self._assigned_globals: set[tuple[int, str]] = set()
        self._assigned_attributes: set[str] = set()
        self._visit(root)
        while self._pending or self._keys:
            if self._pending:
                self._expand(self._pending.popleft())
            else:
                self._is_guessing = True
                self._follow(*self._keys.popleft())

    def may_refill(self, item: Reached) -> bool:
        """Whether a collection may be a log or a cache, whose user takes items out at will."""
        stores_items = not self._names.isdisjoint(("__setitem__", "setdefault"))
        return stores_items or not issubclass(type(item.thing), dict)

    def sharing_variables(self) -> Iterator[list[Reached]]:
        """Each cell with a function that assigns it, and the users of each assigned global."""
        users = defaultdict(list)
        for item in self.found.values():
            if type(item.thing) is FunctionType and item.parts:
                code = item.thing.__code__
                for name in names_in(code).globals:
                    users[id(item.thing.__globals__), name].append(item)
                for at, name in enumerate(code.co_freevars):
                    if name in names_in(code).assigned_cells:
                        yield [item, item.followed["argument", at]]
        yield from (users[variable] for variable in self._assigned_globals)

    def bookkeeping(self, item: Reached) -> Parts:
        """The plain values that may describe the arrays beside them, as a table's length does."""
        scope = id(item.thing.__globals__) if type(item.thing) is FunctionType else None

        def may_be_assigned(how: str, name: Hashable) -> bool:
            if how == "global":
                return (scope, name) in self._assigned_globals
            return how == "item" or name in self._assigned_attributes or name == "cell_contents"

        return {k: x for k, x in item.parts.items() if type(x) in _ATOMS and may_be_assigned(*k)}

    def _visit(self, thing: Any) -> Reached:
        if id(thing) not in self.found:
            is_closed = self._is_closed(thing) or count_items(thing) > min(self._room, _MOST_ITEMS)
            parts = {} if is_closed else parts_of(thing)
            self._room -= len(parts)
            self.found[id(thing)] = Reached(thing, parts, self._is_guessing)
            self._pending.append(self.found[id(thing)])
        return self.found[id(thing)]

    def _expand(self, item: Reached) -> None:
        is_foreign = False
        if type(item.thing) is FunctionType:
            # A wrapper takes the `__module__` of the function that it wraps.
            is_foreign = self._is_foreign(item.thing.__globals__.get("__name__"))
            if not is_foreign:
                self._read(item.thing)
        for key, part in item.parts.items():
            how, name = key
            if type(part) in _ATOMS or (how == "global" and is_foreign):
                continue
            if how == "item" and part is name and not goes_by_identity(part):
                continue
            if how == "item" and type(name) is str and name not in self._names:
                self._keys.append((item, key))
                self._waiting[name].append((item, key))
            elif how not in ("attribute", "slot") or self._is_used(item.thing, str(name), part):
                self._follow(item, key)
            elif not str(name).startswith("__"):
                self._waiting[name].append((item, key))

    def _is_used(self, owner: Any, name: str, part: Any) -> bool:
        if name.startswith("__"):
            return type(part) is FunctionType and name not in _INCIDENTAL
        if self._is_reflective or name in self._names:
            return True
        kind = type(owner)
        # What a library's methods read is not known.
        has_foreign_methods = kind.__module__ not in ("builtins", "types") and any(
            self._is_foreign(_module(base)) and _module(base) not in ("builtins", "abc", "typing")
            for base in kind.__mro__
        )
        return has_foreign_methods and (name in _WRAPPED or issubclass(type(part), np.ndarray))

    def _read(self, function: FunctionType) -> None:
        names = names_in(function.__code__)
        self._names |= names.attributes
        self._assigned_globals.update((id(function.__globals__), x) for x in names.assigned_globals)
        if function.__name__ != "__init__":
            self._assigned_attributes |= names.assigned_attributes
        self._is_reflective |= not _REFLECTIVE.isdisjoint(names.globals | names.attributes)
        for name in list(self._waiting if self._is_reflective else names.attributes):
            for item, key in self._waiting.pop(name, ()):
                if key[0] != "item" or name in names.attributes:
                    self._follow(item, key)

    def _follow(self, item: Reached, key: Key) -> None:
        item.followed[key] = self._visit(item.parts[key])

    def _is_closed(self, thing: Any) -> bool:
        kind = type(thing)
        if issubclass(kind, np.ndarray):
            return thing.dtype != object
        if issubclass(kind, type):
            return self._is_foreign(_module(thing))
        if issubclass(kind, ModuleType):
            return self._is_foreign(vars(thing).get("__name__"))
        return _package(_module(kind)) == "tilework"

    def _is_foreign(self, module: Any) -> bool:
        """The package of the compiled function is the user's, even if it is installed."""
        package = _package(module)
        if package in ("tilework", "numpy", *sys.builtin_module_names):
            return True
        return package != self._home and _is_installed(package)


def _innermost(fn: Any) -> Any:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return inspect.unwrap(fn) if type(fn) is FunctionType else fn


def _module(kind: type) -> Any:
    return type.__getattribute__(kind, "__module__")


def _package(module: Any) -> str:
    return module.partition(".")[0] if isinstance(module, str) else ""


@functools.lru_cache(256)
def _is_installed(package: str) -> bool:
    module = sys.modules.get(package)
    places = [getattr(module, "__file__", None) or "", *getattr(module, "__path__", ())]
    roots = tuple(map(sysconfig.get_path, ("stdlib", "platstdlib", "purelib", "platlib")))
    return any(x.startswith(roots) or "site-packages" in x or "dist-packages" in x for x in places)
