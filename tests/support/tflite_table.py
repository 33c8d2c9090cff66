"""The table of operators in docs/tflite.md. Run this file to rewrite it from the importer."""

import re
from itertools import groupby
from pathlib import Path

from tilework.importers.tflite import registry

PAGE = Path(__file__).resolve().parents[2] / "docs" / "tflite.md"

_TABLE = re.compile(r"^\| Family \|.*?\n(?!\|)", re.MULTILINE | re.DOTALL)
_GROUPS = {"any": registry.ANY, "real": registry.REAL, "numbers": registry.NUMBERS}


def _types(types):
    for name, group in _GROUPS.items():
        if set(group) <= set(types):
            return ", ".join([f"*{name}*", *(kind for kind in types if kind not in group)])
    return ", ".join(types)


def table():
    entries = sorted(
        (found.build.__module__.rpartition(".")[2], _types(found.types), name)
        for name, found in registry.OPERATORS.items()
    )
    rows = ["| Family | Operators | Input types |", "|---|---|---|"]
    for (family, types), group in groupby(entries, lambda entry: entry[:2]):
        names = ", ".join(f"`{name}`" for *_, name in group)
        rows.append(f"| {family.capitalize()} | {names} | {types} |")
    return "\n".join(rows) + "\n"


def refreshed():
    page, count = _TABLE.subn(table(), PAGE.read_text(encoding="utf-8"))
    assert count == 1
    return page


if __name__ == "__main__":
    PAGE.write_text(refreshed(), encoding="utf-8")
