"""Has each device examined, and writes what came back."""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from tilework.backends.discovery import BACKENDS, BROKEN
from tilework.backends.families import family_of
from tilework.cli.output import note, show
from tilework.cli.report import checks
from tilework.cli.report.networks import networks
from tilework.cli.report.page import Section, is_report, page
from tilework.cli.writing import Destination
from tilework.core.errors import DeviceError

#: For one device, after which it is taken to hang.
_MOST_SECONDS = 180
_LEFT_OUT = "A software renderer is slow and tells nothing about the GPU, so it was left out."
_LAST_LINES = 2


def write_report(path: Path, force: bool, wanted: str | None) -> int:
    destination = Destination("--output", path, force, "a report", is_report)
    destination.check_spares([])
    destination.check_suffix("Markdown", ".md")
    destination.check_free()
    # An empty cache shows the defaults and a first start, and leaves the user's as it is.
    with tempfile.TemporaryDirectory(prefix="tilework-", ignore_cleanup_errors=True) as cache:
        wanted = wanted or os.environ.get("TILEWORK_DEVICE")
        sections = [_chosen(cache, wanted)] if wanted else _all(cache)
    baselines = {x.name: checks.least_seconds(partial(x.plain, x.x)) for x in networks()}
    with destination.opened() as file:
        file.write(page(sections, baselines).encode())
    # Standard output may be the page itself.
    tell = show if path.is_file() else note
    for section in sections:
        tell(f"{section.title}: {section.verdict}")
    tell(f"Wrote {path}. Nothing was sent.")
    if not any(section.device for section in sections):
        raise DeviceError("no usable device was found; the page says why")
    return int(any(section.has_failed for section in sections))


def _all(cache: str) -> list[Section]:
    listings = [_asked(cache, "list", backend) for backend in BACKENDS]
    devices = [device for listing in listings for device in listing.found]
    has_gpu = any(device["kind"] == "gpu" for device in devices)
    sections = [
        Section(x["id"], device=x, problem=_LEFT_OUT)
        if has_gpu and family_of(x["name"]).kind == "cpu"
        else _examined(cache, x["id"])
        for x in devices
    ]
    return sections + [x for x in listings if x.problem or x.failures]


def _chosen(cache: str, wanted: str) -> Section:
    """A name that matches nothing is the user's mistake, and worth no page."""
    section = _examined(cache, wanted)
    for failure in section.failures:
        if "no device matches" in failure and BROKEN not in failure:
            raise DeviceError(failure.partition(": ")[2])
    return section


def _examined(cache: str, device: str) -> Section:
    note(f"Testing {device}")
    return _asked(cache, "examine", device)


def _asked(cache: str, task: str, argument: str) -> Section:
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "TILEWORK_CACHE_DIR": cache}
    command = [sys.executable, "-P", "-m", checks.__name__, task, argument]
    try:
        done = subprocess.run(
            command, env=os.environ | variables, capture_output=True, timeout=_MOST_SECONDS
        )
        replies, ending = done.stdout, None
        if done.returncode:
            said = done.stderr.decode(errors="replace").strip().splitlines()[-_LAST_LINES:]
            ending = " ".join([f"The process crashed, with the status {done.returncode}.", *said])
    except subprocess.TimeoutExpired as error:
        replies, ending = error.output or b"", f"It was stopped after {_MOST_SECONDS} seconds."
    section = Section(argument)
    # What follows the last line's end was cut short.
    for line in replies.split(b"\n")[:-1]:
        section.add(*json.loads(line))
    if ending:
        section.add("failure", ending)
    return section
