"""Stages that outlast the process. A later one finds them under the keys that a call has."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import fields, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, NoReturn
from weakref import WeakKeyDictionary

import numpy as np

from tilework.backends.device import Driver, Program
from tilework.core.cache import open_cache
from tilework.core.cache_format import Key
from tilework.core.counters import current_counters
from tilework.core.errors import DeviceError
from tilework.core.guards import Guards
from tilework.core.kernel import KernelSource, LinkSource
from tilework.core.threads import Job, in_background
from tilework.core.types import UINT8, Array
from tilework.graph.loops import Loop
from tilework.runtime.choices import Lookups
from tilework.runtime.executable import Executable
from tilework.runtime.plan import Plan
from tilework.runtime.routines import compile_sources, launch_source
from tilework.runtime.stages import Call, Stage, Stages, Work
from tilework.runtime.storage.encoding import NotStorableError
from tilework.runtime.storage.entries import Entries, Storage
from tilework.runtime.workspace import Workspace

#: After so many calls of one size and of no other, an open plan gives way to that size's own.
STEADY_CALLS = 16
_FEW_LAUNCHES = 8
_WHOLE = " whole"

_log = logging.getLogger("tilework")


class NoBodyError(Exception):
    """A stored loop needs a plan that was not stored, so its whole model must be traced."""


class _Whole(NamedTuple):
    """A stage has two entries. The first is just its fields with no runner, to choose it by."""

    lookups: Lookups
    sources: tuple[KernelSource | LinkSource, ...]
    #: Its fields, with a plan for the executable. They are decoded while the binaries load.
    stage: Array


class _Start(NamedTuple):
    """The first stage of the model's latest start, and the sizes that it ran at."""

    token: str
    sizes: tuple[int, ...]


class PlanStore:
    """One executor's. A stage's token is its name here, so the keys after it are plain data.

    The caller holds the executor's lock, except for `is_steady`.
    """

    def __init__(self, storage: Storage, driver: Driver, precision: str) -> None:
        self._storage, self._driver, self._precision = storage, driver, precision
        #: Whether it gives stages at all, those with loops, and open ones for a first size.
        self.restores = self.restores_loops = self.lends = True
        self._loops: WeakKeyDictionary[Loop, object] = WeakKeyDictionary()
        self._unsaved: dict[str, Stage] = {}
        #: The first call's sizes, for each call that an open plan has served at just those.
        self.steady: list[list[int]] = []
        #: A stage that was bound ahead, by its token. It is kept until the first call has a plan.
        self.preloaded: dict[Hashable, tuple[_Whole, Stage]] = {}
        self._first_sizes: tuple[int, ...] | None = None
        self._has_started = False

    def preload(self, workspace: Callable[[], Workspace]) -> None:
        """Binds the stage that the model last started with, since it is likely to do so again."""
        try:
            if start := self._starts.get(self._starts.name("start"), _Start):
                outline = Stage(**self._entries.get(start.token, dict), token=start.token)
                if whole := self._whole_of(outline):
                    stage = self._bound(whole, start.token, start.sizes, workspace)
                    self.preloaded = {start.token: (whole, stage)}
        except Exception as error:
            _log.debug("a stored plan cannot be used: %r", error)

    def note(self, key: Hashable, stage: Stage) -> None:
        """Names a stage that has just been planned."""
        if folder := self._folder(key):
            guards = stage.work.guards
            group = self._group(folder, None if _is_open(guards) else [x for x, _ in guards.ranges])
            # What it carries may still change.
            outline = _outline(stage.work)._replace(takes=(), gives=())
            try:
                stage.token = group + self._entries.name(outline, stage.open_axes)
            except NotStorableError as error:
                _log.debug("a plan is not stored: %s", error)
        self.changed(stage)

    def changed(self, stage: Stage) -> None:
        if stage.loop:
            self._loops[stage.loop[0]] = stage.token
        if isinstance(stage.token, str):
            self._unsaved[stage.token] = stage

    def save(self, lookups: Lookups) -> None:
        """Stores the stages that were planned for a call, with these tuned choices."""
        unsaved, self._unsaved = self._unsaved, {}
        sealed = self._accompanying(next(iter(unsaved), None))
        for name, stage in unsaved.items():
            try:
                both = {name + _WHOLE: self._whole(stage, lookups)}
                sealed |= self._entries.sealed(both | {name: _fields(stage, _outline(stage.work))})
            except NotStorableError as error:
                _log.debug("a plan is not stored: %s", error)
        self._storage.check()
        open_cache().store_plans(sealed)

    def restore(
        self, call: Call, axes: frozenset[int] | None, workspace: Callable[[], Workspace]
    ) -> Stage | None:
        """The call's next stage. One that leaves just these axes open is the best."""
        if self._first_sizes is None:
            self._first_sizes = tuple(call.sizes)
        if not (self.restores and (folder := self._folder(call.key))):
            return None
        is_first = not (axes or call.questions or call.loop)
        try:
            found = self._suitable(folder, call)
            # As among the stages in memory, one that leaves nothing open is there for a reason.
            found.sort(key=lambda x: (x.open_axes is not None, x.open_axes != axes, _freedom(x)))
            allowed = (x for x in found if self.lends or not (is_first and _freedom(x)))
            stage = next(filter(None, (self._loaded(x, call, workspace) for x in allowed)), None)
        except Exception as error:
            # If the fault is the device's, planning anew meets it again, and raises it.
            _log.debug("a stored plan cannot be used: %r", error)
            return None
        if stage:
            if is_first and _freedom(stage):
                self.steady = [list(call.sizes)]
            if stage.loop:
                self._loops[stage.loop[0]] = stage.token
            open_cache().store_plans(self._accompanying(stage.token))
        return stage

    def is_steady(self, call: Call) -> bool:
        """Notes a new call. True if the open plan that it would get was lent for long enough."""
        if not (steady := self.steady):
            return False
        if call.sizes == steady[0] and len(steady) < STEADY_CALLS:
            steady.append(steady[0])
            return False
        self.steady = []
        return call.sizes == steady[0]

    @cached_property
    def _starts(self) -> Entries:
        """These are found without opening the device."""
        driver = self._driver
        ours = self._storage.entries.under(driver.identity, driver.driver_version, self._precision)
        return replace(ours, identity=driver.identity, driver_version=driver.driver_version)

    @cached_property
    def _entries(self) -> Entries:
        return self._starts.under(self._driver.capabilities)

    def _accompanying(self, token: Hashable) -> dict[Key, bytes]:
        """The entries to store now that a call has got a stage."""
        self.preloaded = {}
        if not isinstance(token, str):
            return {}
        sealed, name = dict(self._storage.missing()), self._starts.name("start")
        start = _Start(token, self._first_sizes or ())
        if not self._has_started and self._starts.get(name, _Start) != start:
            sealed |= self._starts.sealed({name: start})
        self._has_started = True
        return sealed

    def _folder(self, key: Any) -> str | None:
        """What the names of a key's stages start with, if they can be stored."""
        first, *others = key
        if isinstance(first, Loop):
            first = "body", self._loops.get(first, first)
        elif isinstance(first, frozenset) and len(others[0][0]) > self._storage.inputs:
            return None
        try:
            return self._entries.name(first, *others)
        except NotStorableError:
            return None

    def _group(self, folder: str, sizes: Sequence[int] | None) -> str:
        """Plans for one size can be many, so each is found by its sizes."""
        return f"{folder} {'open' if sizes is None else self._entries.name(*sizes)} "

    def _suitable(self, folder: str, call: Call) -> list[Stage]:
        """The outlines that hold for a call."""
        found, ours = [], self._entries
        names = (x for y in (call.sizes, None) for x in ours.names(self._group(folder, y)))
        for name in names:
            if not name.endswith(_WHOLE) and (stored := ours.get(name, dict)):
                stage = Stage(**stored, token=name)
                holds = stage.work.guards.hold(call.sizes) and call.suits(stage.work)
                if holds and (self.restores_loops or not stage.loop):
                    found.append(stage)
        return found

    def _whole(self, stage: Stage, lookups: Lookups) -> Any:
        work, sources = stage.work._replace(routines=[]), []
        if isinstance(work.runner, Executable):
            calls = (call for step in work.runner.plan.steps for call in step.calls)
            sources = [launch_source(self._driver.dialect, x.text, x.chain) for x in calls]
            work = work._replace(runner=work.runner.plan)  # type: ignore[arg-type]
        encoded = self._entries.codec.encode(_fields(stage, work))
        return _Whole(lookups, tuple(sources), np.frombuffer(encoded, UINT8))

    def _loaded(
        self, outline: Stage, call: Call, workspace: Callable[[], Workspace]
    ) -> Stage | None:
        if not (whole := self._whole_of(outline)):
            return None
        if outline.token in self.preloaded:
            return self.preloaded[outline.token][1]
        return self._bound(whole, outline.token, call.sizes, workspace)

    def _whole_of(self, outline: Stage) -> _Whole | None:
        """Unless a choice that it was made with has been tuned since."""
        ahead = self.preloaded.get(outline.token)
        whole = ahead[0] if ahead else self._entries.get(f"{outline.token}{_WHOLE}", _Whole)
        is_open = _is_open(outline.work.guards)
        return whole if whole and whole.lookups.still_hold(self._driver.identity, is_open) else None

    def _bound(
        self,
        whole: _Whole,
        token: Hashable,
        sizes: Sequence[int],
        workspace: Callable[[], Workspace],
    ) -> Stage:
        driver = self._driver
        loading = Job(partial(current_counters().during, _programs, driver, whole.sources))
        try:
            if len(whole.sources) > _FEW_LAUNCHES:
                in_background(loading.attempt)
            stage = Stage(**self._entries.codec.decode(whole.stage.tobytes()), token=token)
            plan: object = stage.work.runner
            if isinstance(plan, Plan):
                _weights = workspace().weights(plan.weights.values())
                bind = partial(Executable, workspace(), plan, loading.result(), sizes)
                stage.work = stage.work._replace(runner=driver.holding(bind))
        finally:
            loading.cancel()
        stage.loop = stage.loop and _with_trace(stage.loop, _no_body)
        return stage


class StoredStages(Stages):
    """Tells a store of each stage that is planned."""

    def __init__(self, store: PlanStore) -> None:
        super().__init__()
        self._store = store

    def add(self, key: Hashable, stage: Stage) -> None:
        if not isinstance(stage.token, str):
            self._store.note(key, stage)
        super().add(key, stage)

    def replanned(self, old: Stage, work: Work) -> Stage:
        new = super().replanned(old, work)
        self._store.changed(new)
        return new


def _programs(driver: Driver, sources: Sequence[KernelSource | LinkSource]) -> list[Program]:
    programs = []
    for program in compile_sources(driver, sources):
        if isinstance(program, DeviceError):
            raise program
        programs.append(program)
    return programs


def _is_open(guards: Guards) -> bool:
    return any(lowest != highest for lowest, highest in guards.ranges)


def _freedom(stage: Stage) -> int:
    """How many of the inputs' axes it leaves open."""
    return len(stage.open_axes or ()) if _is_open(stage.work.guards) else 0


def _outline(work: Work) -> Work:
    return work._replace(runner=None, routines=[], counters=None)  # type: ignore[arg-type]


def _fields(stage: Stage, work: Work) -> dict[str, Any]:
    parts = {x.name: getattr(stage, x.name) for x in fields(stage) if x.name != "token"}
    return parts | {"work": work, "loop": stage.loop and _with_trace(stage.loop, None)}


def _with_trace(loop: tuple[Loop, int], trace: Any) -> tuple[Loop, int]:
    return replace(loop[0], trace=trace), *loop[1:]


def _no_body(_: object) -> NoReturn:
    raise NoBodyError
