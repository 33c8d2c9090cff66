"""The shared kernel language as GLSL: ES 3.10 for GLES, and 4.50 for Vulkan."""

from tilework.core.capabilities import Capabilities
from tilework.core.kernel import KernelText
from tilework.core.templates import Vocabulary, template, tidy

#: In the source of a kernel that needs full sub-groups of the capabilities' size.
SUBGROUPS = "GL_KHR_shader_subgroup_basic"
#: Vulkan leaves the rounding of halves open, but nearly every driver rounds to even.
PROBED_ON_VULKAN = ("even_halves",)


class GLSLDialect:
    guaranteed: frozenset[str] = frozenset()

    def __init__(self, vulkan: Capabilities | None = None, optional: tuple[str, ...] = ()) -> None:
        """It is for GLES unless it is given the limits of a Vulkan device."""
        self.optional, limits = optional, vulkan or Capabilities()
        self._settings = {
            "for_vulkan": vulkan is not None,
            "subgroup_size": limits.subgroup_size,
            "matrix_shapes": limits.matrix_shapes,
        }
        paths = "backends/glsl/words.glsl.jinja", "backends/glsl/instructions.glsl.jinja"
        self._words = Vocabulary(*paths, **self._settings)

    def source(self, kernel: KernelText) -> str:
        words = self._words.definitions(kernel.code)
        text = template("backends/glsl/kernel.glsl.jinja").render(
            self._settings, kernel=kernel, words=words, uses_subgroups="subgroup" in words
        )
        return tidy(text)
