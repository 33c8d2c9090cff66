"""The shared kernel language in GLSL ES 3.10."""

from tilework.core.kernel import KernelText
from tilework.core.templates import Vocabulary, template, tidy


class GLESDialect:
    optional: tuple[str, ...] = ()
    guaranteed: frozenset[str] = frozenset()

    def __init__(self) -> None:
        self._words = Vocabulary("backends/gles/words.glsl.jinja")

    def source(self, kernel: KernelText) -> str:
        words = self._words.definitions(kernel.code)
        return tidy(template("backends/gles/kernel.glsl.jinja").render(kernel=kernel, words=words))
