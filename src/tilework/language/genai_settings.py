"""The files of text in a folder from ONNX Runtime GenAI's model builder."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from tilework.core.errors import INCONSISTENCIES, Error, ModelError

T = TypeVar("T")


def with_settings(part: Callable[[Path, Any], T], folder: Path) -> T:
    try:
        return part(folder, read_with(json_of, folder / "genai_config.json")["model"])
    except Error:
        raise
    except OSError as error:
        raise ModelError(f"cannot read {folder}: {error.strerror or error}") from None
    except (*INCONSISTENCIES, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ModelError(f"the settings in {folder} are damaged: {cause}") from None


def json_of(path: Path) -> Any:
    return json.loads(path.read_text("utf-8"))


def read_with(read: Callable[[Path], T], path: Path) -> T:
    """Its errors name the file."""
    if not path.is_file():
        raise ModelError(f"{path.parent} has no {path.name}, as ONNX Runtime GenAI's folders do")
    try:
        return read(path)
    except OSError as error:
        # The `tokenizers` package words its own.
        cause = f"cannot read {path}: {error.strerror}" if error.strerror else str(error)
        raise ModelError(cause) from None
    except ValueError as error:
        raise ModelError(f"{path} is damaged: {error}") from None
