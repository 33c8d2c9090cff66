"""The families of GPUs: what their drivers do not tell, and what to plan for without a device."""

import os
import re
from dataclasses import replace
from typing import Any, NamedTuple

from tilework.core.capabilities import Capabilities

_KIB, _MIB = 1 << 10, 1 << 20
_NONE = "(?!)"


class Family(NamedTuple):
    #: Found in the name of each of its devices.
    pattern: str
    #: Of a typical member, with the features that it has on OpenCL and Vulkan.
    typical: Capabilities
    kind: str = "gpu"
    #: Its typical member has memory of its own.
    is_card: bool = False
    #: Found in the names of the members whose buffers the host can map where they lie.
    mappable: str = ""

    @property
    def name(self) -> str:
        return next((name for name, family in FAMILIES.items() if family is self), "unknown")

    def maps_buffers(self, name: str) -> bool:
        """For a driver that does not tell. Staging is right for every device, but copies twice."""
        return bool(re.search(self.mappable, name, re.I))

    def member(self, **reported: Any) -> Capabilities:
        """A device, before its features are probed. What it reports replaces what is typical."""
        if not self.typical.max_texels:
            # Nearly every device has images, but few gain by them.
            reported["max_texels"] = 0
        return replace(replace(self.typical, features=frozenset(), subgroup_size=0), **reported)


def _features(names: str) -> frozenset[str]:
    return frozenset(names.split())


def _rates(operations: int, nbytes: int) -> dict[str, Any]:
    """In billions a second for a compute unit: a fraction of the peak of the slowest members.

    One that is too low costs only a few flushes.
    """
    return {"operations_rate": operations * 10**9, "bytes_rate": nbytes * 10**9}


_MOBILE = Capabilities(
    256,
    32 * _KIB,
    128 * _MIB,
    compute_units=2,
    registers=64,
    max_code=2048,
    fast_high_words=False,
    **_rates(2, 1),
)
_MALI = replace(_MOBILE, half_rate=2, features=_features("dot half nan_tests store8 store16"))
_DESKTOP = Capabilities(1024, 32 * _KIB, 1024 * _MIB, compute_units=32, fast_local_memory=True)
_MODERN = _features("dot half nan_tests shuffle store8 store16")

#: By the name of its typical member. A device belongs to the first whose pattern it has.
FAMILIES = {
    "llvmpipe": Family(
        "llvmpipe|softpipe|swiftshader|software|basic render",
        Capabilities(1024, 32 * _KIB, 128 * _MIB, os.cpu_count() or 1),
        "cpu",
    ),
    # Some of Arm's drivers give a core's code name.
    "mali-g52": Family(
        r"mali-(T\d|G(31|51|52|71|72|76)(?!\d)|T(MI|HE|SI|DV|GO|NO)X)",
        replace(_MALI, subgroup_size=8, **_rates(4, 1)),
    ),
    "mali-g610": Family(
        r"\bmali|immortalis",
        replace(_MALI, compute_units=4, subgroup_size=16, features=_MODERN, **_rates(12, 2)),
    ),
    "adreno-660": Family(
        r"adreno|qualcomm|\bFDA?\d",
        replace(
            _MALI,
            max_group_size=1024,
            registers=128,
            subgroup_size=64,
            features=_MODERN,
            max_texels=1 << 27,
            **_rates(15, 3),
        ),
    ),
    "videocore-6": Family(
        "v3d|videocore", replace(_MOBILE, compute_units=1, registers=48, subgroup_size=16)
    ),
    "intel-xe": Family(
        r"\bintel\b",
        replace(
            _DESKTOP,
            max_group_size=512,
            compute_units=6,
            registers=128,
            half_rate=2,
            subgroup_size=16,
            features=_MODERN,
            **_rates(15, 2),
        ),
        mappable=r"^(?!.*\b(DG\d|BMG|Xe MAX|[AB]\d{2,3}[ME]?)\b)",
    ),
    "amd-rdna": Family(
        r"radeon|radv|\bamd\b|\bgfx\d|advanced micro|xclipse",
        replace(
            _DESKTOP,
            compute_units=12,
            half_rate=2,
            subgroup_size=32,
            features=_MODERN,
            **_rates(20, 1),
        ),
        # An integrated one's kernels are slow on memory that the host caches.
        mappable=_NONE,
    ),
    "nvidia": Family(
        r"nvidia|geforce|quadro|tesla|\bNV(K|[\dA-F]{2,3})\b",
        replace(_DESKTOP, half_rate=2, subgroup_size=32, features=_MODERN, **_rates(100, 6)),
        is_card=True,
        mappable="tegra",
    ),
    "apple": Family(
        "apple",
        replace(_DESKTOP, compute_units=8, registers=128, subgroup_size=32, **_rates(60, 4)),
    ),
}
UNKNOWN = Family(
    "", replace(_MOBILE, max_group_size=128, local_memory_bytes=16 * _KIB), mappable=_NONE
)


def family_of(name: str) -> Family:
    return next((x for x in FAMILIES.values() if re.search(x.pattern, name, re.I)), UNKNOWN)


#: For Mesa's software devices, while they start: all but AVX-512, for which they miscompile some
#: chains of bit operations with LLVM 15.
SOFTWARE_SETTINGS = {"GALLIUM_OVERRIDE_CPU_CAPS": "avx"}
