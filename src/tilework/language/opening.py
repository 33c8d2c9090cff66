"""Begins to read a model's two halves.

Compiling a tokenizer and hashing the weights need no GIL, while imports need nothing else. So each
begins in the background as soon as its own modules are there, and the caller imports the rest.
"""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tilework.core.errors import ModelError, UnsupportedError
from tilework.core.threads import Job, Jobs

if TYPE_CHECKING:
    from tilework.language.network import Network
    from tilework.language.tokenizer import Tokenizer

    Halves = tuple[Job[Network], Job[Tokenizer | None]]


def begin_reading(path: Path, precision: str, jobs: Jobs) -> Halves:
    """A tokenizer that is read in Python is left for the caller to begin, after its imports."""
    try:
        if path.is_dir():
            return _folder(path, jobs)
        if path.exists() and not path.is_file():
            raise ModelError(f"{path} is neither a file nor a folder")
        return _file(path, precision, jobs)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    except ModuleNotFoundError as error:
        if error.name not in ("gguf", "tokenizers"):
            raise
        raise UnsupportedError(
            f"language models need the package {error.name}: pip install 'tilework[language]'"
        ) from None


def _folder(folder: Path, jobs: Jobs) -> Halves:
    from tilework.language.genai_settings import with_settings
    from tilework.language.genai_words import read_tokenizer

    words: Job[Tokenizer | None] = jobs.begin(partial(with_settings, read_tokenizer, folder))
    from tilework.language.genai_folder import read_network

    return jobs.begin(partial(with_settings, read_network, folder)), words


def _file(path: Path, precision: str, jobs: Jobs) -> Halves:
    from tilework.importers.gguf import GGUFFile
    from tilework.language.gguf_file import read_network
    from tilework.language.vocabulary import read_tokenizer

    file = GGUFFile(path)
    return jobs.begin(partial(read_network, file, precision)), Job(partial(read_tokenizer, file))
