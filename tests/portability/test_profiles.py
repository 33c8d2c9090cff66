"""Smaller and stricter GPUs than ours. A launch beyond a profile's limits fails in `Pretender`."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
from support.candidates import Case
from support.environment import open_device
from support.operators import assert_equal, random_array
from support.steps import STEPS
from support.tflite_catalogue import CASES
from support.tflite_oracle import assert_same, litert, run

import tilework as tw
from tilework.runtime.routines import Routine

MOBILE = ["gles minimum", "videocore-6", "mali-g52 opencl", "mali-g610 vulkan", "staging"]


@pytest.fixture(params=MOBILE)
def small_device(request):
    return open_device(request.param)


def test_every_choice_keeps_within_the_limits(small_device):
    limits = small_device.capabilities
    for step in STEPS.values():
        case = Case(small_device, *step)
        choices = case.family.choices()
        assert max(choice.group_size for choice in choices) <= limits.max_group_size
        for call in Routine(case.step, case.family, choices[-1]).calls:
            small_device.dialect.source(call.kernel.text)


def test_a_profile_would_notice(small_device):
    limits, case = small_device.capabilities, Case(small_device, *STEPS["map"])
    (call,) = Routine(case.step, case.family, case.family.default()).calls
    for excess in (
        {"group_size": limits.max_group_size + 1},
        {"local_memory": f"GROUP_SHARED float4 tile[{limits.local_memory_bytes // 16 + 1}];"},
        {"buffers": tuple("abcdefghi"[: limits.max_buffers + 1])},
    ):
        with pytest.raises(AssertionError):
            small_device.dialect.source(dataclasses.replace(call.kernel.text, **excess))
    with pytest.raises(AssertionError):
        small_device.allocate(limits.max_buffer_bytes + 1)


@pytest.mark.parametrize("profile", ["gles minimum", "mali-g52 opencl"])
def test_a_gpu_whose_local_memory_is_a_cache_starts_without_it(profile):
    assert Case(open_device(profile), *STEPS["conv"]).family.default().schedule == "registers"


@pytest.mark.parametrize("function", [tw.log, tw.tanh, tw.erf, tw.round])
def test_a_function_of_what_a_sub_group_has_summed(function):
    """Its definition comes just before the declaration of the sub-group's local memory."""
    x = np.random.default_rng(0).uniform(0, 1e-3, (3, 4000)).astype("float32")
    got, want = (
        tw.compile(lambda x: function(tw.sum(x, 1)), device=open_device(name))(x)
        for name in ("mali-g52 opencl", "reference")
    )
    np.testing.assert_allclose(got, want, 1e-5)


@pytest.mark.parametrize("operator", ["MUL", "SQUARED_DIFFERENCE", "FAKE_QUANT"])
def test_floats_that_decide_a_code_are_kept_from_a_compiler_that_fuses(operator):
    if not {"fma", "asimd"} & set(Path("/proc/cpuinfo").read_text().split()):
        pytest.skip("the processor has no fused multiply-add")
    device = open_device("mali-g52 opencl")
    x = tw.tensor(np.full(8, 1 + 2**-12, "float32"), device=device)
    assert tw.compile(lambda x: x * x - (1 + 2**-11), device=device)(x).numpy().all()
    cases = [case for case in CASES if case.op == operator]
    assert cases
    for case in cases:
        case.check(device, 0)


@pytest.mark.parametrize(
    "name",
    [
        "kws_dscnn_int8",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("mobilenet_v2_int8", "movenet_lightning_int8", "blazeface_short_f16")
        ),
    ],
)
def test_published_models(shared, small_device, name):
    data = (shared / "models" / "tflite" / f"{name}.tflite").read_bytes()
    model, rng = tw.load(data, device=small_device), np.random.default_rng(0)
    specs = model.inputs.values()
    inputs = [random_array(rng, [size or 1 for size in x.shape], x.dtype) for x in specs]
    assert_same(run(model, inputs), litert(data, inputs), 1e-4)


def test_a_product_deeper_than_any_loop_may_run():
    rng, device = np.random.default_rng(0), open_device("gles minimum")
    a, b = (random_array(rng, shape, "int8") for shape in ((3, 300_007), (300_007, 5)))
    assert_equal(tw.matmul_integer(tw.tensor(a, device=device), b).numpy(), a.astype("int32") @ b)
