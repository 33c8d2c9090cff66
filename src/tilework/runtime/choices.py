"""The key that a step's tuned choice is stored under, and finding that choice again."""

import hashlib
import json
import math
from collections.abc import Hashable
from typing import NamedTuple

from tilework.backends.device import Driver
from tilework.core.cache import open_cache
from tilework.graph.fused import Fused
from tilework.graph.value import Value, ancestry
from tilework.kernels.family import Choice, Family

# Users' caches and exports spell these parameters by their first names.
_RENAMED = {"team": "members", "turn": "unroll"}


class Lookups(NamedTuple):
    """What the cache said about tuned choices while some plans were made."""

    answers: tuple[tuple[str, str | None], ...] = ()
    #: The device had none, so open plans were not kept to the sizes that one choice serves.
    found_none: bool = False

    def still_hold(self, identity: str, is_open: bool) -> bool:
        cache = open_cache()
        if is_open and self.found_none and cache.has_choices(identity):
            return False
        return all(cache.choice(identity, key) == answer for key, answer in self.answers)


def tuning_key(step: Fused) -> str:
    """A digest of a step's operators, types and weights' shapes, with other sizes made coarse."""
    order = ancestry([step.root], lambda value: value.is_constant)
    numbers = {value: number for number, value in enumerate(order)}

    def described(value: Value) -> Hashable:
        if value.is_constant:
            return value.dtype.name, value.shape
        sizes = [size.bit_length() for size in value.shape]
        alignment = math.gcd(16, *value.shape[-1:])
        wiring = [numbers[source] for source in value.inputs]
        return value.op.name, value.op.traits, value.dtype.name, *sizes, alignment, tuple(wiring)

    return hashlib.sha256(repr([described(value) for value in order]).encode()).hexdigest()[:32]


def spelled(choice: Choice) -> str:
    return json.dumps(choice._asdict(), sort_keys=True)


def store_choice(driver: Driver, step: Fused, choice: Choice) -> None:
    open_cache().store_choice(driver.identity, tuning_key(step), spelled(choice))


def chosen(identity: str, family: Family, answers: dict[str, str | None] | None = None) -> Choice:
    """The tuned choice, if there is one and it suits this very step; else the default.

    What the cache says is added to `answers`.
    """
    stored = open_cache().choice(identity, key := tuning_key(family.concrete.step))
    if answers is not None:
        answers.setdefault(key, stored)
    if stored is not None:
        example = next(family.space())
        # A parameter that is newer than the stored choice has its default.
        fields = example._field_defaults | {
            _RENAMED.get(name, name): value for name, value in json.loads(stored).items()
        }
        if fields.keys() == example._asdict().keys():
            wanted = tuple(fields[name] for name in example._asdict())
            found: Choice | None = next((x for x in family.space() if x == wanted), None)
            if found is not None:
                return found
    return family.default()
