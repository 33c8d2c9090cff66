"""Chooses the launches that a device runs one after another within a single launch.

A small kernel takes a wide GPU less time than its driver needs to queue it, and to start it.
"""

from collections.abc import Sequence
from itertools import accumulate, groupby, islice, takewhile

from tilework.core.capabilities import Capabilities
from tilework.core.kernel import Chain, KernelText
from tilework.kernels.chaining import may_link, most_rounds
from tilework.kernels.size import code_size
from tilework.runtime.routines import Routine

# A chain compiles on one core, for as long as all its kernels would. So it takes more than
# a layer's worth of them only while they are short.
_USUAL_KERNELS, _MOST_KERNELS, _MOST_CODE = 6, 16, 5000


def chained(routines: list[Routine], device: Capabilities) -> list[Routine]:
    """A plan's routines, with a chain for each launch that has a neighbour to share one with."""
    if "chain" not in device.features:
        return routines
    chains = iter(chains_of([x for routine in routines for x in _links(routine)], device))
    return [routine.in_chains(chains) for routine in routines]


def as_if_chained(routine: Routine) -> Routine:
    """A routine by itself, whose launches run as they would between others."""
    links = _links(routine)
    if not any(links):
        return routine
    chain = _chain([x for x in links if x], routine.family.capabilities)
    return routine.in_chains(chain if x else None for x in links)


def chains_of(links: Sequence[KernelText | None], device: Capabilities) -> list[Chain | None]:
    """For each launch. Those that cannot be links are `None`."""
    found: dict[frozenset[KernelText], Chain] = {}
    chains: list[Chain | None] = []
    for _, stretch in groupby(links, bool):
        launches = list(stretch)
        texts = [x for x in launches if x]
        chains += [None] * (len(launches) - len(texts))
        while texts:
            # Repeated layers use the programs of the first.
            members = max(found, key=lambda x: _reach(x, texts), default=frozenset())
            if _reach(members, texts) < 2:
                members = _first_kernels(texts)
            count = _reach(members, texts)
            if count > 1 and members not in found:
                found[members] = _chain(texts[:count], device)
            chains += [found[members] if count > 1 else None] * count
            texts = texts[count:]
    return chains


def _first_kernels(texts: Sequence[KernelText]) -> frozenset[KernelText]:
    kernels = list(islice(dict.fromkeys(texts), _MOST_KERNELS))
    short = sum(size <= _MOST_CODE for size in accumulate(map(code_size, kernels)))
    return frozenset(kernels[: max(short, _USUAL_KERNELS)])


def _links(routine: Routine) -> list[KernelText | None]:
    device = routine.family.capabilities
    is_small = most_rounds(routine.family.step, device) > 0
    kernels = (call.kernel for call in routine.calls)
    return [x.text if is_small and may_link(x, device) else None for x in kernels]


def _chain(texts: Sequence[KernelText], device: Capabilities) -> Chain:
    # A start from stored plans is spared this import.
    from tilework.kernels.codegen.signature import prelude

    kernels = tuple(dict.fromkeys(texts))
    return Chain(kernels, prelude(device).definitions("\n".join(x.body for x in kernels)))


def _reach(members: frozenset[KernelText], texts: Sequence[KernelText]) -> int:
    """How many of the first launches these kernels serve."""
    return len(list(takewhile(members.__contains__, texts)))
