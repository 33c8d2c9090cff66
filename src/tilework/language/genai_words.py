"""The tokenizer in a folder from ONNX Runtime GenAI's model builder."""

from pathlib import Path
from typing import Any

import tokenizers

from tilework.core.errors import UnsupportedError
from tilework.language.genai_settings import json_of, read_with
from tilework.language.tokenizer import (
    Tokenizer,
    byte_level_bytes,
    chat_template,
    sentencepiece_bytes,
)


def read_tokenizer(folder: Path, config: Any) -> Tokenizer:
    tokenizer = read_with(
        lambda x: tokenizers.Tokenizer.from_file(str(x)), folder / "tokenizer.json"
    )
    compiled = tokenizer.compile()
    added = compiled.added_tokens
    decoding = tokenizer.decoder.__getstate__() if tokenizer.decoder else b""
    is_byte_level = b'"ByteLevel"' in decoding
    if not (is_byte_level or b'"ByteFallback"' in decoding or b'"Metaspace"' in decoding):
        raise UnsupportedError("a tokenizer that is neither byte-level nor SentencePiece's")
    plain = byte_level_bytes if is_byte_level else sentencepiece_bytes

    def spell(number: int) -> bytes:
        if token := added.get(number):
            return b"" if token.special else token.content.encode()
        return plain(compiled.id_to_token(number) or "")

    def split(text: str) -> list[int]:
        return compiled.encode(text, add_special_tokens=False, padding=None, truncation=None).ids

    marked = compiled.encode("a", padding=None, truncation=None).ids
    first = () if marked[:1] == split("a")[:1] else (marked[0],)
    end = config["eos_token_id"]
    ends = frozenset(end if isinstance(end, list) else [end])
    adds_space = b"".join(map(spell, split("a"))) == b" a"
    return Tokenizer(split, spell, first, ends, adds_space, chat_template(*_template(folder)))


def _template(folder: Path) -> tuple[str, dict[str, str]]:
    path, own = folder / "tokenizer_config.json", folder / "chat_template.jinja"
    settings = read_with(json_of, path) if path.exists() else {}
    source = settings.get("chat_template")
    if own.exists():
        source = read_with(lambda x: x.read_text("utf-8"), own)
    if isinstance(source, list):
        source = {x["name"]: x["template"] for x in source}.get("default")
    tokens = {name: settings.get(name) or "" for name in ("bos_token", "eos_token")}
    names = {name: x["content"] if isinstance(x, dict) else x for name, x in tokens.items()}
    return str(source or ""), names
