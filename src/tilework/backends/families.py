"""What neither GLES nor Vulkan tells about a device, from its name."""

import os
import re
from typing import NamedTuple


class Family(NamedTuple):
    kind: str
    fast_local_memory: bool
    compute_units: int


_FAMILIES = {
    "llvmpipe|softpipe|swiftshader|software": Family("cpu", False, os.cpu_count() or 1),
    "mali|immortalis": Family("gpu", False, 4),
    r"adreno|\bFD\d": Family("gpu", False, 2),
    "v3d|videocore|powervr|vivante": Family("gpu", False, 1),
    "nvidia|geforce|radeon|amd": Family("gpu", True, 32),
    "intel|apple": Family("gpu", True, 8),
}
_UNKNOWN = Family("gpu", False, 4)


def family_of(renderer: str) -> Family:
    matches = (family for name, family in _FAMILIES.items() if re.search(name, renderer, re.I))
    return next(matches, _UNKNOWN)


#: For Mesa's software devices, while they start: all but AVX-512, for which they miscompile some
#: chains of bit operations with LLVM 15.
SOFTWARE_SETTINGS = {"GALLIUM_OVERRIDE_CPU_CAPS": "avx"}
