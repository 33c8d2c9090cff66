"""Images over the memory of a launch's buffers."""

from collections.abc import Sequence

import pyopencl as cl

from tilework.backends.device import Region
from tilework.core.kernel import Image

_ORDERS = {1: cl.channel_order.R, 2: cl.channel_order.RG, 4: cl.channel_order.RGBA}


class Images:
    """They are a kernel's last arguments."""

    def __init__(self, kernel: cl.Kernel, context: cl.Context, images: Sequence[Image]) -> None:
        self._kernel, self._context = kernel, context
        self._images = list(enumerate(images, kernel.num_args - len(images)))
        # An image argument cannot be null, so this one takes the place of those that are let go.
        self._nothing = self._over(cl.Buffer(context, cl.mem_flags.READ_ONLY, 16), 4, 1)
        self._bound: dict[int, tuple[cl.Buffer, cl.Image]] = {}

    def bind(self, index: int, region: Region | None) -> None:
        for position, image in self._images:
            if image.buffer == index:
                made = self._nothing if region is None else self._of_region(image, region)
                self._kernel.set_arg(position, made[1])
                self._bound[position] = made

    def _of_region(self, image: Image, region: Region) -> tuple[cl.Buffer, cl.Image]:
        """An image has no offset, and may be too short to reach that far into an arena."""
        buffer, offset, nbytes = region
        nbytes = image.reach(min(nbytes, buffer.nbytes - offset))
        memory = buffer.memory  # type: ignore[attr-defined]
        part = memory.get_sub_region(offset, nbytes) if offset else memory
        return self._over(part, image.words, nbytes // (4 * image.words))

    def _over(self, memory: cl.Buffer, words: int, texels: int) -> tuple[cl.Buffer, cl.Image]:
        kind = cl.ImageFormat(_ORDERS[words], cl.channel_type.UNSIGNED_INT32)
        flags = cl.mem_flags.READ_ONLY
        return memory, cl.create_image(self._context, flags, kind, (texels,), buffer=memory)
