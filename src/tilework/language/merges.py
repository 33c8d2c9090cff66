"""Byte-level BPE, by the `tokenizers` package."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import tokenizers

from tilework.core.errors import ModelError
from tilework.core.threads import Job
from tilework.language.tokenizer import BYTE_OF

Split = Callable[[str], list[int]]

_LETTERS = {byte: letter for letter, byte in BYTE_OF.items()}
# Compiling a whole vocabulary takes about as long as searching it for so many bytes of text. Each
# search has a fixed cost too.
_SEARCHED_BYTES, _LEAST_BYTES = 4096, 256


class Merges:
    """Compiling them all would hold up a start, so the first short texts get just their own."""

    def __init__(
        self, ids: dict[str, int], pairs: list[str], patterns: Sequence[str], takes_words: bool
    ) -> None:
        """`patterns` cut a text in turn. If it `takes_words`, a piece that is a token stays one."""
        self._ids, self._pairs = ids, pairs
        self._joined = [pair.replace(" ", "", 1) for pair in pairs]
        if not all(map(ids.__contains__, self._joined)):
            raise ModelError("a merge gives a token that it lacks")
        self._compile = partial(_compiled, patterns, takes_words)
        self._whole, self._bytes_left = Job(partial(self._compile, ids, pairs)), _SEARCHED_BYTES

    def for_text(self, text: str) -> Split:
        """It serves for any part of the text."""
        data = text.encode()
        self._bytes_left -= max(len(data), _LEAST_BYTES)
        if self._bytes_left < 0:
            return self._whole.result()
        letters = data.decode("latin-1").translate(_LETTERS)
        ids = {token: self._ids[token] for token in filter(letters.__contains__, self._ids)}
        return self._compile(ids, list(compress(self._pairs, map(ids.__contains__, self._joined))))


def _compiled(
    patterns: Sequence[str], takes_words: bool, ids: dict[str, int], pairs: list[str]
) -> Split:
    model = {"type": "BPE", "vocab": ids, "merges": pairs, "ignore_merges": takes_words}
    cuts: list[Any] = [
        {"type": "Split", "pattern": {"Regex": x}, "behavior": "Isolated", "invert": False}
        for x in patterns
    ]
    cuts.append({"type": "ByteLevel", "add_prefix_space": False, "use_regex": False})
    settings = {"model": model, "pre_tokenizer": {"type": "Sequence", "pretokenizers": cuts}}
    try:
        compiled = tokenizers.Tokenizer.from_str(
            json.dumps({"version": "1.0", **settings})
        ).compile()
    except (TypeError, ValueError) as error:
        raise ModelError(f"the vocabulary is damaged: {error}") from None
    return lambda text: compiled.encode(text).ids
