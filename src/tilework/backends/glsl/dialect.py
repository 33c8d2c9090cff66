"""The shared kernel language in GLSL: ES 3.10 for GLES, and 4.50 for Vulkan."""

from tilework.core.kernel import KernelText
from tilework.core.templates import Vocabulary, template, tidy


class GLSLDialect:
    guaranteed: frozenset[str] = frozenset()

    def __init__(self, *, for_vulkan: bool = False, optional: tuple[str, ...] = ()) -> None:
        self.optional = optional
        self._for_vulkan = for_vulkan
        self._words = Vocabulary(
            "backends/glsl/words.glsl.jinja", "backends/glsl/instructions.glsl.jinja"
        )

    def source(self, kernel: KernelText) -> str:
        words = self._words.definitions(kernel.code)
        frame = template("backends/glsl/kernel.glsl.jinja")
        return tidy(frame.render(kernel=kernel, words=words, for_vulkan=self._for_vulkan))
