"""What only GLES has: a context to borrow, and names to delete."""

import ctypes
import importlib
import threading
import weakref

import numpy as np
import pytest
from support.drivers import affine_launch, affine_source, held, new_region, run_affine
from support.environment import open_device

import tilework as tw
from tilework.backends import common
from tilework.core.errors import DeviceError


@pytest.fixture
def gles():
    return open_device("gles")


def test_the_constants_are_those_of_the_specifications(gles):
    from tilework.backends.gles import constants

    for name in ("EGL", "GLES3"):
        theirs = importlib.import_module(f"OpenGL.{name}")
        ours = {x: y for x, y in vars(getattr(constants, name)).items() if "GL_" in x}
        assert ours == {x: getattr(theirs, x) for x in ours} != {}


def test_the_lock_puts_back_the_context_of_the_application(gles):
    from tilework.backends.gles.calls import egl
    from tilework.backends.gles.context import Context

    def nested():
        ours = egl.GetCurrentContext()
        gles.holding(lambda: None)
        assert egl.GetCurrentContext() == ours
        return egl.GetCurrentDisplay(), ours

    def within_the_application():
        theirs = egl.GetCurrentContext()
        assert run_affine(gles, [1], 2, 3) == [5]
        assert egl.GetCurrentContext() == theirs != ours

    display, ours = gles.holding(nested)
    assert egl.GetCurrentContext() is None
    application = Context(display)
    application.holding(within_the_application)
    application.destroy()


def test_a_buffer_dropped_in_another_thread_is_deleted_at_the_next_lock(gles):
    from tilework.backends.gles.calls import PLATFORM

    is_buffer = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_uint)(("glIsBuffer", PLATFORM.GLES3))
    buffers = gles.holding(lambda: [gles.allocate(256)])
    name = buffers[0].name
    assert gles.holding(lambda: is_buffer(name))
    thread = threading.Thread(target=buffers.clear)
    thread.start()
    thread.join()
    assert not gles.holding(lambda: is_buffer(name))


def test_a_refused_call_is_reported_by_its_launch(gles):
    with held(gles):
        region = new_region(gles, 512)
        unaligned = region._replace(offset=1, nbytes=256)
        with pytest.raises(DeviceError, match="launching failed"):
            gles.launch([affine_launch(gles, unaligned, region, 1, 1, 1)])
    assert run_affine(gles, [1], 2, 3) == [5]


def test_a_second_context_is_never_the_last_to_let_go_of_a_program(monkeypatch):
    """Mesa would unbind the main context's program behind its own back."""
    device = open_device("gles")
    if device.kind != "cpu":
        pytest.skip("only a software renderer dispatches in a second context")
    monkeypatch.setattr(common, "KEPT_PROGRAMS", 1)
    monkeypatch.setattr("tilework.backends.gles.driver.is_alone", lambda: False)
    first, second, third = (affine_source(device, group_size=size) for size in (11, 13, 17))
    program = weakref.ref(*device.compile([first]))
    assert run_affine(device, [1], 2, 1, second) == [3]
    assert program()
    device.compile([third])
    assert not program()


@pytest.mark.parametrize("is_card", [False, True])
@pytest.mark.parametrize("size", [3, 16_384, 16_385, (2 << 20) + 5])
def test_only_a_cards_reads_are_staged(gles, monkeypatch, is_card, size):
    from tilework.backends.gles.buffers import StagedTransfer, Transfer
    from tilework.backends.gles.calls import gl

    x, model, calls = np.arange(size, dtype=np.int32), tw.compile(lambda x: x + 1, device=gles), []
    monkeypatch.setattr(gles, "_transfer", StagedTransfer(gles._context) if is_card else Transfer())
    first = model(x)
    for name in ("CopyBufferSubData", "BufferSubData"):
        real = getattr(gl, name)
        monkeypatch.setattr(gl, name, lambda *x, n=name, f=real: calls.append(n) or f(*x))
    second = model(-x)
    assert np.array_equal(first, x + 1) and np.array_equal(second, 1 - x) and second.flags.owndata
    assert ("CopyBufferSubData" in calls) == is_card
    assert ("BufferSubData" in calls) == (is_card or size <= 16_384)
