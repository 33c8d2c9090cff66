"""A point in the attention family's space."""

from typing import NamedTuple

from tilework.kernels.attention.matrix import WARP

#: A work-item multiplies its queries by this many keys, or channels of the values, at once.
QUAD = 4


class AttentionChoice(NamedTuple):
    """A sub-group takes `vectors` of `lanes` queries. It shares out keys, then result channels."""

    lanes: int
    #: The work-items of a sub-group.
    members: int
    group_size: int
    vectors: int = 1
    #: Quads of keys that each member scores before the sub-group weighs their values.
    rounds: int = 1
    #: Lanes are the channels of one query, as suits a decoder. A GPU's group takes that query:
    #: its members each have `vectors` of channels, and each line of them `rounds` keys at a time.
    by_channels: bool = False
    #: Matrix units multiply. The members share one query, and the group shares keys and values.
    cooperative: bool = False
    #: The matrix units of warps multiply, and each takes `vectors` tiles of 16 queries.
    matrix: bool = False
    #: Parts of the keys that go to different groups.
    splits: int = 1

    @property
    def template(self) -> str:
        if self.cooperative or self.matrix:
            return "matrix" if self.matrix else "cooperative"
        if self.by_channels:
            return "channels" if self.group_size == 1 else "decoding"
        return "attention"

    @property
    def queries(self) -> int:
        if self.matrix:
            return self.group_size // WARP * 16 * self.vectors
        if self.cooperative:
            return self.group_size // self.members
        return 1 if self.by_channels else self.lanes * self.vectors

    @property
    def block(self) -> int:
        """The keys whose scores are in local memory at once."""
        return QUAD * self.rounds * self.members

    @property
    def pitch(self) -> int:
        """Vectors in a line of local memory."""
        return self.group_size // self.members * self.vectors
