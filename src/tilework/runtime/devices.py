"""Choosing a device, the reference device included."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from tilework.backends.device import Device
from tilework.core.errors import DeviceError
from tilework.core.threads import Job, Jobs, in_background


class ReferenceDevice(Device):
    """The NumPy implementation. It is never listed, and never chosen unless named."""

    id = backend = "reference"
    name = "NumPy reference"
    kind = "cpu"

    def finish(self) -> None:
        """Nothing is ever queued."""


REFERENCE = ReferenceDevice()


def select_device(wanted: Device | str | None = None) -> Device:
    """A device by id, back end, kind or part of its name; else `TILEWORK_DEVICE`, else the best."""
    wanted = _or_from_environment(wanted)
    if isinstance(wanted, Device):
        return wanted
    if not isinstance(wanted, str | None):
        raise DeviceError(f"device must be a Device or a string, not {wanted!r}")
    if wanted == REFERENCE.id:
        return REFERENCE
    from tilework.backends.discovery import find_device

    return find_device(wanted)


def select_replaying(wanted: Device | str | None = None) -> Device:
    """As `select_device`, for hundreds of tiny launches. Left to choose, it prefers a recording."""
    wanted = _or_from_environment(wanted)
    if wanted is not None and wanted != "gpu":
        return select_device(wanted)
    from tilework.backends.discovery import find_replaying

    return find_replaying("gpu" if wanted else None)


def _or_from_environment(wanted: Device | str | None) -> Device | str | None:
    return (os.environ.get("TILEWORK_DEVICE") or None) if wanted is None else wanted


def begin_selecting(wanted: Device | str | None, jobs: Jobs) -> Job[Device]:
    """`select_replaying` in the background. Two threads that imported would slow each other."""
    named = _or_from_environment(wanted)
    if isinstance(named, str | None) and named != REFERENCE.id:
        from tilework.backends.discovery import import_for

        import_for(named or "")
    return jobs.begin(partial(select_replaying, wanted))


@contextmanager
def warming_up(wanted: Device | str | None) -> Iterator[None]:
    """Opens a device while the block runs. Its faults are left for its first use to find."""
    job = Job(lambda: None)
    with suppress(DeviceError):
        job = Job(select_device(wanted).warm_up)
    try:
        in_background(job.attempt)
        yield
    finally:
        job.attempt()
