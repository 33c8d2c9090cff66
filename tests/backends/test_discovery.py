"""Finding devices. What a process opens is tested in a new one."""

import os
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import pytest
from support.environment import missing, open_device

from tilework.backends import discovery
from tilework.backends.discovery import Backend, devices, find_device, problems
from tilework.backends.families import family_of
from tilework.backends.opencl.runtimes import unregistered_libraries
from tilework.core.errors import DeviceError
from tilework.runtime.devices import select_replaying


def run_python(code, **variables):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **variables}
    preamble = "import os, sys\nfrom tilework.backends.discovery import *\n"
    command = [sys.executable, "-c", preamble + textwrap.dedent(code)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.strip()


class Listed(SimpleNamespace):
    @property
    def compiler_version(self):
        return None if "cached" in self.name else ""

    @property
    def family(self):
        return family_of(self.name).name

    def check_compiler(self):
        if "broken" in self.name:
            raise DeviceError("unknown\ntarget CPU")


@pytest.fixture
def machine(monkeypatch):
    """Replaces the loaders; gives the list of those that have been opened."""

    def install(**listings):
        opened = []

        def list_drivers(backend):
            opened.append(backend.name)
            return [Listed(name=name, kind=name[-3:].lower()) for name in listings[backend.name]]

        monkeypatch.setattr(Backend, "_list", list_drivers)
        backends = {name: Backend(name) for name in discovery._BACKENDS if name in listings}
        monkeypatch.setattr(discovery, "_BACKENDS", backends)
        return opened

    return install


def test_order_and_ids_skip_a_device_that_cannot_build(machine):
    machine(opencl=["Host CPU", "broken GPU", "Big GPU"], gles=["Soft CPU", "Small GPU"])
    assert [(device.id, device.name) for device in devices()] == [
        ("opencl:0", "Big GPU"),
        ("gles:0", "Small GPU"),
        ("opencl:1", "Host CPU"),
        ("gles:1", "Soft CPU"),
    ]
    assert list(problems()) == ["opencl"]
    assert "broken GPU is listed but does not work: unknown target CPU" in problems()["opencl"]


@pytest.mark.parametrize(
    ("wanted", "found", "opened"),
    [
        (None, "opencl:0", ["opencl"]),
        ("opencl:1", "opencl:1", ["opencl"]),
        ("cpu", "opencl:1", ["opencl"]),
        ("GLES", "gles:0", ["gles"]),
        ("sMALL", "gles:0", ["opencl", "gles"]),
    ],
)
def test_a_search_opens_only_what_it_must(machine, wanted, found, opened):
    seen = machine(opencl=["Big GPU", "Host CPU"], gles=["Small GPU"])
    assert (find_device(wanted).id, seen) == (found, opened)


def test_a_gles_gpu_is_better_than_an_opencl_cpu(machine):
    machine(opencl=["Host CPU"], gles=["Small GPU"])
    assert find_device(None).id == "gles:0"


def test_a_gpus_back_ends_come_fastest_first(machine):
    opened = machine(opencl=["Big GPU"], gles=["Big GPU"], vulkan=["Soft CPU", "Big GPU"])
    assert find_device(None).id == "opencl:0" and "vulkan" not in opened
    assert [device.id for device in devices()] == ["opencl:0", "vulkan:0", "gles:0", "vulkan:1"]


@pytest.mark.parametrize(
    ("opencl", "vulkan", "wanted", "found"),
    [
        ("Radeon GPU", ["Intel GPU", "Radeon GPU"], None, "vulkan:1"),
        ("Radeon GPU", ["Radeon GPU"], "gpu", "vulkan:0"),
        ("Radeon GPU", ["Radeon GPU"], "opencl", "opencl:0"),
        ("Radeon GPU", ["Intel GPU", "Radeon cached GPU"], None, "opencl:0"),
        ("Mali GPU", ["Mali GPU"], None, "opencl:0"),
    ],
)
def test_many_tiny_launches_go_to_a_wide_gpus_vulkan_driver(
    machine, monkeypatch, opencl, vulkan, wanted, found
):
    monkeypatch.delenv("TILEWORK_DEVICE", raising=False)
    machine(opencl=[opencl], vulkan=vulkan, gles=[])
    assert select_replaying(wanted).id == found


@pytest.mark.parametrize("wanted", [None, "gpu", "small"])
def test_a_gpu_without_opencl_gets_vulkan(machine, wanted):
    machine(opencl=["Host CPU"], gles=["Small GPU"], vulkan=["Small GPU"])
    assert find_device(wanted).id == "vulkan:0"


def test_a_device_that_runs_only_cached_kernels_follows_the_others_of_its_kind(machine):
    machine(opencl=["Host CPU"], gles=["Small GPU"], vulkan=["Small, cached GPU"])
    assert [device.id for device in devices()] == ["gles:0", "vulkan:0", "opencl:0"]


@pytest.mark.parametrize("wanted", ["opencl:7", "gpu", "cuda"])
def test_no_match_lists_the_ids(machine, wanted):
    machine(opencl=["Host CPU"], gles=["Soft CPU"])
    with pytest.raises(DeviceError, match=f"'{wanted}'.*opencl:0.*gles:0"):
        find_device(wanted)


def test_with_no_device_the_error_says_what_to_install(machine):
    machine(opencl=[], gles=[])
    with pytest.raises(DeviceError, match=r"tilework\[cpu\].*libegl1"):
        find_device(None)


def test_importing_opens_no_driver():
    assert run_python("print({'pyopencl', 'OpenGL'} & set(sys.modules))") == "set()"


def test_the_embedded_runtime_needs_no_icd_file_no_egl_and_no_writable_home(tmp_path):
    if not any("intel" in library for library in unregistered_libraries()):
        missing("the cpu extra is not installed")
    code = """
        from support.drivers import run_affine
        before = dict(os.environ)
        (device,) = devices()
        changed = {name for name, _ in set(os.environ.items()) ^ set(before.items())}
        changed.discard("PYOPENCL_HOME")  # pyopencl's own
        print(device.id, run_affine(device, [2], 3, 1), list(problems()), changed)
    """
    output = run_python(
        code,
        OCL_ICD_VENDORS=str(tmp_path),
        __EGL_VENDOR_LIBRARY_DIRS=str(tmp_path),
        VK_ICD_FILENAMES=str(tmp_path),
        HOME=os.devnull,
        XDG_CACHE_HOME="",
    )
    assert output == "opencl:0 [7] ['vulkan', 'gles'] set()"


def test_pocl_starts_without_a_writable_home():
    open_device("opencl:1")
    code = """
        from support.drivers import run_affine
        print(run_affine(find_device("opencl:1"), [2], 3, 1))
    """
    assert run_python(code, HOME=os.devnull, XDG_CACHE_HOME="") == "[7]"


def test_a_forked_child_runs_none_of_the_drivers_exit_handlers(device):
    code = f"""
        import ctypes, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        find_device("{device.id}").finish()
        libc = ctypes.CDLL(None)
        libc.strdup.restype = ctypes.c_void_p
        libc["__cxa_atexit"](libc.puts, ctypes.c_void_p(libc.strdup(b"torn down")), None)
        if os.fork() == 0:
            libc.puts(b"flushed")
            sys.exit(3)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_python(code).splitlines() == ["flushed", "3", "torn down"]


def test_a_forked_child_is_told_to_spawn_and_exits(any_device, tmp_path):
    if any_device.id == "reference":
        pytest.skip("the reference has no driver")
    code = f"""
        import gc, signal, warnings
        from support.drivers import *
        warnings.simplefilter("ignore", DeprecationWarning)
        device = find_device("{any_device.id}")
        with held(device):
            launch = affine_launch(device, new_region(device, 4), new_region(device, 4), 1, 1, 1)
            device.launch([launch])
        if os.fork() == 0:
            signal.alarm(60)
            del launch
            gc.collect()
            for use in (device.finish, lambda: find_device(device.id)):
                try:
                    use()
                except DeviceError as error:
                    print("spawn" in str(error))
            sys.exit()
        print(os.wait()[1], run_affine(device, [2], 3, 1))
    """
    # With nothing in its cache, PoCL is still compiling when the launch has returned.
    output = run_python(code, POCL_CACHE_DIR=str(tmp_path))
    assert output.splitlines() == ["True", "True", "0 [7]"]
