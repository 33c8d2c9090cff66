"""Makes a step's kernels report to the device's status: that they ran, and what they wrote."""

import functools
from dataclasses import replace

from tilework.core.capabilities import ALIGNMENT
from tilework.core.kernel import KernelText, Watch
from tilework.core.symbols import is_multiple
from tilework.core.types import FLOAT16, FLOAT32
from tilework.kernels.codegen.launch import Kernel


def watched(kernel: Kernel, is_last: bool) -> Kernel:
    """A step's result is watched, and so is each copy that it rounds to halves."""
    form = kernel.form
    if not (
        form.dtype == FLOAT16 or (is_last and form.dtype == FLOAT32) or kernel.text.watches_sums
    ):
        return kernel
    is_padded = kernel.text.written_bytes == 4 and not is_multiple(form.nbytes, ALIGNMENT)
    watch = Watch(8 * form.dtype.itemsize, is_padded)
    count = {"watched_count": form.size} if watch.is_padded else {}
    text = replace(kernel.text, arguments=(*kernel.text.arguments, *count), watch=watch)
    return replace(kernel, text=_shared(text), arguments=(*kernel.arguments, *count.values()))


def counting(kernel: Kernel, counts: bool = True) -> Kernel:
    return replace(kernel, text=_shared(replace(kernel.text, counts=counts)))


@functools.lru_cache(256)
def _shared(text: KernelText) -> KernelText:
    """The plans of many shapes hold equal texts."""
    return text
