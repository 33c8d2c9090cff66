"""A step as the launches that compute it."""

import copy
import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import repeat
from typing import NamedTuple, Self

from tilework.backends.device import Driver, LinkProgram, Program
from tilework.core.cache import open_cache
from tilework.core.capabilities import Capabilities
from tilework.core.errors import DeviceError
from tilework.core.kernel import (
    Chain,
    ChainingDialect,
    Dialect,
    KernelSource,
    KernelText,
    LinkSource,
)
from tilework.graph.fused import Fused, behind_reshapes
from tilework.graph.value import Value, ancestry
from tilework.kernels.codegen.launch import Kernel
from tilework.kernels.codegen.reporting import counting, watched
from tilework.kernels.family import Choice, Family
from tilework.runtime.choices import Lookups, chosen
from tilework.runtime.fingerprint import Fingerprint
from tilework.runtime.watchdog import in_parts

_RETRIES = 8
_KEPT_ROUTINES = 128


class Call(NamedTuple):
    """One launch, with the tensor behind each of its buffers. The last is written."""

    kernel: Kernel
    tensors: tuple[Value, ...]
    #: As `runtime/watchdog.py` estimates it.
    time: int = 0
    chain: Chain | None = None


class Routine:
    """`step` is a node of a lowered graph, and `family` is that of its operator."""

    def __init__(self, step: Value, family: Family, choice: Choice) -> None:
        # A start from stored plans is spared the import of the families.
        from tilework.kernels.bound import bounded

        self.step, self.family = step, family
        self.choice, self._last = bounded(family, choice)
        self._parameters = family.step.parameters
        self._order = ancestry([self._last], lambda value: value.is_constant)
        self._parts = {
            x: in_parts(self._reporting(x), x.inputs, family.capabilities)
            for x in self._order
            if isinstance(x.op, Kernel)
        }
        self.calls = self._calls(step, lambda constant: constant)
        self.programs: list[Program] = []

    def repeated(self, step: Value, family: Family, translate: Callable[[Value], Value]) -> Self:
        """For a step that differs only in its inputs and, through `translate`, its weights."""
        twin = copy.copy(self)
        twin.step, twin.family = step, family
        twin.calls = self._calls(step, translate)
        return twin

    def concluding(self) -> Self:
        """As the last step before the host reads: it counts itself, whatever the device."""
        twin, (*others, last) = copy.copy(self), self.calls
        twin.calls = [*others, last._replace(kernel=counting(last.kernel))]
        return twin

    def in_chains(self, chains: Iterator[Chain | None]) -> Self:
        """Its launches each take the next of these."""
        twin = copy.copy(self)
        twin.calls = [call._replace(chain=next(chains)) for call in self.calls]
        return twin

    def _reporting(self, node: Value) -> Kernel:
        kernel = node.op
        assert isinstance(kernel, Kernel)
        if self.family.step.is_watched:
            kernel = watched(kernel, node is self._last)
        return counting(kernel, not self.family.capabilities.stops_at_faults)

    def _calls(self, step: Value, translate: Callable[[Value], Value]) -> list[Call]:
        tensors = dict(zip(self._parameters, map(behind_reshapes, step.inputs), strict=True))
        calls = []
        for node in self._order:
            if node.is_constant:
                tensors[node] = translate(node)
            elif parts := self._parts.get(node):
                # What one launch leaves for the next is this step's own.
                tensors[node] = step if node is self._last else Value(node.op, (), node.form)
                bound = tuple(tensors[x] for x in (*node.inputs, node))
                calls += [Call(kernel, bound, time) for kernel, time in parts]
        return calls

    @property
    def name(self) -> str:
        return "+".join(parts[0][0].name for parts in self._parts.values())


class RoutineCache:
    """Generates each kind of step once: a model repeats its layers, and its plans their steps."""

    def __init__(self, capabilities: Capabilities, identity: str = "") -> None:
        """`identity` is that of the device whose tuned choices are to be used."""
        self.capabilities, self._identity = capabilities, identity
        self._firsts: OrderedDict[Hashable, tuple[Routine, Fingerprint]] = OrderedDict()
        self._answers: dict[str, str | None] = {}
        self._found_none = False

    @property
    def lookups(self) -> Lookups:
        return Lookups(tuple(self._answers.items()), self._found_none)

    def has_tuned_choices(self) -> bool:
        has_some = open_cache().has_choices(self._identity)
        self._found_none |= not has_some
        return has_some

    def routines(self, steps: Sequence[Value]) -> list[Routine]:
        """With the tuned choices, and the defaults where there are none."""
        routines = list(map(self._routine, steps))
        while len(self._firsts) > _KEPT_ROUTINES:
            self._firsts.popitem(last=False)
        return routines

    def _routine(self, step: Value) -> Routine:
        from tilework.kernels.catalogue import family_of

        assert isinstance(step.op, Fused)
        family, fingerprint = family_of(step.op, self.capabilities), Fingerprint(step.op)
        if found := self._firsts.get(fingerprint.key):
            self._firsts.move_to_end(fingerprint.key)
            first, its = found
            return first.repeated(step, family, functools.partial(its.translate, other=fingerprint))
        routine = Routine(step, family, chosen(self._identity, family, self._answers))
        self._firsts[fingerprint.key] = routine, fingerprint
        return routine


def compile_sources(
    driver: Driver, sources: Sequence[KernelSource | LinkSource]
) -> list[Program | DeviceError]:
    built = driver.compile([x.chain if isinstance(x, LinkSource) else x for x in sources])
    return [
        LinkProgram(program, source.position)
        if isinstance(source, LinkSource) and isinstance(program, Program)
        else program
        for source, program in zip(sources, built, strict=True)
    ]


def compile_routines(driver: Driver, routines: Sequence[Routine]) -> list[DeviceError | None]:
    """Builds all their kernels side by side, and gives each routine's first failure."""
    calls = (call for routine in routines for call in routine.calls)
    sources = [launch_source(driver.dialect, call.kernel.text, call.chain) for call in calls]
    built = iter(compile_sources(driver, sources))
    failures = []
    for routine in routines:
        results = [next(built) for _ in routine.calls]
        routine.programs = [result for result in results if isinstance(result, Program)]
        failures.append(next((x for x in results if isinstance(x, DeviceError)), None))
    return failures


def programs_of(routines: Sequence[Routine]) -> list[Program]:
    return [program for routine in routines for program in routine.programs]


def working_routines(driver: Driver, routines: Sequence[Routine]) -> list[Routine]:
    """Compiled. Where a driver refuses a kernel, as for its registers, smaller groups follow."""
    outcomes = list(zip(routines, compile_routines(driver, routines), strict=True))
    if any(failure and call.chain for routine, failure in outcomes for call in routine.calls):
        # Its kernels may still compile one by one.
        apart = [x.in_chains(repeat(None)) if failure else x for x, failure in outcomes]
        return working_routines(driver, apart)
    return [_substitute(driver, x, failure) if failure else x for x, failure in outcomes]


def _substitute(driver: Driver, refused: Routine, failure: DeviceError) -> Routine:
    family = refused.family
    others = [x for x in family.choices() if x != refused.choice and not family.is_for_tuner(x)]
    others.sort(key=lambda choice: choice.group_size >= refused.choice.group_size)
    for choice in others[:_RETRIES]:
        routine = Routine(refused.step, family, choice).concluding()
        if compile_routines(driver, [routine]) == [None]:
            return routine
    raise failure


@functools.lru_cache(256)
def source_of(dialect: Dialect, text: KernelText) -> KernelSource:
    return KernelSource(text.name, dialect.source(text), text.group_size, text.images)


def launch_source(
    dialect: Dialect, text: KernelText, chain: Chain | None
) -> KernelSource | LinkSource:
    if chain is None:
        return source_of(dialect, text)
    return LinkSource(_chain_source(dialect, chain), chain.kernels.index(text))


@functools.lru_cache(64)
def _chain_source(dialect: ChainingDialect, chain: Chain) -> KernelSource:
    text, count = dialect.chain_source(chain), len(chain.kernels)
    return KernelSource("chain", text, chain.group_size, (), count, chain.most_arguments)
