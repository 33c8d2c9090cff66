"""Takes Python objects apart and copies them, without running their own code."""

import dis
import functools
import gc
from abc import ABCMeta
from collections import OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from enum import Enum
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, Literal, NamedTuple

import numpy as np

#: How an object holds a part, and under which name. A "field" is set by `setattr`, and an
#: "argument" only as the object is made. A "key" of a dict, like an item of a set, is its own name.
Key = tuple[Literal["item", "key", "attribute", "slot", "global", "field", "argument"], Hashable]
Parts = dict[Key, Any]

CLASS: Key = ("argument", "__class__")

_CONTAINERS = (dict, list, deque, tuple, set, frozenset, np.ndarray)
_PLAIN = (object, SimpleNamespace, ModuleType, *_CONTAINERS)
_CACHED = type(functools.cache(len))
_WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    BuiltinFunctionType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    MethodWrapperType: ("__self__",),
    _CACHED: ("__wrapped__",),
}
_OWN_TO_A_CLASS = ("__dict__", "__weakref__", "_abc_impl")


class Names(NamedTuple):
    """What some code mentions, with the functions that are defined in it."""

    globals: set[str]
    #: Any text among its constants counts too, since it may be given to `getattr`.
    attributes: set[str]
    assigned_globals: set[str]
    assigned_attributes: set[str]
    assigned_cells: set[str]


@functools.lru_cache(1024)
def names_in(code: CodeType) -> Names:
    """Do not change the sets."""
    names = Names(set(), set(), set(), set(), set())
    homes = {
        **dict.fromkeys(("LOAD_GLOBAL", "LOAD_NAME"), names.globals),
        **dict.fromkeys(("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"), names.attributes),
        **dict.fromkeys(("STORE_GLOBAL", "DELETE_GLOBAL"), names.assigned_globals),
        "STORE_ATTR": names.assigned_attributes,
        "STORE_DEREF": names.assigned_cells,
    }
    for instruction in dis.get_instructions(code):
        if instruction.opname in homes:
            homes[instruction.opname].add(instruction.argval)
        elif instruction.opname == "MATCH_CLASS":
            names.globals.add("getattr")
        elif instruction.opname == "STORE_SUBSCR":
            names.attributes.add("__setitem__")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            for outer, inner in zip(names, names_in(constant), strict=True):
                outer.update(inner)
        else:
            items = constant if isinstance(constant, tuple) else (constant,)
            names.attributes.update(item for item in items if isinstance(item, str))
    names.globals.update(names.assigned_globals)
    if "globals" in names.globals:
        names.globals.update(names.attributes)
    return names


def parts_of(thing: Any) -> Parts:
    """All that an object refers to, or nothing if it is of a kind that cannot be copied."""
    kind = type(thing)
    parts: Parts = {}
    if kind is CellType:
        with suppress(ValueError):
            parts["field", "cell_contents"] = thing.cell_contents
    elif kind in _WRAPPERS:
        parts = {("argument", name): getattr(thing, name) for name in _WRAPPERS[kind]}
    elif kind is MappingProxyType:
        parts = {("argument", 0): gc.get_referents(thing)[0]}
    elif kind is FunctionType:
        scope = thing.__globals__
        parts = {("global", x): scope[x] for x in names_in(thing.__code__).globals if x in scope}
        parts.update((("argument", at), cell) for at, cell in enumerate(thing.__closure__ or ()))
        parts.update((("field", x), getattr(thing, x)) for x in ("__defaults__", "__kwdefaults__"))
        parts.update(_attributes(thing))
    elif issubclass(kind, type):
        if not issubclass(thing, Enum):
            parts = {("argument", at): base for at, base in enumerate(thing.__bases__)}
            parts.update((("attribute", name), part) for name, part in _namespace(thing).items())
    elif _builtin_base(kind) in _PLAIN and not issubclass(kind, Enum):
        parts = {CLASS: kind, **_items(thing), **_attributes(thing)}
        if issubclass(kind, defaultdict):
            parts["field", "default_factory"] = thing.default_factory
        for name, slot in _slots(kind).items():
            with suppress(AttributeError):
                parts["slot", name] = slot.__get__(thing)
    return parts


def count_items(thing: Any) -> int:
    base = _builtin_base(type(thing))
    if base is np.ndarray:
        return int(thing.size)
    return base.__len__(thing) if base in _CONTAINERS else 0


def goes_by_identity(thing: Any) -> bool:
    """Whether a dict or a set would take its copy for something else."""
    return thing is not None and type(thing).__hash__ is object.__hash__


def is_argument(thing: Any, key: Key) -> bool:
    """Whether a copy needs this part when it is made."""
    return key[0] == "argument" or (key[0] == "item" and issubclass(type(thing), tuple | frozenset))


def begin_copy(thing: Any, arguments: Mapping[Key, Any], scopes: dict[int, dict[str, Any]]) -> Any:
    """A copy that has only its `arguments`. Copies of one module's functions share `scopes`."""
    kind, given = type(thing), list(arguments.values())
    if kind is CellType:
        return CellType()
    if kind in (BuiltinFunctionType, MethodWrapperType):
        return getattr(given[0], thing.__name__)
    if kind is _CACHED:
        return functools.lru_cache(**thing.cache_parameters())(given[0])
    if kind is functools.partial:
        partial = functools.partial(given[0], *given[1])
        partial.__setstate__((*given, dict(vars(thing))))  # type: ignore[attr-defined]
        return partial
    if kind in _WRAPPERS or kind is MappingProxyType:
        return kind(*given)
    if kind is FunctionType:
        if id(thing.__globals__) not in scopes:
            scopes[id(thing.__globals__)] = dict(thing.__globals__)
        scope = scopes[id(thing.__globals__)]
        return FunctionType(thing.__code__, scope, thing.__name__, None, tuple(given) or None)
    if issubclass(kind, type):
        return _class(kind, thing.__name__, tuple(given), _namespace(thing))
    kind, base = arguments[CLASS], _builtin_base(kind)
    if hasattr(kind, "__del__"):
        # The copy owns nothing, and must not close what the original does.
        namespace = {"__del__": lambda _: None, "__slots__": (), "__module__": kind.__module__}
        kind = _class(type(kind), kind.__name__, (kind,), namespace)
    if base in (tuple, frozenset):
        return base.__new__(kind, [part for key, part in arguments.items() if key != CLASS])
    if base is np.ndarray:
        return np.empty(thing.shape, object)
    copy = base.__new__(kind)
    if base is deque:
        deque.__init__(copy, (), thing.maxlen)
    return copy


def assign(thing: Any, key: Key, part: Any) -> None:
    """An index at or beyond the end of a list appends to it."""
    (how, name), kind = key, type(thing)
    base = OrderedDict if issubclass(kind, OrderedDict) else _builtin_base(kind)
    if how == "global":
        thing.__globals__[name] = part
    elif how == "slot":
        _slots(kind)[name].__set__(thing, part)
    elif how == "field":
        setattr(thing, str(name), part)
    elif how == "attribute" and issubclass(kind, type):
        type.__setattr__(thing, str(name), part)
    elif how == "attribute":
        object.__getattribute__(thing, "__dict__")[name] = part
    elif base is set:
        set.add(thing, part)
    elif base in (list, deque) and name >= base.__len__(thing):
        base.append(thing, part)
    else:
        base.__setitem__(thing, name, part)


def _items(thing: Any) -> Parts:
    base = _builtin_base(type(thing))
    items: Iterable[tuple[Any, Any]]
    if base not in _CONTAINERS:
        return {}
    if base is np.ndarray:
        items = np.ndenumerate(thing)
    elif base is dict:
        items = (OrderedDict if issubclass(type(thing), OrderedDict) else dict).items(thing)
    elif base in (set, frozenset):
        items = ((member, member) for member in list(base.__iter__(thing)))
    else:
        items = enumerate(base.__iter__(thing))
    parts: Parts = {("item", name): part for name, part in list(items)}
    if base is dict:
        parts.update({("key", name): name for _, name in parts if goes_by_identity(name)})
    return parts


def _attributes(thing: Any) -> Parts:
    try:
        attributes = object.__getattribute__(thing, "__dict__")
    except AttributeError:
        return {}
    return {("attribute", name): part for name, part in list(attributes.items())}


def _slots(kind: type) -> dict[Hashable, MemberDescriptorType]:
    classes = (vars(base) for base in reversed(kind.__mro__) if "__slots__" in vars(base))
    return {k: v for names in classes for k, v in names.items() if type(v) is MemberDescriptorType}


def _namespace(kind: type) -> dict[str, Any]:
    return {
        name: part
        for name, part in vars(kind).items()
        if name not in _OWN_TO_A_CLASS and type(part) is not MemberDescriptorType
    }


def _class(meta: Any, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> Any:
    maker: Any = ABCMeta if issubclass(meta, ABCMeta) else type
    return maker.__new__(meta, name, bases, namespace)


def _builtin_base(kind: type) -> Any:
    """The class written in C that lays out its instances."""
    return next(x for x in kind.__mro__ if type(vars(x).get("__new__")) is BuiltinFunctionType)
