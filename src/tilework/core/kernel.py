"""A kernel as the back ends see it, and the dialect that turns it into source."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol


class Watch(NamedTuple):
    """The floats that a kernel writes."""

    bits: int
    #: They end before the buffer does. The argument `watched_count` says where.
    is_padded: bool


class Image(NamedTuple):
    """A view of one of a kernel's buffers, which serves its reads of one width."""

    #: The buffer's position, and the 32-bit words in a texel: 1, 2 or 4.
    buffer: int
    words: int
    max_texels: int

    def reach(self, nbytes: int) -> int:
        """The bytes that it shows of a region, which may be much longer than the tensor in it."""
        return min(nbytes, 4 * self.words * self.max_texels)


@dataclass(frozen=True)
class KernelText:
    """A kernel in the language that the dialects share."""

    name: str
    #: The last one is written. The others are only read, but for `updates`.
    buffers: tuple[str, ...]
    #: The names of its 32-bit integer arguments.
    arguments: tuple[str, ...]
    group_size: int
    #: Helper functions, then declarations of local memory, then the statements of the kernel.
    functions: str
    local_memory: str
    body: str
    #: Each buffer with each width, in 32-bit words, in which the body reads or writes it.
    accesses: tuple[tuple[str, int], ...] = ()
    local_bytes: int = 0
    #: Whether it adds one to the first word of the device's status as it ends.
    counts: bool = False
    #: Set if it makes the second word nonzero on writing a float that is infinite or NaN.
    watch: Watch | None = None
    #: The position of a write counts `written_bytes`, whatever its width. It needs "unaligned".
    writes_unaligned: bool = False
    #: Below 4, a write stores so many low bytes of a word, and its position counts such elements.
    written_bytes: int = 4
    #: These accesses go through the texture cache. They need `Capabilities.max_texels`.
    images: tuple[Image, ...] = ()
    #: The watch extends to `sum_bits`, the bits of a float that the body defines.
    watches_sums: bool = False
    #: Buffers that it also writes, each in a width no less than that of its reads. It reads none of
    #: the words that it writes, and no other launch of its plan binds these.
    updates: tuple[tuple[str, int], ...] = ()

    @property
    def code(self) -> str:
        """All three parts, apart enough that no two words run together."""
        return "\n".join((self.functions, self.local_memory, self.body))

    def widths(self, buffer: str) -> list[int]:
        """The sizes, in 32-bit words, of the accesses to a buffer.

        `x_read4(i)` is the i-th group of four words of `x`, and `y_write(i, word)` sets one.
        """
        return [width for name, width in self.accesses if name == buffer]

    def image(self, buffer: str, width: int) -> str:
        """The name of the image that serves an access, if one does."""
        wanted = self.buffers.index(buffer), width
        return next((f"image_{i}" for i, x in enumerate(self.images) if x[:2] == wanted), "")


class Chain(NamedTuple):
    """Kernels in one program, so that their launches can follow each other within one launch."""

    kernels: tuple[KernelText, ...]
    #: The helper functions of them all, each once.
    functions: str

    @property
    def group_size(self) -> int:
        return max(kernel.group_size for kernel in self.kernels)

    @property
    def most_arguments(self) -> int:
        return max(1, *(len(kernel.arguments) for kernel in self.kernels))


class Dialect(Protocol):
    """The spellings of one driver's language."""

    #: Features that the language guarantees, and those that must be tried on each device.
    guaranteed: frozenset[str]
    optional: tuple[str, ...]

    def __hash__(self) -> int: ...

    def source(self, kernel: KernelText) -> str:
        """The complete program, ready for the driver's compiler."""


class ChainingDialect(Dialect, Protocol):
    """That of a device with the feature "chain"."""

    def chain_source(self, chain: Chain) -> str: ...


@dataclass(frozen=True)
class KernelSource:
    """A complete program and what a back end must know to launch it.

    Kernels are one-dimensional. A back end folds a long grid into rows of at most
    `MAX_GRID_GROUPS` groups, so it may launch a few groups more than were asked for; the kernel
    ignores those.
    """

    name: str
    text: str
    group_size: int
    images: tuple[Image, ...] = ()
    #: If it is a chain's: the number of its kernels, and the most arguments that one has.
    kernels: int = 1
    most_arguments: int = 0


class LinkSource(NamedTuple):
    """One of a chain's kernels, by its position."""

    chain: KernelSource
    position: int
