"""Stepping around an application's GLX context: a thread that has one cannot take an EGL one."""

import ctypes
import os
import sys
from typing import NamedTuple


class Binding(NamedTuple):
    display: int
    draw: int | None
    read: int | None
    context: int | None


def current() -> Binding | None:
    """This thread's GLX context, if it has one."""
    try:
        library = _library()
    except OSError:
        return None
    parts = ("Display", "Drawable", "ReadDrawable", "Context")
    getters = [getattr(library, f"glXGetCurrent{part}") for part in parts]
    for getter in getters:
        getter.restype = ctypes.c_void_p
    binding = Binding(*(getter() for getter in getters))
    return binding if binding.context else None


def release(binding: Binding) -> None:
    restore(Binding(binding.display, None, None, None))


def restore(binding: Binding) -> None:
    _library().glXMakeContextCurrent(*map(ctypes.c_void_p, binding))


def _library() -> ctypes.CDLL:
    """Only if the application has loaded it."""
    if sys.platform == "win32":
        raise OSError("Windows has no GLX")
    return ctypes.CDLL("libGLX.so.0", os.RTLD_NOLOAD)
