"""`tilework kernels`."""

import os
from pathlib import Path

from tilework.api.targets import default_kernels
from tilework.backends import targets
from tilework.cli.job import Job
from tilework.cli.output import note, show
from tilework.cli.writing import Destination
from tilework.core.errors import InputError

_SUFFIX = ".comp"


def write_kernels(
    job: Job, sample: Path | None, target: str, backend: str, folder: Path, force: bool
) -> None:
    """A file's name follows from its text, so no earlier kernel is ever in the way."""
    targets.target(target, backend)
    if os.path.lexists(folder) and not folder.is_dir():
        raise InputError(f"--output {folder} is not a folder")
    kernels = default_kernels(job.file, target, backend, str(job.precision), job.sample(sample))
    folder.mkdir(parents=True, exist_ok=True)
    texts = {folder / f"{name}{_SUFFIX}": text.encode() for name, text in kernels.items()}
    missing = [
        Destination("--output", path, force, "that kernel", lambda _: False)
        for path, text in texts.items()
        if not (path.is_file() and path.read_bytes() == text)
    ]
    for destination in missing:
        destination.check_spares([*job.files, sample])
        destination.check_free()
    for destination in missing:
        with destination.opened() as file:
            file.write(texts[destination.path])
    show(f"{len(texts)} kernel{'s' * (len(texts) != 1)} for {target} on {backend} in {folder}")
    if others := len(set(folder.glob(f"*{_SUFFIX}")) - set(texts)):
        note(f"The folder's other {_SUFFIX} files, {others} in all, were left as they were.")
