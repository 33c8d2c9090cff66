"""What the OpenCL specification allows a device, and the CPU runtimes never do."""

import dataclasses
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.candidates import Case
from support.drivers import affine_source, held, run_affine
from support.environment import missing, open_device
from support.operators import assert_equal, random_array
from support.steps import F32, STEPS, attention

import tilework as tw
from tilework.backends.builders import Builders
from tilework.backends.opencl.loader import list_drivers
from tilework.backends.process import ForkGuard
from tilework.core.errors import DeviceError

KHR, ARM = "cl_khr_integer_dot_product", "cl_arm_integer_dot_product_int8"
PARAMETER_BYTES = {"*": 8, "uint4": 16, "int8": 32}


@pytest.fixture
def pretend(monkeypatch, tmp_path):
    """Lists the devices again. The first reports these facts, and its compiler sees `rewrite`."""
    real = open_device("opencl:0")
    import pyopencl as cl

    monkeypatch.setenv("TILEWORK_CACHE_DIR", str(tmp_path))

    def replace(name, value):
        true = getattr(cl.Device, name).fget

        def get(device):
            if device != real._device:
                return true(device)
            return device.get_info(-1 % 2**16) if value is cl.Error else value

        monkeypatch.setattr(cl.Device, name, property(get))

    def listing(rewrite=str, **facts):
        for name, value in {"type": cl.device_type.GPU, **facts}.items():
            replace(name, value)
        listed = list_drivers(ForkGuard("opencl"))
        for driver in listed:
            if getattr(driver, "_device", None) == real._device:
                build, driver.id = driver.build, "pretended"
                driver.build = lambda jobs, build=build: build(
                    [(dataclasses.replace(x, text=rewrite(x.text)), None) for x, _ in jobs]
                )
                return driver
        return listed

    listing.cl = cl
    return listing


def parameter_bytes(text):
    parameters = re.search(r"__kernel.*?void \w+\((.*?)\)", text, re.S)[1].split(",")
    end = 0
    for parameter in parameters:
        size = next(size for kind, size in PARAMETER_BYTES.items() if kind in parameter)
        end += -end % size + size
    return end


@pytest.fixture
def embedded(pretend):
    """The least of the embedded profile, with the groups and local memory that Tilework needs."""

    def compiler(text):
        assert not re.search(r"\b(as_|convert_)?u?long\d*\b|\b\d\w*L\b", text), text
        assert parameter_bytes(text) <= 256
        # Comparing a NaN gives whatever the device likes.
        return text.replace("(x) != (x)", "(x) < (x)")

    return pretend(
        compiler,
        profile="EMBEDDED_PROFILE",
        extensions="",
        max_parameter_size=256,
        single_fp_config=pretend.cl.device_fp_config.ROUND_TO_NEAREST,
        max_work_group_size=128,
        local_mem_size=4096,
    )


@pytest.mark.parametrize("size", [3, 64])
def test_int64_without_the_type(embedded, size):
    x = np.random.default_rng(0).integers(-(2**62), 2**62, (size, size))
    results = tw.compile(lambda x: (x * x[0] - 7, tw.argmax(x, 1)), device=embedded)(x)
    assert_equal(results[0], x * x[0] - 7)
    assert_equal(results[1], x.argmax(1).astype(results[1].dtype))


def test_a_nan_wins_where_it_cannot_be_compared(embedded):
    x = np.float32([[1, np.nan, 3, 4, 5], [1, 2, 3, np.inf, 5]])
    np.testing.assert_array_equal(
        tw.max(tw.tensor(x, device=embedded), 1).numpy(), [np.nan, np.inf]
    )


@pytest.mark.parametrize("steps", [22, 23, 24, 45])
def test_more_integers_than_a_kernel_may_take_as_parameters(embedded, steps):
    def chain(x):
        for step in range(steps):
            x = (x + (1000 + step)) ^ (77 * step + 5)
        return x

    x = random_array(np.random.default_rng(0), (100,), "int32")
    assert_equal(tw.compile(chain, device=embedded)(x), chain(x))


def test_the_longest_attention_fits_the_least_local_memory(embedded):
    case = Case(embedded, attention, ((1, 1, 2, 4), F32), *[((1, 1, 512, 4), F32)] * 2)
    case.check([case.family.default()])


@pytest.mark.slow
@pytest.mark.parametrize("name", STEPS)
def test_every_family_runs_on_the_embedded_profile(embedded, name):
    case = Case(embedded, *STEPS[name])
    case.check([case.family.default()])


def test_too_much_local_memory_is_refused_before_the_launch(embedded):
    source = affine_source(embedded)
    spill = "local int tile[2000]; tile[x[0]] = 1; barrier(CLK_LOCAL_MEM_FENCE); y[9] = tile[x[1]];"
    text = source.text.replace("if (i < count)", f"{spill} if (i < count)")
    (error,) = type(embedded).build(embedded, [(dataclasses.replace(source, text=text), None)])
    assert re.search(r"needs \d+ bytes of local memory, of 4096", str(error.program))


@pytest.mark.parametrize(
    ("fact", "value", "reason"),
    [
        ("version", "OpenCL 1.1 Mesa 22.3.6", "OpenCL 1.1 Mesa 22.3.6, and 1.2 is needed"),
        ("endian_little", False, "big-endian"),
        ("max_work_group_size", 64, "64 work-items"),
        ("max_work_item_sizes", [12, 12, 12], "12 work-items"),
        ("local_mem_size", 1024, "1024 bytes of local memory"),
        ("host_unified_memory", "fails", "INVALID_VALUE"),
    ],
)
def test_a_device_that_cannot_serve_is_named_and_spares_the_others(pretend, fact, value, reason):
    open_device("opencl:1")
    *others, fault = pretend(**{fact: pretend.cl.Error if value == "fails" else value})
    assert isinstance(fault, DeviceError) and reason in str(fault)
    assert run_affine(others[0], [1], 2, 3) == [5]


def test_an_upgrade_of_linux_keeps_the_choices_and_not_the_binaries(pretend):
    old, new = (pretend(name=f"Radeon (radeonsi, DRM 3.49, {x})") for x in ("6.1.0", "6.12.9"))
    assert old.identity == new.identity and old.driver_version != new.driver_version


@pytest.mark.parametrize("version", ["OpenCL 2.1 ", "OpenCL 3.0 "])
def test_a_real_driver_gives_its_dot_products_to_a_gpu(pretend, version):
    if KHR not in open_device("opencl:0")._device.extensions:
        missing(f"no driver has {KHR}")
    case = Case(pretend(version=version), *STEPS["conv bytes"])
    assert "dot" in case.device.capabilities.features
    case.check([case.family.default()])


def emulated(name, a, b):
    """A dot product under a name that no real driver has."""
    unpack = "convert_int4(as_{}4({}))".format
    types = ("uint", "uint") if "packed" in name else (f"{a}4", f"{b}4")
    return (
        f"int __attribute__((overloadable)) plain_{name}({types[0]} a, {types[1]} b) {{"
        f"int4 p = {unpack(a, 'a')} * {unpack(b, 'b')}; return p.x + p.y + p.z + p.w; }}\n"
    )


@pytest.mark.parametrize(
    ("extensions", "has_vector_form"),
    [([ARM], False), ([KHR], False), ([KHR], True), ([KHR, ARM], False)],
    ids=str,
)
def test_dot_products_use_only_what_is_promised(pretend, extensions, has_vector_form):
    def compiler(text):
        given = "#define PLAIN_VECTOR_FORM\n" * has_vector_form
        for a in ("char", "uchar"):
            if f"#pragma OPENCL EXTENSION {ARM} : enable" in text:
                given += emulated("arm_dot", a, a)
            for b in ("char", "uchar"):
                signs = (a[0] + b[0]).replace("c", "s")
                if has_vector_form:
                    given += emulated("dot", a, b)
                elif extensions == [KHR]:
                    given += emulated(f"dot_4x8packed_{signs}_{'u' * (signs == 'uu')}int", a, b)
        text = text.replace("__opencl_c_integer_dot_product_input_4x8bit", "PLAIN_VECTOR_FORM")
        return given + re.sub(r"\b(arm_dot|dot|dot_4x8packed_\w+)\(", r"plain_\1(", text)

    assert "dot" in pretend(compiler, extensions=" ".join(extensions)).capabilities.features


def test_a_gpu_is_opened_while_a_model_is_read(pretend):
    device = pretend()
    assert "_context" not in vars(device)
    with pytest.raises(tw.ModelError):
        tw.load(b"", device=device)
    assert "_context" in vars(device)


def test_builders_start_ahead_only_for_an_empty_cache(pretend, own_cache, monkeypatch):
    started = []
    monkeypatch.setenv("TILEWORK_BUILDERS", "3")
    monkeypatch.setattr(Builders, "start", lambda _, count: started.append(count))
    first, second = pretend(), pretend()
    monkeypatch.setattr(first, "_probe", lambda: None)
    first.warm_up()
    assert started == [3]
    first.compile([first.trial])
    second.warm_up()
    assert not any(started[1:])


def test_loading_does_not_wait_for_a_busy_gpu(pretend):
    device = pretend()
    device.warm_up()
    with ThreadPoolExecutor(1) as other, held(device):
        assert isinstance(other.submit(tw.load, b"", device=device).exception(30), tw.ModelError)
