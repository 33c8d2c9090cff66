"""The shared kernel language in OpenCL C 1.2."""

from tilework.core.capabilities import Capabilities
from tilework.core.kernel import KernelText
from tilework.core.templates import Vocabulary, template, tidy

#: Starts an instruction that the compiler takes only in its own intermediate code.
HIDDEN = "//specific "
_DOT_EXTENSIONS = ("cl_khr_integer_dot_product", "cl_arm_integer_dot_product_int8")


class OpenCLDialect:
    def __init__(
        self, capabilities: Capabilities, extensions: frozenset[str], targets_avx: bool = False
    ) -> None:
        """`targets_avx`: the code is for AVX2 or more, though the compiler does not say so."""
        self._capabilities = capabilities
        self.guaranteed = frozenset({"accurate_math", "set_lane"})
        if capabilities.serial_groups and capabilities.int64:
            self.guaranteed |= {"dot", "fixed_products"}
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
            targets_avx=targets_avx,
            in_pairs=capabilities.serial_groups,
        )

    def source(self, kernel: KernelText) -> str:
        words = self._words.definitions(kernel.functions + kernel.local_memory + kernel.body)
        frame = template("backends/opencl/kernel.cl.jinja")
        return tidy(frame.render(kernel=kernel, words=words, capabilities=self._capabilities))
