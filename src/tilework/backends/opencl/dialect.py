"""The shared kernel language in OpenCL C 1.2."""

from tilework.core.capabilities import Capabilities
from tilework.core.kernel import KernelText
from tilework.core.templates import Vocabulary, template, tidy

#: Starts an instruction that the compiler takes only in its own intermediate code.
HIDDEN = "//specific "
_DOT_EXTENSIONS = ("cl_khr_integer_dot_product", "cl_arm_integer_dot_product_int8")


class OpenCLDialect:
    guaranteed = frozenset({"accurate_math", "set_lane"})

    def __init__(self, capabilities: Capabilities, extensions: frozenset[str]) -> None:
        self._capabilities = capabilities
        # Another maker's assembly may crash a compiler, so it is not even tried there.
        self.optional: tuple[str, ...] = ()
        if "cl_nv_device_attribute_query" in extensions:
            self.optional = ("dot", "matrix", "warpgroup")
        elif not extensions.isdisjoint(_DOT_EXTENSIONS):
            self.optional = ("dot",)
        self._words = Vocabulary(
            "backends/opencl/words.cl.jinja",
            "backends/opencl/instructions.cl.jinja",
            "backends/opencl/warpgroups.cl.jinja",
            extensions=extensions,
            hidden=HIDDEN,
        )

    def source(self, kernel: KernelText) -> str:
        words = self._words.definitions(kernel.functions + kernel.local_memory + kernel.body)
        frame = template("backends/opencl/kernel.cl.jinja")
        return tidy(frame.render(kernel=kernel, words=words, capabilities=self._capabilities))
