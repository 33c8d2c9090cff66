"""Run under Oclgrind: a number of choices for each named step, as on a GPU and as on a CPU."""

import sys

import numpy as np

from support.candidates import Case, covering
from support.drivers import held
from support.pretend import Pretender
from support.steps import STEPS, function_steps
from tilework.backends.device import Region
from tilework.core.kernel import KernelSource
from tilework.runtime.devices import select_device
from tilework.runtime.routines import Routine, compile_routines


def faults(device):
    text = "kernel void k(global int *out, uint4 at) { out[64] = 1; out[0] = get_local_id(0); }"
    source = KernelSource("k", text, 2)
    with held(device):
        launch = device.prepare(*device.compile([source]), 1, ())
        launch.bind(0, Region(device.allocate(256), 0, 256))
        device.launch([launch])
    device.finish()


def build_functions(devices):
    for device in devices:
        cases = [Case(device, *step) for step in function_steps(device)]
        routines = [Routine(case.step, case.family, case.family.default()) for case in cases]
        with held(device):
            assert not any(failures := compile_routines(device, routines)), failures


def main(names):
    real = select_device("Oclgrind")
    devices = Pretender(real, "staging"), Pretender(real, "mali-g610"), Pretender(real, "processor")
    if names == ["faults"]:
        return faults(real)
    if names == ["functions"]:
        return build_functions(devices[::2])
    count, *names = names
    for device in devices:
        for name in names:
            case = Case(device, *STEPS[name])
            choices = covering(case.family.choices(), np.random.default_rng(0), int(count))
            case.check(choices[: 1 if device.capabilities.serial_groups else None])


if __name__ == "__main__":
    main(sys.argv[1:])
