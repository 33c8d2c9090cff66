"""Links one compute shader for each path that it reads, on a GPU that Mesa only pretends to have.

It runs under an emulator, with nothing but the standard library.
"""

import ctypes
import sys
from pathlib import Path

_SURFACELESS = 0x31DD
# Version 3.1, for debugging: the drivers report their statistics as debug messages.
_CONTEXT = (0x3098, 3, 0x30FB, 1, 0x31B0, 1, 0x3038)
_DEBUG_OUTPUT, _SYNCHRONOUS, _ANY, _COMPUTE_SHADER = 0x92E0, 0x8242, 0x1100, 0x91B9
_LOG_BYTES = 2000
END = "== done =="


@ctypes.CFUNCTYPE(None, *[ctypes.c_int] * 5, ctypes.c_char_p, ctypes.c_void_p)
def _heard(*arguments):
    print(arguments[5].decode(), flush=True)


def main():
    egl, gl = map(ctypes.CDLL, ("libEGL.so.1", "libGLESv2.so.2"))
    egl.eglGetPlatformDisplay.restype = egl.eglCreateContext.restype = ctypes.c_void_p
    display = ctypes.c_void_p(egl.eglGetPlatformDisplay(_SURFACELESS, None, None))
    egl.eglInitialize(display, None, None)
    context = egl.eglCreateContext(display, None, None, (ctypes.c_int * len(_CONTEXT))(*_CONTEXT))
    if not (context and egl.eglMakeCurrent(display, None, None, ctypes.c_void_p(context))):
        sys.exit("the pretended device does not open")
    for switch in (_DEBUG_OUTPUT, _SYNCHRONOUS):
        gl.glEnable(switch)
    gl.glDebugMessageControl(_ANY, _ANY, _ANY, 0, None, True)
    gl.glDebugMessageCallback(_heard, None)
    for line in sys.stdin:
        text = ctypes.c_char_p(Path(line.rstrip("\n")).read_bytes())
        program = gl.glCreateShaderProgramv(_COMPUTE_SHADER, 1, ctypes.byref(text))
        log = ctypes.create_string_buffer(_LOG_BYTES)
        gl.glGetProgramInfoLog(program, _LOG_BYTES, None, log)
        gl.glDeleteProgram(program)
        ctypes.CDLL(None).fflush(None)
        print(f"{log.value.decode(errors='replace')}\n{END}", flush=True)


if __name__ == "__main__":
    main()
