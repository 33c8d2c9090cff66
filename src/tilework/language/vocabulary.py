"""The tokenizer of a GGUF file, which gives the ids that llama.cpp gives."""

import heapq
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tilework.core.errors import ModelError, UnsupportedError
from tilework.importers.gguf import GGUFFile
from tilework.importers.gguf.tables import TokenType
from tilework.language.merges import Merges, Split
from tilework.language.tokenizer import (
    SPACE,
    Tokenizer,
    byte_level_bytes,
    chat_template,
    sentencepiece_bytes,
)

_KEY = "tokenizer.ggml"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_LLAMA3 = _WORDS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_QWEN2 = _WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
# To llama.cpp, a letter outside ASCII is of both cases.
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"(?:(?![a-z])\p{L})", r"(?:(?![A-Z])\p{L})"
_TEKKEN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES
)
#: Files often leave these out of their list of ends.
_ENDS = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>")


class _Words(NamedTuple):
    """How a text is cut before any merge: by each pattern in turn."""

    patterns: tuple[str, ...]
    #: A word in the vocabulary is then taken whole, and texts get a first token by default.
    is_like_llama3: bool = False


PRE_TOKENIZERS = {
    "default": _Words((r"[\p{P}\$\+<=>\^~\|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]")),
    "gpt-2": _Words((_GPT2,)),
    "tekken": _Words((_TEKKEN,), True),
    **dict.fromkeys(["llama-bpe", "llama3", "llama-v3", "falcon3"], _Words((_LLAMA3,), True)),
    **dict.fromkeys(["smaug-bpe", "dbrx"], _Words((_LLAMA3,))),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], _Words((_QWEN2,))),
    **dict.fromkeys(["smollm", "starcoder", "refact"], _Words((r"\p{N}", _GPT2))),
}


def read_tokenizer(file: GGUFFile) -> Tokenizer | None:
    """A file may have no vocabulary."""
    model = file.get(f"{_KEY}.model", str, "none")
    if model in ("none", "no_vocab"):
        return None
    if model not in ("gpt2", "llama"):
        raise UnsupportedError(f"the tokenizer {model[:80]!r}")
    tokens, table = file.get(f"{_KEY}.tokens", list), file.tensors.get("token_embd.weight")
    if table and len(tokens) > (most := table.shape[0]):
        raise ModelError(f"{file.name} has {len(tokens)} tokens, but embeddings for {most}")
    ids = dict(zip(tokens, range(len(tokens)), strict=True))
    kinds = _for_each(file, "token_type", len(tokens), TokenType.NORMAL)
    # SentencePiece numbers its first tokens in one way.
    usual = {"unknown": 0, "bos": 1, "eos": 2} if model == "llama" else {}
    roles = {
        role: file.get(f"{_KEY}.{role}_token_id", int, usual.get(role, -1))
        for role in ("unknown", "bos", "eos", "eot", "eom")
    }
    roles = {role: number for role, number in roles.items() if 0 <= number < len(tokens)}
    ends = [ids[token] for token in _ENDS if token in ids]
    kinds[ends] = TokenType.CONTROL
    ends += [roles[role] for role in ("eos", "eot", "eom") if role in roles]
    adds_space = model == "llama" and file.get(f"{_KEY}.add_space_prefix", bool, True)
    if model == "llama":
        scores = _for_each(file, "scores", len(tokens), 0).tolist()
        by_scores = partial(_by_scores, ids, scores, roles.get("unknown"), adds_space)
        split_for: Callable[[str], Split] = lambda _: by_scores  # noqa: E731
        adds_first, plain = True, sentencepiece_bytes
    else:
        name = file.get(f"{_KEY}.pre", str, "default")
        if (words := PRE_TOKENIZERS.get(name)) is None:
            raise UnsupportedError(f"the pre-tokenizer {name[:80]!r}")
        split_for = _merges(file, ids, words).for_text
        adds_first, plain = words.is_like_llama3, byte_level_bytes
    adds_first = file.get(f"{_KEY}.add_bos_token", bool, adds_first)
    if adds_first and "bos" not in roles:
        raise ModelError(f"{file.name} asks for a first token, and names none in its vocabulary")

    def spell(number: int) -> bytes:
        kind = kinds[number] if number < len(tokens) else TokenType.UNUSED
        if kind == TokenType.USER_DEFINED:
            return tokens[number].encode()
        return plain(tokens[number]) if kind in (TokenType.NORMAL, TokenType.BYTE) else b""

    is_whole = np.isin(kinds, [TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN])
    whole = [(tokens[i], i) for i in np.flatnonzero(is_whole).tolist() if tokens[i]]
    whole.sort(key=lambda pair: -len(pair[0].encode()))
    source = file.get("tokenizer.chat_template", str, "")
    names = {f"{role}_token": tokens[roles[role]] for role in ("bos", "eos") if role in roles}
    first = (roles["bos"],) if adds_first else ()
    split = partial(_around, whole, split_for)
    return Tokenizer(split, spell, first, frozenset(ends), adds_space, chat_template(source, names))


def _for_each(file: GGUFFile, key: str, count: int, default: int) -> Any:
    numbers = file.get(f"{_KEY}.{key}", np.ndarray, np.full(count, default))
    if len(numbers) != count:
        raise ModelError(f"{_KEY}.{key} has {len(numbers)} entries for {count} tokens")
    return numbers.copy()


def _around(
    whole: Sequence[tuple[str, int]], split_for: Callable[[str], Split], text: str
) -> list[int]:
    """Finds the tokens that are never cut, longest first, and splits the text between them."""
    parts: list[str | int] = [text]
    for token, number in whole:
        if token in text:
            parts = [
                found
                for part in parts
                for found in ([part] if isinstance(part, int) else _cut(part, token, number))
            ]
    split = split_for(text)
    return [i for x in parts if x != "" for i in ([x] if isinstance(x, int) else split(x))]


def _cut(text: str, token: str, number: int) -> list[str | int]:
    parts: list[str | int] = [x for part in text.split(token) for x in (number, part)]
    return parts[1:]


def _merges(file: GGUFFile, ids: dict[str, int], words: _Words) -> Merges:
    pairs = file.get(f"{_KEY}.merges", list)
    try:
        return Merges(ids, pairs, words.patterns, words.is_like_llama3)
    except ModelError as error:
        raise ModelError(f"the vocabulary of {file.name} is damaged: {error}") from None


def _by_scores(
    ids: dict[str, int], scores: Sequence[float], unknown: int | None, adds_space: bool, text: str
) -> list[int]:
    """SentencePiece joins the neighbours that make the best token, and of equals the leftmost.

    No list of merges can say that, and tokens for runs of spaces often have one score.
    """
    parts = list(SPACE * adds_space + text.replace(" ", SPACE))
    before, after = list(range(-1, len(parts))), list(range(1, len(parts) + 1))
    pairs: list[tuple[float, int, str]] = []

    def consider(left: int) -> None:
        has_both = left >= 0 and after[left] < len(parts)
        if has_both and (joined := parts[left] + parts[after[left]]) in ids:
            heapq.heappush(pairs, (-scores[ids[joined]], left, joined))

    for left in range(len(parts)):
        consider(left)
    while pairs:
        _, left, joined = heapq.heappop(pairs)
        right = after[left]
        if parts[left] and right < len(parts) and parts[left] + parts[right] == joined:
            parts[left], parts[right] = joined, ""
            after[left], before[after[right]] = after[right], left
            consider(before[left])
            consider(left)
    spelled = ([x] if x in ids else [f"<0x{y:02X}>" for y in x.encode()] for x in parts if x)
    found = (ids.get(token, unknown) for tokens in spelled for token in tokens)
    return [number for number in found if number is not None]
