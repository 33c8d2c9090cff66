"""Makes a step's kernels report to the device's status: that they ran, and what they wrote."""

import functools
from dataclasses import replace

from tilework.core.capabilities import ALIGNMENT
from tilework.core.kernel import KernelText, Watch
from tilework.core.types import FLOAT16, FLOAT32
from tilework.kernels.codegen.signature import Kernel


def reporting(kernel: Kernel, is_watched: bool, is_last: bool) -> Kernel:
    """A watched step's result is watched, and so is each copy that it rounds to halves."""
    form, watch = kernel.form, None
    if is_watched and (form.dtype == FLOAT16 or (is_last and form.dtype == FLOAT32)):
        watch = Watch(8 * form.dtype.itemsize, is_padded=form.nbytes % ALIGNMENT > 0)
    count = (form.size,) if watch and watch.is_padded else ()
    return replace(kernel, text=_text(kernel.text, watch), arguments=kernel.arguments + count)


@functools.lru_cache(256)
def _text(text: KernelText, watch: Watch | None) -> KernelText:
    """It is cached because the plans of many shapes hold equal texts."""
    count = ("watched_count",) if watch and watch.is_padded else ()
    return replace(text, arguments=text.arguments + count, reports=True, watch=watch)
