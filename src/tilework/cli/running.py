"""`tilework run`."""

import json
import os
import zipfile
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from tilework.cli.job import Job, holds_arrays
from tilework.cli.labels import Finding, findings, parse_labels
from tilework.cli.output import check_spares, complain, show
from tilework.cli.photos import is_photo
from tilework.core.errors import InputError
from tilework.core.spec import Spec
from tilework.core.types import Array

Arrays = Mapping[str, Array]

_DECODING_THREADS = 8
_LISTED_VALUES = 16


def run_files(
    job: Job,
    inputs: Sequence[Path],
    label_file: Path | None,
    top: int,
    output: Path | None,
    as_json: bool,
) -> int:
    """A file that cannot be used is reported, the others still run, and the status is 1."""
    paths = [path for given in inputs for path in _files_in(given)]
    check_spares("--output", output, [job.path, label_file, *paths])
    given_labels = parse_labels(label_file.read_bytes(), str(label_file)) if label_file else None
    specs = job.model.outputs
    labels = job.metadata.labels if given_labels is None else given_labels
    if not all(map(holds_arrays, paths)):
        job.photo_reader  # noqa: B018 - an option that suits no photo is reported once
    status, archive = 0, None
    with ExitStack() as stack:
        for position, (path, pending) in enumerate(_read_ahead(job.read, paths)):
            try:
                raw = job.model.run(pending.result())
            except (InputError, OSError) as error:
                complain(error if isinstance(error, OSError) else f"{path}: {error}")
                status = 1
                continue
            real = {name: _real(array, specs[name]) for name, array in raw.items()}
            best = findings(real, labels, top)
            if best is None and given_labels is not None:
                raise InputError("--labels needs a model that gives class scores or detections")
            (_show_json if as_json else _show_text)(path, raw, real, best)
            if output:
                # Opened late, so that a run with no result leaves an earlier file as it was.
                archive = archive or stack.enter_context(_new_archive(output, paths))
                _save(archive, raw, f"{position}/" if len(paths) > 1 else "")
    return status


def _files_in(path: Path) -> list[Path]:
    """A folder stands for its photos, or for its arrays if it has no photo."""
    if not path.is_dir():
        path.stat()  # A missing file is named before any work is done.
        return [path]
    files = sorted(f for f in path.iterdir() if f.is_file() and not f.name.startswith("."))
    if chosen := list(filter(is_photo, files)) or list(filter(holds_arrays, files)):
        return chosen
    raise InputError(f"the folder {path} has no photos or arrays")


def _read_ahead(
    read: Callable[[Path], Arrays], paths: Sequence[Path]
) -> Iterator[tuple[Path, Future[Arrays]]]:
    """Decodes a few files while the device works, and no more, so that memory stays constant."""
    count = min(os.cpu_count() or 1, _DECODING_THREADS)
    ahead: deque[tuple[Path, Future[Arrays]]] = deque()
    with ThreadPoolExecutor(count) as threads:
        for path in paths:
            ahead.append((path, threads.submit(read, path)))
            if len(ahead) > 2 * count:
                yield ahead.popleft()
        yield from ahead


def _real(array: Array, spec: Spec) -> Array:
    if spec.quant is None:
        return array
    scale, zero_point = spec.quant.arrays(array.ndim)
    return (array.astype(np.float64) - zero_point) * scale


def _show_text(path: Path, raw: Arrays, real: Arrays, best: list[Finding] | None) -> None:
    show(path)
    if best is None:
        for name, array in real.items():
            show(f"  {name}  {Spec(array.shape, raw[name].dtype)}  {_summary(array)}")
        return
    for row, group in groupby(best, lambda finding: finding.get("row")):
        if row is not None:
            show(f"  row {row}")
        for finding in group:
            box = f"  {_summary(np.array(finding['box']))}" if "box" in finding else ""
            show(f"  {finding['score']:8.4f}  {finding['index']:4}  {finding['label']}{box}")


def _summary(array: Array) -> str:
    if array.size <= _LISTED_VALUES:
        return "[" + ", ".join(f"{value:.4g}" for value in array.ravel().tolist()) + "]"
    return f"min {array.min():.4g}, mean {array.mean(dtype=float):.4g}, max {array.max():.4g}"


def _show_json(path: Path, raw: Arrays, real: Arrays, best: list[Finding] | None) -> None:
    outputs = {
        name: {"shape": array.shape, "dtype": array.dtype.name}
        | ({"values": real[name].tolist()} if array.size <= _LISTED_VALUES else {})
        for name, array in raw.items()
    }
    record: dict[str, Any] = {"input": str(path), "top": best, "outputs": outputs}
    # JSON has no NaN or infinity, so they become null.
    print(json.dumps(json.loads(json.dumps(record), parse_constant=lambda _: None)))


def _new_archive(path: Path, inputs: Sequence[Path]) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(path, "w")
    if len(inputs) > 1:
        _save(archive, {"inputs": np.array([str(name) for name in inputs])}, "")
    return archive


def _save(archive: zipfile.ZipFile, arrays: Arrays, prefix: str) -> None:
    for name, array in arrays.items():
        with archive.open(f"{prefix}{name}.npy", "w", force_zip64=True) as member:
            np.save(member, array)
