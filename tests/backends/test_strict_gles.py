"""What the EGL and GLES specifications allow a driver, and Mesa's software one never does."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from support.drivers import run_affine
from support.environment import open_device

from tilework.core.errors import DeviceError

ROBUST = "EGL_EXT_create_context_robustness"


@pytest.fixture
def api():
    """The back end's modules, which cannot be imported without EGL."""
    open_device("gles")
    from support import strict_egl

    from tilework.backends.gles import calls, context

    return SimpleNamespace(**vars(strict_egl), calls=calls, context=context, GL=calls.GLES3)


@pytest.fixture
def strict(api, monkeypatch):
    return lambda *arguments, **keywords: api.StrictEGL(monkeypatch, *arguments, **keywords)


def works(driver):
    """Also in a second thread, which gets the context only if this one has let go of it."""
    assert not isinstance(driver, Exception), driver
    here = run_affine(driver, [1], 2, 3)
    with ThreadPoolExecutor(1) as thread:
        return here == thread.submit(run_affine, driver, [1], 2, 3).result() == [5]


@pytest.mark.parametrize(
    ("extensions", "minor"),
    [
        ([], 4),
        (["EGL_KHR_create_context"], 4),
        (["EGL_KHR_surfaceless_context"], 4),
        (["EGL_KHR_create_context", "EGL_KHR_no_config_context"], 4),
        ([], 5),
    ],
    ids=str,
)
def test_a_context_needs_no_extension(strict, extensions, minor):
    assert works(strict(extensions, minor=minor).open())


def test_core_functions_come_from_the_libraries_unless_egl_knows_them(api, strict, monkeypatch):
    strict(minor=5)
    false = ctypes.CFUNCTYPE(ctypes.c_uint)(lambda: 77)
    monkeypatch.setattr(
        api.calls, "_address_of", lambda _: ctypes.cast(false, ctypes.c_void_p).value
    )
    fresh = type(api.gl)
    assert fresh("egl").QueryAPI() == api.EGL.EGL_OPENGL_ES_API
    assert open_device("gles").holding(lambda: fresh("gl").GetError()) == 0
    assert fresh("gl").GetGraphicsResetStatusEXT() == 77
    monkeypatch.setattr(api.calls, "_address_of", lambda _: None)
    with pytest.raises(DeviceError, match="lacks glGetGraphicsResetStatusEXT"):
        fresh("gl").GetGraphicsResetStatusEXT()


def test_a_driver_without_compute_shaders_is_named(api, strict):
    machine = strict(minor=5)
    machine.report(api.GL.GL_VERSION, b"OpenGL ES 3.0 V@145.0")
    assert "OpenGL ES 3.0 V@145.0, and compute shaders need 3.1" in str(machine.open())


def test_a_driver_with_no_default_display_is_reached_through_gbm(
    api, strict, monkeypatch, tmp_path
):
    machine, opened = strict(client_extensions=["EGL_KHR_platform_gbm"], minor=5), []
    for node in ("card0", "renderD128", "renderD129"):
        (tmp_path / node).write_text(node)

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int)
    def create_device(descriptor):
        opened.append(os.read(descriptor, 99))
        return 1234 if opened[-1] == b"renderD129" else None

    library = SimpleNamespace(gbm_create_device=create_device)
    monkeypatch.setattr(ctypes, "CDLL", lambda name, *_: {"libgbm.so.1": library}[name])
    monkeypatch.setattr(api.loader, "_CARDS", tmp_path)
    monkeypatch.setattr(api.egl, "GetDisplay", lambda _: None)
    displays = {(0x31D7, 1234, None): machine.display}
    monkeypatch.setattr(api.egl, "GetPlatformDisplayEXT", lambda *key: displays[key])
    assert works(machine.open())
    assert opened == [b"renderD128", b"renderD129"]


@pytest.mark.parametrize("author", ["KHR", "EXT"])
def test_results_are_refused_for_good_after_a_reset(api, strict, monkeypatch, author):
    machine, resets = strict([ROBUST], minor=5), []
    machine.report(api.GL.GL_EXTENSIONS, f"GL_{author}_robustness".encode())
    monkeypatch.setattr(api.gl, f"GetGraphicsResetStatus{author}", lambda: resets and resets.pop())
    driver = machine.open()
    assert machine.contexts[-1][api.RESET_STRATEGY] == 0x31BF
    assert works(driver)
    resets.append(0x8253)
    for use in (lambda: run_affine(driver, [1], 2, 3), driver.finish):
        with pytest.raises(DeviceError, match="the GPU was reset"):
            use()


def test_a_driver_may_decline_to_report_resets(api, strict):
    def declining(real, *arguments):
        return None if api.RESET_STRATEGY in arguments[-1] else real(*arguments)

    machine = strict([ROBUST], minor=5)
    machine.wrap(api.egl, "CreateContext", declining)
    assert works(machine.open())


@pytest.mark.parametrize("bits", [0, 64])
def test_a_timer_counts_only_if_it_has_bits(api, strict, monkeypatch, bits):
    machine = strict(minor=5)
    machine.report(api.GL.GL_RENDERER, b"Mali-G52")
    machine.report(api.GL.GL_EXTENSIONS, b"GL_EXT_disjoint_timer_query")
    count = ctypes.byref(ctypes.c_int(bits))
    monkeypatch.setattr(api.gl, "GetQueryivEXT", lambda _, __, out: ctypes.memmove(out, count, 4))
    assert machine.open()._has_timer == bool(bits)


def test_an_upgrade_of_linux_keeps_the_choices_and_not_the_binaries(api, strict):
    machine, drivers = strict(minor=5), []
    for versions in ("LLVM 15.0.6, DRM 3.49, 6.1.0-13-amd64", "LLVM 19.1.7, DRM 3.61, 6.12.9"):
        machine.report(api.GL.GL_RENDERER, f"Radeon (TM) (radeonsi, navi22, {versions})".encode())
        drivers.append(machine.open())
    old, new = drivers
    assert old.identity == new.identity and old.identity.endswith("Radeon (TM) (radeonsi, navi22)")
    assert old.driver_version != new.driver_version


def test_an_application_may_have_openvg_bound(api, strict, monkeypatch):
    """EGL then finds and releases OpenVG's context, not that of GLES."""
    machine, bound = strict(minor=5), [api.EGL.EGL_OPENVG_API]
    driver = machine.open()

    def make_current(real, *arguments):
        return (not arguments[-1] and bound[-1] == bound[0]) or real(*arguments)

    machine.wrap(api.egl, "MakeCurrent", make_current)
    monkeypatch.setattr(api.egl, "QueryAPI", lambda: bound[-1])
    monkeypatch.setattr(api.egl, "BindAPI", bound.append)
    assert works(driver)
    assert bound[-1] == bound[0]


def test_an_application_keeps_its_glx_context(api, strict, monkeypatch):
    """A thread has a context from GLX or from EGL, and the other refuses meanwhile."""
    machine, theirs = strict(minor=5), (1, 2, 3, 4)
    current = [theirs]

    def make_current(*arguments):
        assert not api.egl.GetCurrentContext()
        current.append(tuple(argument.value for argument in arguments))

    library = SimpleNamespace(glXMakeContextCurrent=make_current)
    for at, part in enumerate(["Display", "Drawable", "ReadDrawable", "Context"]):
        getter = ctypes.CFUNCTYPE(ctypes.c_void_p)(lambda at=at: current[-1][at])
        setattr(library, f"glXGetCurrent{part}", getter)
    monkeypatch.setattr(ctypes, "CDLL", lambda name, *_: {"libGLX.so.0": library}[name])
    machine.wrap(api.egl, "MakeCurrent", lambda real, *x: not current[-1][3] and real(*x))
    assert works(machine.open())
    assert current[-1] == theirs


def test_the_context_is_let_go_when_that_of_the_application_is_gone(api):
    gles = open_device("gles")
    application = api.context.Context(gles.holding(api.egl.GetCurrentDisplay))
    assert application.holding(lambda: application.destroy() or works(gles))


def test_an_interrupt_while_taking_the_context_lets_go_of_it(strict):
    def interrupt(_):
        raise KeyboardInterrupt

    driver = strict(minor=5).open()
    driver._context.garbage.append((interrupt, 0))
    with pytest.raises(KeyboardInterrupt):
        driver.finish()
    assert works(driver)
