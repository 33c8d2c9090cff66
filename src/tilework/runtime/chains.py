"""Chooses the launches that a device runs one after another within a single launch.

A small kernel takes a wide GPU less time than its driver needs to queue it, and to start it.
"""

from collections.abc import Sequence
from itertools import groupby, islice, takewhile

from tilework.core.capabilities import Capabilities
from tilework.core.kernel import Chain, KernelText
from tilework.kernels.chaining import may_link
from tilework.kernels.codegen.launch import Kernel

# A chain compiles on one core, for as long as all its kernels would.
_MOST_KERNELS = 6


def chains_of(kernels: Sequence[Kernel], device: Capabilities) -> list[Chain | None]:
    """For each of a plan's launches, the chain whose program it uses, if any."""
    from tilework.kernels.codegen.signature import prelude

    found: dict[frozenset[KernelText], Chain] = {}
    chains: list[Chain | None] = []
    for suits, stretch in groupby(kernels, lambda kernel: may_link(kernel, device)):
        texts = [kernel.text for kernel in stretch]
        if not suits:
            chains += [None] * len(texts)
            continue
        while texts:
            # Repeated layers use the programs of the first.
            known = max(found, key=lambda members: _reach(members, texts), default=frozenset())
            members = known if _reach(known, texts) > 1 else _first_kinds(texts)
            count = _reach(members, texts)
            if count > 1 and members not in found:
                distinct = tuple(dict.fromkeys(texts[:count]))
                bodies = "\n".join(text.body for text in distinct)
                found[members] = Chain(distinct, prelude(device).definitions(bodies))
            chains += [found[members] if count > 1 else None] * count
            texts = texts[count:]
    return chains


def _reach(members: frozenset[KernelText], texts: Sequence[KernelText]) -> int:
    """How many of the first launches these kernels serve."""
    return len(list(takewhile(members.__contains__, texts)))


def _first_kinds(texts: Sequence[KernelText]) -> frozenset[KernelText]:
    return frozenset(islice(dict.fromkeys(texts), _MOST_KERNELS))
