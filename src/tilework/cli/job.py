"""A model as the command line names it, with the ways to feed it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from tilework.api.making import load
from tilework.api.model import Model
from tilework.cli.companions import COMPANIONS, companion
from tilework.cli.inputs import ARRAY_SUFFIXES, made_up, read_arrays, with_shapes
from tilework.cli.metadata import Metadata, read_metadata
from tilework.cli.normalisation import ZERO_TO_ONE
from tilework.cli.photos import PhotoOptions, PhotoReader, Placement
from tilework.core.errors import InputError
from tilework.core.spec import Spec
from tilework.core.types import Array
from tilework.importers import ModelFile


@dataclass
class Job:
    path: Path
    device: str | None
    precision: str
    shapes: Sequence[str]
    photo_options: PhotoOptions = field(default_factory=lambda: PhotoOptions(fallback=ZERO_TO_ONE))

    @cached_property
    def file(self) -> ModelFile:
        """The model and its metadata share one copy."""
        return ModelFile.read(self.path)

    @cached_property
    def model(self) -> Model:
        return load(self.file, device=self.device, precision=self.precision)

    @cached_property
    def specs(self) -> dict[str, Spec]:
        return with_shapes(self.model.inputs, list(self.shapes))

    @cached_property
    def metadata(self) -> Metadata:
        return read_metadata(self.file.data)

    @property
    def files(self) -> list[Path]:
        """The model's own file, and those that hold its weights."""
        return [self.path, *(self.path.parent / name for name in self.metadata.external_files)]

    @property
    def is_bgr(self) -> bool:
        return self.photo_options.bgr or self.metadata.is_bgr

    @cached_property
    def photo_input(self) -> str:
        """The only input, apart from those that describe a photo."""
        names = [name for name in self.specs if name not in COMPANIONS] or list(self.specs)
        if len(names) != 1:
            raise InputError(
                f"the model has the inputs {list(self.specs)}; give them in a .npz file"
            )
        return names[0]

    @cached_property
    def photo_reader(self) -> PhotoReader:
        return PhotoReader(self.specs[self.photo_input], self.photo_options, self.metadata)

    def read(self, path: Path) -> tuple[dict[str, Array], Placement | None]:
        """The inputs that a file holds, and for a photo, where they lie in it."""
        if holds_arrays(path):
            return read_arrays(path, self.specs), None
        array, placement = self.photo_reader.read(path)
        arrays, size = {self.photo_input: array}, self.photo_reader.size_of(array)
        others = {x: companion(x, spec, size) for x, spec in self.specs.items() if x not in arrays}
        return arrays | others, placement

    def sample(self, path: Path | None) -> dict[str, Array]:
        """The inputs that a file holds, or made-up ones."""
        if path is None:
            return made_up(self.specs)
        try:
            return self.read(path)[0]
        except InputError as error:
            raise InputError(f"{path}: {error}") from None


def holds_arrays(path: Path) -> bool:
    return path.suffix.lower() in ARRAY_SUFFIXES
