"""The arrays that a compiled function names keep the values of its first trace."""

import abc
import functools
import gc
import pickle
import sys
import threading
import tracemalloc
import types
from collections import OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest

import tilework as tw


def compiled(fn, *specs):
    return tw.compile(fn, *specs, device="reference")


def at(model, rows):
    """The weights, as a model that adds them shows them at an input shape of its own."""
    return model(np.zeros((rows, 3), "float32"))[0].tolist()


def module_of(text, name="user_code", **names):
    module = types.ModuleType(name)
    vars(module).update(np=np, tw=tw, functools=functools, **names)
    exec(text, vars(module))
    return module


@dataclass(frozen=True, slots=True)
class Frozen:
    weights: np.ndarray


class Base(abc.ABC):
    def __init__(self, weights):
        self._weights, self.itself = weights, self

    @property
    def weights(self):
        return self.itself._weights

    @abc.abstractmethod
    def __call__(self, x):
        return x + self.weights * 1


class Layer(Base):
    def __call__(self, x):
        return super().__call__(x)


def naming(holder, read):
    return lambda x: x + read(holder) * 1


def by_keyword(w):
    return lambda x, *, w=w: x + w * 1


def matched(held):
    match held:
        case Frozen(first):
            return first


CLASSES = """
class Base:
    held = w
    def apply(self, x): return x + self.held - w + w
class Derived(Base):
    def apply(self, x): return super(Derived, self).apply(x) if isinstance(self, Base) else None
    @classmethod
    def make(cls): return cls()
fn = lambda x: Derived.make().apply(x)
"""
WAYS = {
    "closure": lambda w: lambda x: x + w * 1,
    "default": lambda w: lambda x, w=w: x + w * 1,
    "keyword default": by_keyword,
    "global": lambda w: module_of("def fn(x): return x + w * 1", w=w).fn,
    "globals()": lambda w: module_of("def fn(x): return x + globals()['w'] * 1", w=w).fn,
    "comprehension": lambda w: module_of("fn = lambda x: [x + w * 1 for _ in 'a'][0]", w=w).fn,
    "helper": lambda w: (
        module_of("def f(n): return f(0) if n else +w\nfn = lambda x: x + f(1)", w=w).fn
    ),
    "module": lambda w: naming(
        module_of("def get(): return w", w=w), lambda m: m.get() + m.w - m.w
    ),
    "classes": lambda w: module_of(CLASSES, w=w).fn,
    "partial": lambda w: functools.partial(lambda a, x, b: x + (a + b) / 2, w, b=w),
    "library function": lambda w: functools.partial(tw.add, w),
    "decorated": lambda w: np.errstate(all="ignore")(lambda x: x + w * 1),
    "object": Layer,
    "method": lambda w: Layer(w).__call__,
    "built-in method": lambda w: naming(w.copy, lambda copy: copy()),
    "slots": lambda w: naming(Frozen(w), lambda held: held.weights),
    "getattr": lambda w: naming(types.SimpleNamespace(w1=w), lambda o: getattr(o, f"w{len('a')}")),
    "nested": lambda w: naming({"a": [(1, deque([w]))]}, lambda held: held["a"][0][1][0]),
    "named tuple": lambda w: naming(namedtuple("Pair", "n w")(1, w), lambda pair: pair.w),
    "ordered": lambda w: naming(OrderedDict(n=0, w=w), lambda held: sum(held.values())),
    "default dict": lambda w: naming(defaultdict(int, w=w), lambda held: held["w"] + held["n"]),
    "ragged": lambda w: naming(np.array([w, np.zeros(0)], object), lambda held: held[0]),
    "view": lambda w: naming(np.broadcast_to(w[::-1], (5, 3)), lambda held: held[4, ::-1]),
    "proxy": lambda w: naming(types.MappingProxyType({"w": w}), lambda held: held["w"]),
    "computed key": lambda w: naming({"w1": w}, lambda held: held[f"w{len('a')}"]),
    "set": lambda w: naming({Layer(w), 1}, lambda held: next(iter(held - {1})).weights),
    "key": lambda w: naming({Layer(w): 1}, lambda held: next(iter(held)).weights),
    "factory": lambda w: naming(defaultdict(lambda: +w), lambda held: held[object()]),
    "cached": lambda w: naming(functools.cache(lambda _: +w), lambda get: get(object())),
    "operator method": lambda w: naming(w.__mul__, lambda times: times(1)),
    "match": lambda w: naming(Frozen(w), matched),
    "masked": lambda w: naming(np.ma.array(w), lambda held: held.filled()),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_change_in_place_reaches_no_later_shape(way):
    weights = np.float32([1, 2, 3])
    model = compiled(WAYS[way](weights))
    assert at(model, 1) == [1, 2, 3]
    for rows in (2, 3, 4):
        weights[:] = 10 * rows
        assert at(model, rows) == [1, 2, 3]
        assert weights.tolist() == [10 * rows] * 3


def test_rebinding_reaches_no_later_shape_and_is_not_undone():
    cell, layers, holder = np.float32([1, 0, 0]), [np.float32([0, 1, 0])], Layer(np.float32(0))
    tensor, inner = tw.tensor(np.float32([0, 0, 1]), device="reference"), compiled(lambda x: x)
    user = module_of("w = np.ones(3)\ndef get(): return w")
    model = compiled(lambda x: inner(holder(x + cell + sum(layers) + user.get() + tensor)))
    assert at(model, 1) == [2, 2, 2]
    cell = tensor = holder._weights = 7
    inner = compiled(lambda x: -x)
    layers[0] = np.ones(3)
    del user.w
    assert at(model, 2) == at(model, 3) == [2, 2, 2]
    assert (cell, tensor, holder._weights, layers[0][0], hasattr(user, "w")) == (7, 7, 7, 1, False)


def test_the_users_objects_are_as_the_user_left_them_even_during_a_trace():
    user = module_of("w = np.ones(3)\ndef fn(x): return x + w * look()")
    seen = []
    user.look = functools.cache(lambda: 1)
    model = compiled(user.fn)
    at(model, 1)
    mine = user.w
    mine[:] = 5
    user.look = functools.cache(lambda: seen.append((user.w is mine, mine.tolist())) or 1)
    assert at(model, 2) == [1, 1, 1]
    assert seen == [(True, [5, 5, 5])]


def test_the_functions_other_effects_still_happen():
    user = module_of("""
w, runs, scale = np.ones(3), 0, 0
def scaled(x): return x + scale
class Net:
    def __init__(self): self.w, self.runs, self.log = w, 0, []
    def __call__(self, x):
        global runs, scale
        runs, scale, self.runs = runs + 1, len(x), self.runs + 1
        self.log.append(len(x))
        return scaled(x + w * self.w)
    def __del__(self): self.log.append("closed")
""")
    net = user.Net()
    model = compiled(net)
    assert at(model, 1) == [2, 2, 2]
    user.w[:] = 9
    assert [at(model, rows)[0] for rows in (2, 3)] == [3, 4]
    gc.collect()
    assert (user.runs, net.runs, net.log) == (3, 3, [1, 2, 3])


@pytest.mark.parametrize("size", [3, 30_000])
def test_a_refill_through_a_view_counts_even_after_the_user_changed_the_array(size):
    scratch = np.ones(size, "float32")
    start = scratch[:2]

    def fn(x):
        for length in (3, len(x)):
            start[:] = length
            x = x + tw.tensor(scratch)[:3]
        return x

    model = compiled(fn)
    assert [at(model, rows) for rows in (3, 1)] == [[6, 6, 2], [4, 4, 2]]
    scratch[:] = 50
    assert [at(model, rows) for rows in (2, 4)] == [[5, 5, 2], [7, 7, 2]]


def test_weights_that_the_first_trace_makes_are_kept_too():
    made = {}

    def fn(x):
        if not made:
            made["w"] = np.random.default_rng().random(3)
        return x + made["w"] * 2

    model = compiled(fn)
    first = at(model, 1)
    assert at(model, 2) == first
    made.clear()
    second = at(model, 3)
    assert second == (made["w"] * 2).astype("float32").tolist() != first
    made["w"][:] = 0
    assert at(model, 4) == second


GROWING = {
    "attributes": """
class Table:
    length = 0
    def __call__(self, x):
        if len(x) > self.length: self.length, self.rows = len(x), np.arange(len(x))
        return x + self.rows[len(x) - 1]
fn = Table()""",
    "globals": """
length = 0
def fn(x):
    global length, rows
    if len(x) > length: length, rows = len(x), np.arange(len(x))
    return x + rows[len(x) - 1]""",
    "cells": """
def make(length=0, rows=None):
    def fn(x):
        nonlocal length, rows
        if len(x) > length: length, rows = len(x), np.arange(len(x))
        return x + rows[len(x) - 1]
    return fn
fn = make()""",
}


@pytest.mark.parametrize("way", GROWING)
def test_a_table_that_two_models_grow_stays_as_long_as_it_says(way):
    fn = module_of(GROWING[way]).fn
    first, second = compiled(fn), compiled(fn)
    for model, rows in (
        (first, 2),
        (second, 9),
        (first, 5),
        (second, 7),
        (first, 12),
        (second, 11),
    ):
        assert at(model, rows)[0] == rows - 1


def test_a_first_trace_that_fails_keeps_nothing():
    weights = np.ones(4)
    model = compiled(lambda x: x + weights)
    with pytest.raises(tw.InputError):
        at(model, 1)
    weights = np.ones(3)
    assert at(model, 1) == [1, 1, 1]


@pytest.mark.parametrize("first", ["inner", "outer"])
def test_each_of_two_nested_functions_keeps_its_own(first):
    weights = np.ones(3)
    inner = compiled(lambda x: x + weights * 1)
    outer = compiled(lambda x: inner(x) + 10 * weights)
    at(inner if first == "inner" else outer, 1)
    weights[:] = 2
    assert at(outer, 2)[0] == (21 if first == "inner" else 11)
    assert at(inner, 3)[0] == 1


PICKLED = """
w, held = np.ones(3), {"w": np.ones(5000, "float32"), "name": "a"}
t, s = tw.tensor(np.ones(3), device="reference"), np.float32(1)
def fn(x): return x + w * s + held["w"][:3] + t
"""


@pytest.mark.parametrize(
    "change",
    [
        "w[:] = 5; held['w'][:] = 5",
        "w = t = s = 0; held = {'w': 0, 'name': 1}",
        "del w, t, held['w']",
    ],
)
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_pickle_carries_the_arrays_of_a_function_that_goes_by_name(change, when, monkeypatch):
    user = module_of(PICKLED)
    monkeypatch.setitem(sys.modules, user.__name__, user)
    model = compiled(user.fn, tw.Spec(("n", 3), "float32"))
    exec(change if when == "before" else "", vars(user))
    pickled = pickle.dumps(model)
    exec(change if when == "after" else "", vars(user))
    copy = pickle.loads(pickle.dumps(pickle.loads(pickled)))
    assert at(copy, 2) == at(copy, 5) == at(pickle.loads(pickle.dumps(copy)), 1) == [3, 3, 3]


def test_the_host_holds_one_copy_of_the_weights_and_none_of_what_lies_beside_them():
    rng = np.random.default_rng(0)
    net = types.SimpleNamespace(
        filters=rng.random((1000, 3, 400), "float32"), data_set=np.ones(10**6)
    )
    model = compiled(lambda x: x @ tw.max(net.filters.transpose(1, 2, 0), 2))
    tracemalloc.start()
    try:
        for rows in (1, 2, 3):
            at(model, rows)
            net.filters[0] = rows
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert net.filters.nbytes < held < 1.5 * net.filters.nbytes


@pytest.mark.parametrize("size", [3, 30_000])
def test_an_operand_keeps_its_values_however_it_was_reached(size):
    hidden = threading.local()
    hidden.w, hidden.scratch = np.ones((3, size), "float32"), np.zeros(3)

    def fn(x):
        hidden.scratch[:] = len(x)
        return x + tw.tensor(hidden.w.T)[0] + hidden.scratch

    model = compiled(fn)
    for rows in (1, 2, 3, 4):
        assert at(model, rows) == [1 + rows] * 3
        hidden.w += 10


@pytest.mark.parametrize("step", [0, 1])
def test_items_that_are_added_later_are_there(step):
    tables = {0: np.ones(3), 1: np.ones(3)}
    model = compiled(lambda x: x + (tables[0] + tables[len(x)]))
    for rows in (1, 2, 3):
        assert at(model, rows)[0] == 1 + rows
        tables[0] += step
        tables[rows + 1] = np.full(3, rows + 1)


def test_an_object_whose_array_changed_is_still_a_key_and_a_member():
    layer = Layer(np.ones(3))
    gains, members, frozen = {layer: 2}, {layer}, frozenset([layer])
    model = compiled(lambda x: layer(x) * gains.get(layer, 0) * (layer in members & frozen))
    for rows in (1, 2, 3):
        assert at(model, rows)[0] == 2
        layer._weights += 1


def test_a_function_that_cannot_be_copied_refuses_changed_arrays():
    layer = Layer(np.ones(3))
    gains = {id(layer): 2}
    model = compiled(lambda x: x + layer.weights * gains[id(layer)])
    at(model, 1)
    layer._weights += 1
    with pytest.raises(tw.InputError, match="has changed since its first trace"):
        at(model, 2)
    assert at(model, 1)[0] == 2
    layer._weights -= 1
    assert at(model, 2)[0] == 2


def test_a_list_that_the_user_shares_with_the_function_loses_nothing():
    log = []
    model = compiled(lambda x: log.append(np.array(len(x))) or x)
    at(model, 1)
    log.append("mine")
    at(model, 2)
    assert log == [1, "mine", 2]
    log.clear()
    at(model, 3)
    assert log == [3]
    log[0] += 1
    log.append("mine")
    at(model, 4)
    assert log[:2] == [4, "mine"]


LARGE = {
    "vocabulary": lambda: ({str(n): [n] for n in range(30_000)}, lambda held: held["1"][0]),
    "beside": lambda: ({"w": np.ones(3), "rest": np.zeros(10**7)}, lambda held: held["w"]),
    "data set": lambda: (np.zeros(10**8, "float32"), lambda held: held[:3] + 1),
    "broadcast": lambda: (np.broadcast_to(1.0, (10**6, 10**6)), lambda held: held[0, :3]),
    "column": lambda: (np.zeros((3, 10**7), "float32")[:, 0], lambda held: held + 1),
}


@pytest.mark.parametrize("way", LARGE)
def test_naming_something_large_costs_little(way):
    model = compiled(naming(*LARGE[way]()))
    tracemalloc.start()
    try:
        assert at(model, 1) == at(model, 2) == [1, 1, 1]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4 << 20


def test_an_interrupted_trace_leaves_no_half_done_change():
    scratch = np.ones(3)

    def fn(x):
        scratch[:] *= 2
        if len(x) == 2:
            raise KeyboardInterrupt
        x = x + scratch
        scratch[:] /= 2
        return x

    model = compiled(fn)
    at(model, 1)
    with pytest.raises(KeyboardInterrupt):
        at(model, 2)
    assert at(model, 3) == at(model, 4) == [2, 2, 2]
