"""Fixtures for devices, the shared files and a private cache.

`TILEWORK_TEST_DEVICES` (comma-separated) replaces the devices that the tests run on.
"""

import logging
import os
import zlib
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from support.environment import missing, open_device

from tilework.core.cache import open_cache
from tilework.runtime.storage import entries

CHOSEN = [name for name in os.environ.get("TILEWORK_TEST_DEVICES", "").split(",") if name]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Vulkan runs the kernels that GLES does, so the quick tests take one in so many of those that are
# given it as their device, by folder or file. The rest are slow.
VULKAN_SAMPLES = {"backends": 1, "test_status.py": 1, "operators": 16}
VULKAN_SAMPLE = 24


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in () if CHOSEN else items:
        given = item.callspec.params if hasattr(item, "callspec") else {}
        if str(given.get("device", given.get("any_device"))).startswith("vulkan"):
            place = item.path.name if item.path.name in VULKAN_SAMPLES else item.path.parent.name
            if zlib.crc32(item.name.encode()) % VULKAN_SAMPLES.get(place, VULKAN_SAMPLE):
                item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps the user's cache out of the tests. A tuned choice would change later tests' plans."""

    def refuse(*_):
        pytest.fail("a test that tunes needs the fixture `own_cache`")

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEWORK_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("TILEWORK_DEVICE", raising=False)
        patch.setattr(open_cache(), "store_choice", refuse)
        yield


@pytest.fixture
def own_cache(monkeypatch, tmp_path):
    """An empty cache, in `tmp_path`."""
    monkeypatch.setenv("TILEWORK_CACHE_DIR", str(tmp_path))


@pytest.fixture(autouse=True)
def own_plans(monkeypatch):
    """A test that changes how plans are made is another Tilework, so none finds another's."""
    monkeypatch.setattr(entries, "CODE", os.urandom(16))


@pytest.fixture(autouse=True)
def open_sizes_work(caplog):
    """A trace that fails only because its sizes are open is repeated for users, and fails here."""
    caplog.set_level(logging.INFO, "tilework")
    yield
    for record in caplog.get_records("call"):
        if record.name == "tilework" and record.exc_info:
            raise record.exc_info[1]


@pytest.fixture(scope="session", params=CHOSEN or ["opencl", "gles", "vulkan"])
def device(request):
    """The best device of each back end."""
    return open_device(request.param)


@pytest.fixture(scope="session")
def one_device():
    """For what does not depend on the back end. This one compiles the fastest."""
    return open_device(CHOSEN[0] if CHOSEN else "gles")


@pytest.fixture(scope="session", params=CHOSEN or ["opencl:0", "opencl:1", "gles:0", "vulkan:0"])
def any_device(request):
    """Both OpenCL drivers that CI installs, GLES and Vulkan."""
    return open_device(request.param)


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "models").is_dir():
        missing("the published models are not in ../shared")
    return folder


@pytest.fixture
def whole_ranges(monkeypatch):
    """For counting plans. On a wide GPU, each would serve only sizes near its first."""
    monkeypatch.setattr("tilework.runtime.planning._WIDE_SPREAD", 1 << 31)


@pytest.fixture
def sources(device, monkeypatch):
    """Grows by the text of every kernel that a plan asks the device for."""
    texts, original, _ = [], device.compile, device.capabilities
    monkeypatch.setattr(device, "compile", lambda x: texts.extend(y.text for y in x) or original(x))
    return texts
