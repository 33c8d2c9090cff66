"""A tiny kernel in each back end's own language, and short ways to move arrays."""

from contextlib import contextmanager

import numpy as np

from tilework.backends.device import Region
from tilework.core.kernel import KernelSource
from tilework.runtime.resident import padded

_OPENCL = """
kernel void affine(global const int *x, global int *y, uint4 offsets, int8 arguments) {
    uint x_at = offsets.s0, y_at = offsets.s1;
    int count = arguments.s0, scale = arguments.s1, shift = arguments.s4;
    int group = get_group_id(1) * get_num_groups(0) + get_group_id(0);
    int i = group * GROUP + get_local_id(0);
    if (i < count) y[y_at + i] = EXPRESSION;
}
"""
_GLES = """#version 310 es
layout(local_size_x = GROUP) in;
layout(std430, binding = 0) readonly buffer X { int x[]; };
layout(std430, binding = 1) writeonly buffer Y { int y[]; };
layout(location = 0) uniform ivec4 arguments[2];
void main() {
    int count = arguments[0].x, scale = arguments[0].y, shift = arguments[1].x, x_at = 0;
    int group = int(gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x);
    int i = group * GROUP + int(gl_LocalInvocationID.x);
    if (i < count) y[i] = EXPRESSION;
}
"""
_VULKAN = (
    _GLES.replace("310 es", "450")
    .replace("binding = 1", "binding = 3")
    .replace("binding = 0", "binding = 2")
    .replace("location = 0", "binding = 0")
    .replace("ivec4 arguments[2];", "Arguments { ivec4 arguments[2]; };")
)


@contextmanager
def held(device):
    """`Driver.holding` as a block, for tests that no interrupt strikes."""
    real = getattr(device, "_real", device)
    if real.backend != "gles":
        with real._lock._lock:
            yield
        return
    from tilework.backends.gles.context import _Displaced

    context, displaced = real._context, _Displaced()
    with context._lock._lock:
        context._make_current(displaced)
        try:
            yield
        finally:
            context._put_back(displaced)


def affine_source(device, expression="x[x_at + i] * scale + shift", group_size=4):
    text = {"opencl": _OPENCL, "gles": _GLES, "vulkan": _VULKAN}[device.backend]
    text = text.replace("GROUP", str(group_size)).replace("EXPRESSION", expression)
    return KernelSource("affine", text, group_size)


def affine_launch(device, x, y, count, scale, shift, source=None):
    source = source or affine_source(device)
    (program,) = device.compile([source])
    if isinstance(program, Exception):
        raise program
    launch = device.prepare(program, -(-count // source.group_size), [count, scale, 0, 0, shift])
    launch.bind(0, x)
    launch.bind(1, y)
    return launch


def run_affine(device, values, scale, shift, source=None):
    values = np.asarray(values, np.int32)

    def run():
        x, y = upload(device, values), new_region(device, values.nbytes)
        device.launch([affine_launch(device, x, y, values.size, scale, shift, source)])
        return download(device, y, values.size).tolist()

    return device.holding(run)


def new_region(device, nbytes):
    return Region(device.allocate(padded(nbytes)), 0, padded(nbytes))


def upload(device, array):
    region = new_region(device, array.nbytes)
    device.write(region, array)
    return region


def download(device, region, shape, dtype=np.int32):
    array = np.empty(shape, dtype)
    device.read([(region, array)])
    return array
