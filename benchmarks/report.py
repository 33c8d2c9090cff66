"""Writes the results into the docs, as tables between their markers and as a chart."""

import json
import re
from collections import defaultdict
from html import escape
from pathlib import Path

RESULTS = Path(__file__).with_name("results.json")
PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
PAGES = (
    PAGE,
    *map(
        PAGE.with_name,
        ("memory.md", "architectures.md", "mobile.md", "starting.md", "vulkan.md", "language.md"),
    ),
    *map(PAGE.with_name, ("coming-from-onnx-runtime.md", "operators.md")),
)
CHARTED = ("fp32", "fp16", "int8", "encoder", "gemm", "gles", "cpu-models", "cpu-minilm")
#: The headings of parts whose cases read "operator, shape", and are too many for a row each.
RANGED = {
    "reductions": "GPU, OpenCL",
    "vulkan-reductions": "GPU, Vulkan",
    "gles-reductions": "GPU, GLES",
    "cpu-reductions": "CPU",
}

_SECTION = re.compile(r"(<!-- results: ([\w -]+) -->\n).*?(<!-- end -->)", re.DOTALL)
_MACHINES = re.compile(r"(?<=<!-- machines -->\n).*?(?=<!-- end -->)", re.DOTALL)
_UNTUNED_TARGET = 0.7
_LEFT, _UNIT, _LINE = 300, 160, 20


def page(text, results):
    """A part that has not been measured is left out."""

    def filled(match):
        parts = {name: results[name] for name in match[2].split() if name in results}
        rows = [row for part in parts.values() for row in part["rows"]]
        if not rows:
            return f"{match[1]}`run.py {match[2]}` measures this.\n{match[3]}"
        first = next(iter(parts))
        holds_defaults = first.removeprefix("vulkan-") in CHARTED
        table = _ranges(parts) if first in RANGED else _table(rows, holds_defaults)
        return match[1] + table + _commands(parts) + match[3]

    return _MACHINES.sub(lambda _: _machines(results), _SECTION.sub(filled, text))


def _table(rows, holds_defaults):
    extras = list(dict.fromkeys(name for row in rows for name in row["extra"] or {}))
    # What all the rows share stands once, in a heading.
    peers, units = ({row[key] for row in rows} for key in ("peer", "unit"))
    ours = "Tilework" if len(units) > 1 else f"Tilework, {min(units)}"
    headings = [ours, "Peer" if len(peers) > 1 else min(peers), "Ratio", "Target", *extras]
    lines = [["Case", *map(_heading, headings)]]
    for row in rows:
        target, extra = row["target"], row["extra"] or {}
        unit, peer = f" {row['unit']}" * (len(units) > 1), f"{row['peer']}: " * (len(peers) > 1)
        figures = (f"{_figure(row['ours'])}{unit}", f"{peer}{_figure(row['theirs'])}")
        verdict = (f"{row['ratio']:.2f}", f"{target:.2g}{_missed(row)}" if target else "")
        cells = {name: f"{value:.4g}" for name, value in extra.items()}
        if holds_defaults and "untuned" in extra and _untuned_share(row) < _UNTUNED_TARGET:
            cells["untuned"] += ", **missed**"
        lines.append([row["case"], *figures, *verdict, *(cells.get(x, "") for x in extras)])
    return _markdown(lines)


def _figure(number):
    return f"{number:,.0f}" if number >= 10_000 else f"{number:.4g}"


def _heading(text):
    return text.capitalize() if text.islower() else text


def _ranges(parts):
    """For each operator and part, the lowest and the highest ratio among its shapes."""
    operators = defaultdict(lambda: defaultdict(list))
    for name, part in parts.items():
        for row in sorted(part["rows"], key=lambda row: row["ratio"]):
            operators[row["case"].partition(",")[0]][name].append(row)

    def cell(rows):
        return f"{rows[0]['ratio']:.2f} to {rows[-1]['ratio']:.2f}{_missed(rows[0])}"

    lines = [[x, *(cell(by[n]) if by[n] else "" for n in parts)] for x, by in operators.items()]
    return _markdown([["Ratios", *map(RANGED.get, parts)], *sorted(lines)])


def _missed(row):
    return ", **missed**" if row["target"] and row["ratio"] < row["target"] else ""


def _markdown(lines):
    head, *body = (f"| {' | '.join(line)} |\n" for line in lines)
    return "".join([head, "|---" * len(lines[0]) + "|\n", *body])


def _untuned_share(row):
    """Of the tuned speed. A row holds times or rates."""
    share = row["ours"] / row["extra"]["untuned"]
    return share if row["unit"] == "ms" else 1 / share


def _commands(parts):
    names = defaultdict(list)
    for name, part in parts.items():
        names[part["environment"]["device"]].append(name)
    return "".join(f"\nFrom `run.py {' '.join(x)}`, on {device}.\n" for device, x in names.items())


def _machines(results):
    versions = defaultdict(dict)
    for machine in (x["environment"] for x in results.values() if x["environment"]["cores"]):
        key = machine["device"], str(machine["cores"]), machine["driver"].replace(" |", ",")
        versions[key] |= dict.fromkeys(map(" ".join, machine["versions"].items()))
    lines = [[*key, ", ".join(packages)] for key, packages in versions.items()]
    return _markdown([["Device", "Host cores", "Driver", "Packages"], *lines])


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
    for path in PAGES:
        path.write_text(page(path.read_text(), found))
    PAGE.with_suffix(".svg").write_text(chart(found))
