"""The shared kernel language in OpenCL C 1.2."""

import re
from collections.abc import Collection

from tilework.core.capabilities import MAX_BUFFERS, Capabilities
from tilework.core.kernel import Chain, KernelText
from tilework.core.templates import Vocabulary, template, tidy

#: Starts an instruction that the compiler takes only in its own intermediate code.
HIDDEN = "//specific "
#: Stands for a directive that the compiler takes only there, too.
TWO_GROUPS = "//two groups"
#: The parameter that stands for all the integer arguments of a kernel that has too many.
ARGUMENT_TABLE = "argument_table"
#: The extension that marks NVIDIA's driver.
NVIDIA = "cl_nv_device_attribute_query"
#: Appears in a source whose built-in functions may be declared only from OpenCL C 2.0 on.
NEWER_LANGUAGE = "__opencl_c_"
_DOT_EXTENSIONS = ("cl_khr_integer_dot_product", "cl_arm_integer_dot_product_int8")
_SHUFFLES, _HALVES = "cl_khr_subgroup_shuffle", "cl_khr_fp16"
_ATOMICS = "cl_khr_global_int32_base_atomics"
_LOCAL_ARRAY = re.compile(r"GROUP_SHARED ((\w+) (\w+)\[.*;)")
_MACRO = re.compile(r"#define (\w+)")
#: A link's words before its arguments: its kernel, its tickets' span, and its buffers' places.
LINK_HEAD = 3 + 2 * MAX_BUFFERS
# With their buffers, the links must fit the 4 KiB that NVIDIA allows a kernel's parameters.
_MOST_LINKS, _LINKS_BYTES = 16, 3456


def links_in_launch(most_arguments: int) -> int:
    return min(_LINKS_BYTES // (4 * (LINK_HEAD + most_arguments)), _MOST_LINKS)


def subgroup_size(extensions: Collection[str]) -> int:
    """Of a GPU. Most compilers choose one for each kernel, but none that shuffles has under 8."""
    return 32 if NVIDIA in extensions else 8 if _SHUFFLES in extensions else 0


def extensions_for(features: Collection[str]) -> frozenset[str]:
    """Those that Khronos has defined for some features."""
    known = {"dot": _DOT_EXTENSIONS[0], "shuffle": _SHUFFLES, "half": _HALVES}
    return frozenset([_ATOMICS, *(known[x] for x in features if x in known)])


class OpenCLDialect:
    def __init__(
        self,
        capabilities: Capabilities,
        extensions: frozenset[str],
        instructions: frozenset[str] = frozenset(),
        parameter_bytes: int = 1024,
        compares_nans: bool = True,
    ) -> None:
        """`instructions`: a CPU's sets that the code may use, though the compiler does not say so.

        The other defaults are what the full profile guarantees, and the embedded one does not.
        """
        # The embedded profile may lack atomic functions.
        has_atomics = _ATOMICS in extensions
        self._settings = {"capabilities": capabilities, "has_atomics": has_atomics}
        # The buffers, their offsets and the status take the room of two vectors of eight integers.
        self._most_arguments = (parameter_bytes // 32 - 2) * 8
        self.guaranteed = frozenset({"accurate_math", "ordered_sums", "set_lane"})
        if compares_nans:
            self.guaranteed |= {"nan_tests"}
        if capabilities.has_simd_compiler and capabilities.int64:
            self.guaranteed |= {"dot", "fixed_products", "read_ahead", "unaligned"}
        # A CPU is quicker to finish whole vectors in a second launch.
        if not capabilities.has_simd_compiler:
            self.guaranteed |= {"store8", "store16"}
        # Another maker's assembly may crash a compiler, so it is not even tried there.
        self.optional: tuple[str, ...] = ()
        if NVIDIA in extensions:
            self.optional = ("dot", "matrix", "warpgroup", "half", "chain")
            extensions -= {*_DOT_EXTENSIONS, _SHUFFLES, _HALVES}
        elif capabilities.has_simd_compiler:
            self.optional = ("exact_division", *["mixed_dot"] * ("avx512_vnni" in instructions))
        elif not extensions.isdisjoint(_DOT_EXTENSIONS):
            self.optional = ("dot",)
        if _HALVES in extensions and capabilities.half_rate > 1:
            self.optional += ("half",)
        if capabilities.subgroup_size:
            self.optional += ("shuffle",)
        if "cl_khr_fp64" in extensions and capabilities.int64:
            self.optional += ("double",)
        self._words = Vocabulary(
            "backends/opencl/words.cl.jinja",
            "backends/opencl/doubles.cl.jinja",
            "backends/opencl/instructions.cl.jinja",
            "backends/opencl/processors.cl.jinja",
            "backends/opencl/warpgroups.cl.jinja",
            extensions=extensions,
            hidden=HIDDEN,
            two_groups=TWO_GROUPS,
            targets_avx="avx2" in instructions,
            in_pairs=capabilities.has_simd_compiler,
            has_long=capabilities.int64,
        )

    def source(self, kernel: KernelText) -> str:
        words = self._words.definitions(kernel.code)
        frame = template("backends/opencl/kernel.cl.jinja")
        # An image takes the room of a pointer.
        has_room = len(kernel.arguments) + 2 * len(kernel.images) <= self._most_arguments
        table = "" if has_room else ARGUMENT_TABLE
        return tidy(frame.render(self._settings, kernel=kernel, words=words, table=table))

    def chain_source(self, chain: Chain) -> str:
        source = template("backends/opencl/chain.cl.jinja").render(
            self._settings,
            chain=chain,
            links=links_in_launch(chain.most_arguments),
            buffers=MAX_BUFFERS,
            local_arrays=_LOCAL_ARRAY.findall,
            macros_in=_MACRO.findall,
        )
        return tidy(f"{self._words.definitions(source)}\n\n{source}")
