"""The report as Markdown, with nothing in it that names its user or could act as markup."""

import getpass
import os
import platform
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tilework.backends.discovery import BROKEN
from tilework.cli.output import printable
from tilework.cli.report.checks import TOLERANCES
from tilework.cli.writing import MARK

_HEAD = f"# Tilework report\n\n<!-- {MARK} -->\n"
_PATH = re.compile(r"(?<![\w.])(?:[A-Za-z]:[\\/]|\\\\|~?/)[^\s'\"]+")
_LONGEST_TEXT = 600
_COLUMNS = ("Network", "Type", "Result", "Error", "First call, s", "Call, ms", "NumPy, ms", "Ratio")
_LEGEND = f"""
The networks have seeded random weights, and the kernels are untuned. An error is
`norm(got - want) / norm(want)` against the NumPy reference. It may be {TOLERANCES["fp32"]:g} in
fp32 and {TOLERANCES["fp16"]:g} in fp16, and int8 must give the same bits. A call goes from a host
array to a host array. Its time is the least of several, and the first includes compiling. NumPy
runs the same network in float32 on the CPU. A ratio above 1 means that the device is faster.
"""


@dataclass
class Section:
    """What one process found out about a device, or about a back end."""

    asked: str
    found: list[dict[str, str]] = field(default_factory=list)
    problem: str = ""
    device: dict[str, str] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)
    checks: list[dict[str, Any]] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def add(self, kind: str, content: Any) -> None:
        if kind == "start":
            self.checks.append(content | {"failure": "It did not finish."})
        elif kind == "outcome":
            self.checks[-1] |= {"failure": None} | content
        elif kind in ("found", "failure"):
            getattr(self, "found" if kind == "found" else "failures").append(content)
        else:
            setattr(self, kind, content)

    @property
    def title(self) -> str:
        return "{id}, {name} ({kind})".format(**self.device) if self.device else self.asked

    @property
    def has_failed(self) -> bool:
        failed = any(check["failure"] for check in self.checks)
        return failed or bool(self.failures) or BROKEN in self.problem

    @property
    def verdict(self) -> str:
        return "FAILED" if self.has_failed else "passed" if self.checks else "not tested"


def is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_HEAD)) == _HEAD.encode()


def page(sections: Sequence[Section], baselines: Mapping[str, float]) -> str:
    """`baselines` are NumPy's seconds for each network."""
    system = f"{platform.system()} {platform.release()}, {platform.machine()}"
    machine = {
        "System": _plain(system),
        "CPU": f"{_plain(_processor())}, {os.cpu_count()} threads",
        "Python": platform.python_version(),
        **{name: version(name) for name in ("Tilework", "NumPy", "PyOpenCL", "PyOpenGL")},
    }
    parts = [
        _HEAD,
        _table(("Device", "Result"), [(_plain(x.title), x.verdict) for x in sections]),
        _table(("Machine", ""), list(machine.items())),
        _LEGEND,
        *(part for section in sections for part in _section(section, baselines)),
    ]
    return "\n\n".join(part.strip() for part in parts) + "\n"


def _section(section: Section, baselines: Mapping[str, float]) -> Iterator[str]:
    yield f"## {_plain(section.title)}"
    if section.facts:
        # The family's name is Tilework's own, and must survive a user of the same name.
        facts = [(k, x if k == "family" else _plain(x)) for k, x in section.facts.items()]
        yield _table(("Property", "Value"), facts)
    if section.checks:
        yield _table(_COLUMNS, [_row(x, baselines[x["network"]]) for x in section.checks])
    failed = (x for x in section.checks if x["failure"])
    notes = [f"{x['network']}, {x['precision']}: {_plain(x['failure'])}" for x in failed]
    if notes := notes + [_plain(x) for x in (*section.failures, section.problem) if x]:
        yield "\n".join(f"- {note}" for note in notes)


def _row(check: Mapping[str, Any], baseline: float) -> Sequence[str]:
    start = check["network"], check["precision"], "FAILED" if check["failure"] else "passed"
    if "seconds" not in check:
        return (*start, *[""] * (len(_COLUMNS) - len(start)))
    seconds = check["seconds"]
    times = f"{check['first']:.2f}", f"{seconds * 1e3:.3f}", f"{baseline * 1e3:.3f}"
    return (*start, f"{check['error']:.2g}", *times, f"{baseline / seconds:.3g}")


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _plain(text: object) -> str:
    """A driver's text. Its errors may quote paths, and Linux's release a host."""
    line = " ".join(str(text).split())
    # These may have spaces in them.
    for folder in (os.path.expanduser("~"), tempfile.gettempdir()):  # noqa: PTH111 - never raises
        line = line.replace(folder, "/~") if len(folder) > 1 else line
    line = _PATH.sub("(path)", line)
    for name in _private_names():
        line = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "(name)", line)
    return re.sub(r"[\\`*_\[\]<>|&#~$@]", r"\\\g<0>", printable(line[:_LONGEST_TEXT]))


def _private_names() -> list[str]:
    names = [platform.node(), platform.node().partition(".")[0]]
    # A container's user may have no name.
    with suppress(KeyError, OSError, ImportError):
        names.append(getpass.getuser())
    return [name for name in names if name]


def _processor() -> str:
    with suppress(OSError):
        description = Path("/proc/cpuinfo").read_text("ascii", "replace")
        if found := re.search(r"^model name\s*: (.+)", description, re.I | re.M):
            return found[1]
    return platform.processor() or platform.machine()
