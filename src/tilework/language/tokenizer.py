"""Text to token ids, and ids to text in whole characters."""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tilework.core.errors import InputError

if TYPE_CHECKING:
    from tilework.language.chat import ChatTemplate

#: SentencePiece's sign for a space.
SPACE = "\u2581"

_BYTE = re.compile("<0x([0-9A-Fa-f]{2})>")
# Byte-level vocabularies spell a printable byte as itself, and the others from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_OF = {chr(x): x for x in _PRINTABLE} | {chr(256 + i): x for i, x in enumerate(_OTHERS)}


@dataclass(frozen=True)
class Tokenizer:
    #: The ids of a text, with none added.
    split: Callable[[str], list[int]]
    #: A token's bytes. A special one has none.
    spell: Callable[[int], bytes]
    #: The ids that a text starts with, and those at which an answer ends.
    first: tuple[int, ...]
    ends: frozenset[int]
    #: Whether `split` puts a space before the text.
    adds_space: bool
    template: "ChatTemplate | None"

    def encode(self, text: str, is_chat: bool = False) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode: {error}") from None
        ids = self.split(text)
        # Most templates write the first token themselves.
        has_first = is_chat and tuple(ids[: len(self.first)]) == self.first
        return ids if has_first else [*self.first, *ids]

    def pieces(self, ids: Iterable[int], starts_text: bool) -> Iterator[str]:
        """For each id, the characters that it completes. An unfinished one comes last."""
        characters = codecs.getincrementaldecoder("utf-8")("replace")
        is_first = starts_text and self.adds_space
        for spelled in map(self.spell, ids):
            yield characters.decode(spelled.removeprefix(b" ") if is_first else spelled)
            is_first = is_first and not spelled
        yield characters.decode(b"", final=True)


def chat_template(source: str, variables: dict[str, str]) -> "ChatTemplate | None":
    """Jinja is imported only here, so that a start's other work need not wait for it."""
    from tilework.language.chat import ChatTemplate

    return ChatTemplate(source, variables) if source else None


def byte_level_bytes(token: str) -> bytes:
    return b"".join(bytes([BYTE_OF[x]]) if x in BYTE_OF else x.encode() for x in token)


def sentencepiece_bytes(token: str) -> bytes:
    byte = _BYTE.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.replace(SPACE, " ").encode()
