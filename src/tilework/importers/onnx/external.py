"""Weights that lie in files beside the model. All are read at load, and none is mapped."""

import hashlib
from pathlib import Path

from onnx import TensorProto

from tilework.core.errors import ModelError
from tilework.graph.value import LARGE_BYTES


class ExternalData:
    """What has been read for the model whose own file is at `model`."""

    def __init__(self, model: Path | None) -> None:
        self._model = model
        self._parts: list[bytes] = []

    def read(self, tensor: TensorProto, size: int, *, is_kept: bool) -> bytes:
        """Bytes that the model keeps as they are can wait to be hashed, which a load is spared."""
        raw = _read(tensor, size, self._model)
        self._parts.append(raw if is_kept and size >= LARGE_BYTES else hashlib.sha256(raw).digest())
        return raw

    def digest(self) -> bytes:
        digest = hashlib.sha256()
        for part in self._parts:
            digest.update(part)
        return digest.digest()


def _read(tensor: TensorProto, size: int, model: Path | None) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    if model is None:
        raise ModelError(f"the weights are in {location!r}: load the model by its path")
    offset = int(entries.get("offset", 0))
    try:
        path = (model.parent / location).resolve()
        # In Hugging Face's cache a model and its data are both links, into one other folder.
        inside = (
            path.is_relative_to(model.parent.resolve()) or path.parent == model.resolve().parent
        )
        if Path(location).is_absolute() or not inside:
            raise ModelError(f"the external data {location!r} are outside the model's folder")
        if not path.is_file():
            raise ModelError(f"the external data {location!r} are missing")
        if (
            int(entries.get("length", size)) != size
            or not 0 <= offset <= path.stat().st_size - size
        ):
            raise ModelError(f"the external data {location!r} do not fill {tensor.name!r}")
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(size)
    except (OSError, RuntimeError) as error:
        raise ModelError(f"cannot read the external data {location!r}: {error}") from None
