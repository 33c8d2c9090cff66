"""`tilework run`."""

import json
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from tilework.cli.findings import Finding, Findings, Wanted
from tilework.cli.job import Job, holds_arrays
from tilework.cli.labels import parse_labels
from tilework.cli.output import complain, show
from tilework.cli.photos import Placement, image_size, is_photo
from tilework.cli.saving import PICTURES, Arrays, saving
from tilework.core.errors import InputError
from tilework.core.spec import Spec
from tilework.core.types import Array

Read = tuple[Arrays, Placement | None]

_DECODING_THREADS = 8
_LISTED_VALUES = 16
_OWN_SIZE = "; the model was given the photo's own size, and --shape sets another"


def run_files(
    job: Job,
    inputs: Sequence[Path],
    label_file: Path | None,
    wanted: Wanted,
    output: Path | None,
    force: bool,
    as_json: bool,
) -> int:
    """A file that cannot be used is reported, the others still run, and the status is 1."""
    paths = [path for given in inputs for path in _files_in(given)]
    labels = parse_labels(label_file.read_bytes(), str(label_file)) if label_file else None
    specs, options = job.model.outputs, job.photo_options
    are_drawn = output is not None and output.suffix.lower() in PICTURES
    findings, status = Findings(job.metadata, labels, wanted, are_drawn), 0
    with saving(output, force, job, paths, label_file) if output else nullcontext() as save:
        if not all(map(holds_arrays, paths)):
            job.photo_reader  # noqa: B018 - an option that suits no photo is reported once
        elif options.bgr or options.mean is not None or options.std is not None:
            raise InputError("--mean, --std and --bgr are for photos; an array is taken as it is")
        for position, (path, pending) in enumerate(_read_ahead(job.read, paths)):
            job.model.reset()  # Each input stands alone.
            placement = None
            try:
                arrays, placement = pending.result()
                raw = job.model.run(arrays)
            except (InputError, OSError) as error:
                hint = _OWN_SIZE if placement and job.photo_reader.keeps_size else ""
                complain(error if isinstance(error, OSError) else f"{path}: {error}{hint}")
                status = 1
                continue
            real = {name: _real(array, specs[name]) for name, array in raw.items()}
            size = image_size(arrays.values())
            best = findings.best(_first(real, arrays[job.photo_input]) if placement else real, size)
            for finding in best or ():
                if placement and "box" in finding:
                    finding["pixels"] = placement.pixels(finding["box"])
            if save:
                save(position, raw, real, best, size)
            (_show_json if as_json else _show_text)(path, raw, real, best)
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
    read: Callable[[Path], Read], paths: Sequence[Path]
) -> Iterator[tuple[Path, Future[Read]]]:
    """Decodes a few files while the device works, and no more, so that memory stays constant."""
    count = min(os.cpu_count() or 1, _DECODING_THREADS)
    ahead: deque[tuple[Path, Future[Read]]] = deque()
    with ThreadPoolExecutor(count) as threads:
        for path in paths:
            ahead.append((path, threads.submit(read, path)))
            if len(ahead) > 2 * count:
                yield ahead.popleft()
        yield from ahead


def _first(outputs: Arrays, photos: Array) -> Arrays:
    """A model with a fixed batch is given the same photo throughout it."""
    batch = photos.shape[:-3]
    return {name: x[:1] if batch and x.shape[:1] == batch else x for name, x in outputs.items()}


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
    if not best:
        show("  nothing found")
    for row, group in groupby(best, lambda finding: finding.get("row")):
        if row is not None:
            show(f"  row {row}")
        for finding in group:
            box = f"  {_summary(np.array(finding['box']))}" if "box" in finding else ""
            if "pixels" in finding:
                box = f"  {[round(side) for side in finding['pixels']]}"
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
