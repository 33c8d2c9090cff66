"""A CPU multiplies bytes with VNNI if it has that, and in pairs if not. The bits are the same."""

import dataclasses
import itertools
from pathlib import Path

import numpy as np
import pytest
from support.candidates import Case
from support.environment import open_device
from support.steps import STEPS, quantized_conv, window

from tilework.backends.opencl import runtimes
from tilework.graph import build as g
from tilework.kernels.catalogue import family_of

INTEL = "Intel(R) OpenCL"
AVX2 = "avx2 fma f16c bmi1 bmi2 movbe"
VNNI = f"{AVX2} avx512f avx512cd avx512bw avx512dq avx512vl avx512_vnni"


@pytest.fixture(params=["opencl:0", "opencl:1"])
def processor(request):
    device = open_device(request.param)
    if device.kind != "cpu":
        pytest.skip("the device is not a CPU")
    return device


@pytest.fixture(params=["mixed_dot", "pairs"])
def check(request, processor):
    found = processor.capabilities
    if request.param == "mixed_dot" and "mixed_dot" not in found.features:
        pytest.skip("the processor lacks VNNI")
    features = found.features - {"mixed_dot"} if request.param == "pairs" else found.features

    def run(case):
        case.family = family_of(case.step.op, dataclasses.replace(found, features=features))
        case.check({choice.lanes: choice for choice in case.family.choices()[::-1]}.values())

    return run


@pytest.mark.parametrize("types", list(itertools.product(["int8", "uint8"], repeat=2)), ids=str)
def test_extreme_bytes_of_every_sign(processor, check, types):
    case = Case(processor, g.matmul, ((13, 260), types[0]), ((260, 36), types[1]))
    for array in case.arrays:
        array[0], array[:, 1] = np.iinfo(array.dtype).min, np.iinfo(array.dtype).max
    check(case)


@pytest.mark.parametrize("name", ["conv bytes", "conv odd bytes"])
def test_borders_and_epilogues(processor, check, name):
    check(Case(processor, *STEPS[name]))


@pytest.mark.parametrize("channels", [4, 24, 32])
def test_depthwise_bytes(processor, check, channels):
    layer = quantized_conv((channels, 3, 3, 1), window(3, 1, 1), groups=channels)
    check(Case(processor, layer, ((1, 9, 6, channels), "int8")))


def test_vnni_is_found_where_the_processor_has_it(processor):
    has_it = "avx512_vnni" in Path("/proc/cpuinfo").read_text()
    if runtimes.POCL in processor.identity:
        has_it &= runtimes.pocl_takes_assembly(processor._device.driver_version)
    assert ("mixed_dot" in processor.capabilities.features) == has_it


@pytest.mark.parametrize(
    ("platform", "target", "description", "expected"),
    [
        (INTEL, "", f"GenuineIntel {VNNI}", {"avx2", "avx512_vnni"}),
        (INTEL, "", f"GenuineIntel {AVX2}", {"avx2"}),
        (INTEL, "skx", f"GenuineIntel {VNNI}", {"avx2"}),
        (INTEL, "icelake-server", f"GenuineIntel {VNNI}", {"avx2", "avx512_vnni"}),
        (INTEL, "corei7", f"GenuineIntel {VNNI}", set()),
        (INTEL, "cascadelake", f"AuthenticAMD {VNNI}", {"avx2", "avx512_vnni"}),
        (INTEL, "", f"CentaurHauls {VNNI}", set()),
        ("rusticl", "", f"GenuineIntel {VNNI}", set()),
    ],
)
def test_no_instruction_is_named_that_could_abort_a_compiler(
    monkeypatch, platform, target, description, expected
):
    monkeypatch.setattr(runtimes, "_cpu_description", lambda: description)
    usable = runtimes.usable_instructions(platform, "2026.2", target)
    assert usable & {"avx2", "avx512_vnni"} == expected


@pytest.mark.parametrize(
    ("version", "takes_assembly"),
    [
        *((version, True) for version in ("3.1+debian", "7.0", "7.2-pre main-0", "10.0")),
        *((version, False) for version in ("1.8", "4.0", "5.0+debian", "6.0", "unknown")),
    ],
)
def test_assembly_is_kept_from_a_pocl_that_aborts_on_it(monkeypatch, version, takes_assembly):
    monkeypatch.setattr(runtimes, "_cpu_description", lambda: f"AuthenticAMD {VNNI}")
    usable = runtimes.usable_instructions(runtimes.POCL, version, "")
    assert usable == ({"avx512_vnni"} if takes_assembly else set())
