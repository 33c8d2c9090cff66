"""A family's typical device as each back end would see it, for planning without the device."""

from dataclasses import replace
from typing import NamedTuple

from tilework.backends.families import FAMILIES
from tilework.backends.glsl.dialect import PROBED_ON_VULKAN, GLSLDialect
from tilework.backends.opencl.dialect import NVIDIA, OpenCLDialect, extensions_for, subgroup_size
from tilework.core.capabilities import MOST_BUFFERS, Capabilities
from tilework.core.errors import InputError
from tilework.core.kernel import Dialect

TARGETS = tuple(name for name, family in FAMILIES.items() if family.kind == "gpu")


class Target(NamedTuple):
    capabilities: Capabilities
    dialect: Dialect


def target(name: str, backend: str = "gles") -> Target:
    if name not in TARGETS:
        raise InputError(f"there is no target {name!r}; choose from {', '.join(TARGETS)}")
    typical, is_card = FAMILIES[name].typical, FAMILIES[name].is_card
    dialect: Dialect
    if backend == "gles":
        limits, dialect = replace(typical, subgroup_size=0), GLSLDialect()
    elif backend == "vulkan":
        typical = replace(typical, features=typical.features.union(PROBED_ON_VULKAN))
        limits = replace(typical, max_buffers=MOST_BUFFERS, stops_at_faults=is_card)
        dialect = GLSLDialect(limits, tuple(typical.features))
    elif backend == "opencl":
        extensions = extensions_for(typical.features) | ({NVIDIA} if name == "nvidia" else set())
        lanes = subgroup_size(extensions)
        limits = replace(typical, int64=True, subgroup_size=lanes, stops_at_faults=is_card)
        dialect = OpenCLDialect(limits, extensions)
    else:
        raise InputError(f"there is no back end {backend!r}; choose from gles, opencl, vulkan")
    features = dialect.guaranteed | typical.features.intersection(dialect.optional)
    return Target(replace(limits, features=features), dialect)
