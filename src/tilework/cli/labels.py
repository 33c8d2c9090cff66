"""Label files, and which of a model's classes each line names."""

import ast
import codecs
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tilework.core.errors import InputError

#: Names by class. A class may have none.
Names = dict[int, str]

_MAX_LITERAL = 1 << 20
_NUMBERED = re.compile(r"([0-9]{1,9})(\s*[:,;]\s*|\s+)(\S.*)")
_BACKGROUND = re.compile(r"[\W_]*(back ?ground|unlabell?ed|dummy|n/a|)[\W_]*", re.IGNORECASE)


def parse_labels(content: bytes, name: str) -> list[str]:
    """A label on each line, or a list or a dictionary. Blank lines count, except at the end."""
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{name} is not UTF-8 text; save it as UTF-8") from None
    listed = literal(text.strip()) if text.lstrip().startswith(("[", "{")) else None
    if not isinstance(listed, list | dict):
        return [line.strip() for line in text.rstrip().splitlines()]
    listed = listed.get("id2label", listed) if isinstance(listed, dict) else listed
    if isinstance(listed, list) and all(isinstance(label, str) for label in listed):
        return listed
    if isinstance(listed, dict) and all(isinstance(label, str) for label in listed.values()):
        lines = [f"{number}: {label}" for number, label in listed.items()]
        if _numbered(lines):
            return lines
    raise InputError(f"{name} has neither a list of labels nor a label for each class's number")


def literal(text: Any) -> Any:
    """What JSON or a literal of Python says; `None` if it is neither."""
    if not isinstance(text, str):
        return text
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text[:_MAX_LITERAL])
    return None


def names_for(lines: Sequence[str], classes: int | None) -> Names:
    """Raises unless the lines fit that many classes. For an unknown count they must be numbered."""
    numbered = _numbered(lines)
    if classes is None:
        if not numbered:
            raise InputError(
                "the model does not say how many classes it has, so the labels cannot be checked; "
                "start each line with its class's number, as in '17 cat'"
            )
        return numbered
    readings = [numbered, dict(enumerate(lines))]
    if len(lines) == classes and all(x.startswith(f"{n} ") for n, x in enumerate(lines, 1)):
        readings.reverse()  # The numbers may be part of the names, as in "1 star".
    for names in filter(None, readings):
        if max(names) == classes - 1:
            return names
        # Many lists count from 1, or start with a background class that the model leaves out.
        if max(names) == classes and _BACKGROUND.fullmatch(names.get(0, "")):
            return {number - 1: name for number, name in names.items() if number}
    count = f"{len(numbered)} labels, numbered up to {max(numbered)}" if numbered else ""
    off_by_one = not numbered and abs(classes - len(lines)) == 1
    hint = "; one of them may start with a background class or a heading" if off_by_one else ""
    raise InputError(
        f"there are {count or f'{len(lines)} labels'}, but the model has {classes} classes{hint}"
    )


def without_gaps(lines: Sequence[str], classes: int | None) -> Sequence[str]:
    """COCO's 80 classes are often listed with placeholders for the numbers that it never used."""
    named = [line for line in lines if not _BACKGROUND.fullmatch(line)]
    has_gaps = any(map(_BACKGROUND.fullmatch, lines[2:]))
    return named if has_gaps and classes == len(named) < len(lines) - 1 else lines


def check_no_background(lines: Sequence[str], classes: int | None) -> None:
    """The detection operator leaves the background out of its classes."""
    if len(lines) == classes and lines[0] and _BACKGROUND.fullmatch(lines[0]):
        raise InputError(
            f"the first label is {lines[0]!r}, but a detector's {classes} classes "
            "leave out the background, so each name would be off by one; add the missing label, "
            "or start each line with its class's number, as in '17 cat'"
        )


def _numbered(lines: Sequence[str]) -> Names:
    """Empty unless each line that is not blank starts with a number of its own."""
    matches = [_NUMBERED.fullmatch(line) for line in lines if line]
    names = {int(match[1]): match[3] for match in matches if match}
    return names if len(names) == len(matches) else {}
