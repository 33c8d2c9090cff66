"""What one kernel takes and declares, which is gathered while its template is filled in."""

import functools
from collections.abc import Sequence

from tilework.core.capabilities import ALIGNMENT, Capabilities
from tilework.core.kernel import Image, KernelText
from tilework.core.spec import Form
from tilework.core.templates import Vocabulary, template
from tilework.graph.value import Value, at_run_time
from tilework.kernels.codegen.arguments import Arguments
from tilework.kernels.codegen.arithmetic import FOR_TEMPLATES
from tilework.kernels.codegen.buffers import OUTPUT, Buffers, Storage
from tilework.kernels.codegen.launch import Kernel
from tilework.kernels.codegen.vector import suffix
from tilework.kernels.codegen.views import View


class Signature(Arguments, Buffers):
    def __init__(
        self,
        capabilities: Capabilities,
        constants: Sequence[Value] = (),
        *,
        writes_unaligned: bool = False,
    ) -> None:
        """Launches that are given the same `constants` share one buffer of them."""
        Arguments.__init__(self, capabilities)
        Buffers.__init__(self, constants)
        #: The values that have been asked whether they are strided views of a parameter.
        self.views: dict[Value, View | None] = {}
        #: All its writes are those of `Block.store_unaligned`.
        self.writes_unaligned = writes_unaligned
        #: What the position of a write counts, if that is less than a word.
        self.written_bytes = 4
        #: Its body defines `sum_bits`: see `KernelText`.
        self.watches_sums = False
        self._accesses: set[tuple[str, int]] = set()
        self._updates: set[tuple[str, int]] = set()
        self._as_images: set[str] = set()
        self._local_memory: list[str] = []
        self._local_bytes = 0

    def output(self, form: Form) -> Storage:
        return Storage(OUTPUT, form.dtype, form.size)

    def accessor(self, buffer: str, words: int) -> str:
        """The macro that reads so many words of a buffer at once, or writes them to the output."""
        self._accesses.add((buffer, words))
        return f"{buffer}_{'write' if buffer == OUTPUT else 'read'}{suffix(words)}"

    def writer(self, buffer: str, words: int) -> str:
        """As `accessor`, but an input is written too."""
        if buffer == OUTPUT:
            return self.accessor(buffer, words)
        self._updates.add((buffer, words))
        return f"{buffer}_write{suffix(words)}"

    def read_as_images(self, values: Sequence[Value]) -> None:
        """Their buffers are read through images, as far as the device has such large ones."""
        self._as_images.update(self.storage(value).buffer for value in values)

    def _images(self, buffers: dict[Value, str]) -> tuple[Image, ...]:
        most = self.capabilities.max_texels
        return tuple(
            Image(position, words, most)
            for position, (value, name) in enumerate(buffers.items())
            for words in (1, 2, 4)
            if name in self._as_images and (name, words) in self._accesses
            if value.form.nbytes <= 4 * words * most // ALIGNMENT * ALIGNMENT
        )

    def local_array(
        self, name: str, base: str, lanes: int, length: int, attribute: str = ""
    ) -> str:
        """Declares local memory, which GLSL wants outside the kernel. It gives no text."""
        declarator = f"{name}[{length}] {attribute}".rstrip()
        self._local_memory.append(f"GROUP_SHARED {base}{suffix(lanes)} {declarator};")
        self._local_bytes += (4 if base in ("float", "int", "uint") else 8) * lanes * length
        return ""

    def launch(
        self, path: str, name: str, form: Form, groups: int, group_size: int, **fields: object
    ) -> Value:
        """Fills in a template."""
        rendered = template(f"kernels/{path}").render(
            FOR_TEMPLATES,
            signature=self,
            result=self.output(form),
            groups=groups,
            group_size=group_size,
            **fields,
        )
        body = "\n".join([*self.divisors, *filter(None, map(str.strip, rendered.splitlines()))])
        buffers = self.bound()
        images = self._images(buffers)
        text = KernelText(
            name + "_images" * bool(images),
            (*buffers.values(), OUTPUT),
            tuple(self.arguments),
            group_size,
            prelude(self.capabilities).definitions(body),
            "\n".join(self._local_memory),
            body,
            accesses=tuple(sorted(self._accesses)),
            local_bytes=self._local_bytes,
            writes_unaligned=self.writes_unaligned,
            written_bytes=self.written_bytes,
            images=images,
            watches_sums=self.watches_sums,
            updates=tuple(sorted(self._updates)),
        )
        return at_run_time(Kernel(text, groups, tuple(self.arguments.values()), form), *buffers)


def prelude(device: Capabilities) -> Vocabulary:
    """The helper functions that kernels may call."""
    return _prelude(device.features, device.fast_high_words)


@functools.cache
def _prelude(features: frozenset[str], fast_high_words: bool) -> Vocabulary:
    parts = ("integer", "wide", "float", "transcendental")
    paths = (f"kernels/prelude/{part}.jinja" for part in parts)
    return Vocabulary(
        *paths,
        features=features,
        accurate_math="accurate_math" in features,
        fast_high_words=fast_high_words,
    )
