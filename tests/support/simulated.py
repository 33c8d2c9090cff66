"""Run under Oclgrind: each schedule of the named steps, as a GPU and as a CPU would run it."""

import sys

import numpy as np

from support.candidates import Case, covering
from support.pretend import Pretender
from support.steps import STEPS
from tilework.backends.device import Region
from tilework.core.kernel import KernelSource
from tilework.runtime.devices import select_device


def overrun(device):
    source = KernelSource("k", "kernel void k(global int *out, uint4 at) { out[64] = 1; }", 1)
    with device.lock():
        launch = device.prepare(*device.compile([source]), 1, ())
        launch.bind(0, Region(device.allocate(256), 0, 256))
        device.launch([launch])
    device.finish()


def main(names):
    real = select_device("Oclgrind")
    if names == ["overrun"]:
        return overrun(real)
    for device in (Pretender(real, "adreno"), Pretender(real, "processor")):
        for name in names:
            case = Case(device, *STEPS[name])
            choices = covering(case.family.choices(), np.random.default_rng(0), 4)
            case.check(choices[: 1 if device.capabilities.serial_groups else None])


if __name__ == "__main__":
    main(sys.argv[1:])
