"""Jinja templates, and vocabularies that define only the words a kernel uses."""

import functools
import re
from collections.abc import Iterator
from typing import Any

import jinja2
from jinja2.bccache import Bucket
from jinja2.runtime import Macro

from tilework.core.cache import open_cache

_WORD = re.compile(r"\b([A-Za-z_]+?)(2|3|4|6|8|12|16|)\b")
_TEXTS_KEPT = 128
_SYNTAX: dict[str, Any] = {
    "trim_blocks": True,
    "lstrip_blocks": True,
}


class _Compiled(jinja2.BytecodeCache):
    """Compiling the templates takes longer than generating a model's kernels from them."""

    def load_bytecode(self, bucket: Bucket) -> None:
        # The bucket itself drops code from another Python, or from another text.
        bucket.bytecode_from_string(open_cache().template(self._name(bucket)) or b"")

    def dump_bytecode(self, bucket: Bucket) -> None:
        open_cache().store_template(self._name(bucket), bucket.bytecode_to_string())

    def _name(self, bucket: Bucket) -> str:
        return f"{bucket.key} {jinja2.__version__} {_SYNTAX}"


@functools.cache
def _environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("tilework", "."),
        undefined=jinja2.StrictUndefined,
        auto_reload=False,
        bytecode_cache=_Compiled(),
        **_SYNTAX,
    )


def template(path: str) -> jinja2.Template:
    """The template at a path inside the package."""
    return _environment().get_template(path)


class Vocabulary:
    """Template files in which each macro defines a word, for a vector width that it is given.

    The word `sigmoid4` is defined by `sigmoid(n="4")`, and `sigmoid` by `sigmoid(n="")`.
    """

    def __init__(self, *paths: str, **settings: object) -> None:
        self._macros = {
            name: macro
            for path in paths
            for name, macro in vars(template(path).make_module(settings)).items()
            if isinstance(macro, Macro)
        }
        self._definitions: dict[tuple[str, str], str] = {}
        # A new input shape generates the same kernels again.
        self.definitions = functools.lru_cache(_TEXTS_KEPT)(self._definitions_for)

    def _definitions_for(self, text: str) -> str:
        """Defines every word that `text` needs, each after the words that it needs itself."""
        return "\n".join(self._define(text, set()))

    def _define(self, text: str, seen: set[tuple[str, str]]) -> Iterator[str]:
        for word in dict.fromkeys(_WORD.findall(text)):
            if word[0] in self._macros and word not in seen:
                seen.add(word)
                if word not in self._definitions:
                    self._definitions[word] = str(self._macros[word[0]](word[1])).strip()
                if self._definitions[word]:
                    yield from self._define(self._definitions[word], seen)
                    yield self._definitions[word]


def tidy(source: str) -> str:
    """Indents by braces and drops repeated blank lines."""
    lines, depth = [], 0
    for line in map(str.strip, source.splitlines()):
        if line:
            lines.append("    " * (depth - line.startswith("}")) + line)
            depth += line.count("{") - line.count("}")
        elif lines and lines[-1] and depth == 0:
            lines.append("")
    return "\n".join(lines) + "\n"
