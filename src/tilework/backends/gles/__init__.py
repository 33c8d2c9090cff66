"""The OpenGL ES 3.1 back end, on a headless EGL context."""
