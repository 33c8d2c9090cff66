"""Writes the results into docs/performance.md, as tables between its markers and as a chart."""

import json
import re
from html import escape
from pathlib import Path

RESULTS = Path(__file__).with_name("results.json")
PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
CHARTED = ("fp32", "fp16", "int8", "encoder", "gemm", "gles", "cpu-models", "cpu-minilm")

_SECTION = re.compile(r"(<!-- results: ([\w -]+) -->\n).*?(<!-- end -->)", re.DOTALL)
_UNTUNED_TARGET = 0.7
_LEFT, _UNIT, _LINE = 300, 160, 20


def page(text, results):
    def filled(match):
        names = match[2].split()
        parts = [results[name] for name in names]
        table = _table([row for part in parts for row in part["rows"]], names[0] in CHARTED)
        return match[1] + table + _machines(parts) + match[3]

    return _SECTION.sub(filled, text)


def _table(rows, holds_defaults):
    extras = list(dict.fromkeys(name for row in rows for name in row["extra"] or {}))
    lines = [
        ["Case", "Tilework", "Peer", "Ratio", "Target", *(x[0].upper() + x[1:] for x in extras)]
    ]
    lines.append(["---"] * len(lines[0]))
    for row in rows:
        target, extra = row["target"], row["extra"] or {}
        missed = ", **missed**" if target and row["ratio"] < target else ""
        figures = (f"{row['ours']:.4g} {row['unit']}", f"{row['peer']}: {row['theirs']:.4g}")
        verdict = (f"{row['ratio']:.2f}", f"{target:.2g}{missed}" if target else "")
        cells = {name: f"{value:.4g}" for name, value in extra.items()}
        if holds_defaults and "untuned" in extra and _untuned_share(row) < _UNTUNED_TARGET:
            cells["untuned"] += ", **missed**"
        lines.append([row["case"], *figures, *verdict, *(cells.get(x, "") for x in extras)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _untuned_share(row):
    """Of the tuned speed. A row holds times or rates."""
    share = row["ours"] / row["extra"]["untuned"]
    return share if row["unit"] == "ms" else 1 / share


def _machines(parts):
    def described(machine):
        versions = ", ".join(f"{name} {number}" for name, number in machine["versions"].items())
        driver = machine["driver"].replace(" |", ",")
        return f"\n{machine['device']}, {machine['cores']} host cores; {driver}; {versions}.\n"

    return "".join(dict.fromkeys(described(part["environment"]) for part in parts))


def chart(results):
    """A bar for each ratio, with a tick at its target."""
    rows = [(part, row) for part in CHARTED for row in results.get(part, {"rows": []})["rows"]]
    height = _LINE * (len(rows) + 2)
    width = _LEFT + _UNIT * max(row["ratio"] for _, row in rows) + 50
    marks = [f'<rect width="{width:.0f}" height="{height}" fill="white"/>']
    for number, (part, row) in enumerate(rows):
        where = "CPU" if part.startswith("cpu") else "GLES" if part == "gles" else "OpenCL"
        y, length, tick = (
            _LINE * (number + 1.5),
            _UNIT * row["ratio"],
            _LEFT + _UNIT * row["target"],
        )
        label = escape(f"{where}: {row['case']}")
        colour = "#3b7dbd" if row["ratio"] >= row["target"] else "#d08a2e"
        marks += [
            f'<text x="{_LEFT - 8}" y="{y + 11}" text-anchor="end">{label}</text>',
            f'<rect x="{_LEFT}" y="{y}" width="{length:.0f}" height="14" fill="{colour}"/>',
            f'<rect x="{tick:.0f}" y="{y - 1}" width="2" height="16"/>',
            f'<text x="{max(_LEFT + length, tick) + 8:.0f}" y="{y + 11}">{row["ratio"]:.2f}</text>',
        ]
    marks.append(
        f'<text x="{_LEFT}" y="16">Speed over the peer\'s. The ticks are the targets.</text>'
    )
    frame = f'width="{width:.0f}" height="{height}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *marks, "</svg>\n"])


if __name__ == "__main__":
    found = json.loads(RESULTS.read_text())
    PAGE.write_text(page(PAGE.read_text(), found))
    PAGE.with_suffix(".svg").write_text(chart(found))
