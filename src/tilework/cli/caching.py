"""`tilework cache`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from tilework.cli.output import scaled, show, show_table
from tilework.core.cache import is_cache, open_cache

if TYPE_CHECKING:
    from tilework.cli.job import Job


def describe() -> None:
    cache = open_cache()
    show(cache.path)
    rows = [(x.identity or "any", *x[1:3], scaled(x.nbytes, "B")) for x in cache.holdings()]
    if rows:
        show_table(["device", "kind", ">entries", ">size"], rows)
    else:
        show("The cache is empty.")


def clear() -> None:
    cache = open_cache()
    cache.clear()
    show(f"Cleared {cache.path}")


def export(path: Path, jobs: list[Job], force: bool) -> None:
    """Running each model once shows which entries it needs, and makes those that are missing."""
    from tilework.cli.writing import Destination

    destination = Destination("the export", path, force, "an export", is_cache)
    destination.check_spares([file for job in jobs for file in job.files])
    destination.check_suffix("a cache (name the export first)", ".sqlite")
    destination.check_free()
    for job in jobs:
        with job.model:
            job.model.run(job.sample(None))
    destination.check_free()
    cache = open_cache()
    count = cache.export(path, cache.used if jobs else None)
    show(f"Exported {count} entries, {scaled(path.stat().st_size, 'B')}, to {path}")


def merge(path: Path) -> None:
    path.stat()  # Names a missing file as missing.
    cache = open_cache()
    show(f"Imported {cache.merge(path)} entries into {cache.path}")
