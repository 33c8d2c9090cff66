"""What a GLES device can do: from queries where GLES has them, else from the renderer's name."""

import ctypes

from tilework.backends.common import MAX_GROUP_SIZE
from tilework.backends.families import Family
from tilework.backends.gles.calls import GLES3, discard_errors, gl, integer
from tilework.backends.gles.images import MAX_TEXELS
from tilework.core.capabilities import ALIGNMENT, Capabilities

_SM_COUNT_NV = 0x933B


def query_limits(family: Family) -> Capabilities:
    """The limits of the current context."""
    width = ctypes.c_int()
    gl.GetIntegeri_v(GLES3.GL_MAX_COMPUTE_WORK_GROUP_SIZE, 0, ctypes.byref(width))
    invocations = integer(GLES3.GL_MAX_COMPUTE_WORK_GROUP_INVOCATIONS)
    # Some drivers hold the size of a block in a signed 32-bit integer.
    block = min(integer(GLES3.GL_MAX_SHADER_STORAGE_BLOCK_SIZE) % 2**32 or 2**31, 2**31 - 1)
    # Without NV_shader_thread_group this is an unknown name, and gives nothing.
    multiprocessors = integer(_SM_COUNT_NV)
    texels = integer(MAX_TEXELS)
    discard_errors()
    return family.member(
        max_group_size=min(width.value, invocations, MAX_GROUP_SIZE),
        local_memory_bytes=integer(GLES3.GL_MAX_COMPUTE_SHARED_MEMORY_SIZE),
        max_buffer_bytes=block // ALIGNMENT * ALIGNMENT,
        compute_units=multiprocessors or family.typical.compute_units,
        max_texels=texels,
    )
