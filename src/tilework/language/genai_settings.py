"""The files of text in a folder from ONNX Runtime GenAI's model builder."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from tilework.core.errors import INCONSISTENCIES, Error, ModelError

T = TypeVar("T")


def with_settings(part: Callable[[Path, Any], T], folder: Path) -> T:
    try:
        return part(folder, json.loads(text_of(folder / "genai_config.json"))["model"])
    except Error:
        raise
    except OSError as error:
        raise ModelError(f"cannot read {folder}: {error.strerror or error}") from None
    except (*INCONSISTENCIES, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ModelError(f"the settings in {folder} are damaged: {cause}") from None


def required(path: Path) -> Path:
    if not path.is_file():
        raise ModelError(f"{path.parent} has no {path.name}, as ONNX Runtime GenAI's folders do")
    return path


def text_of(path: Path) -> str:
    try:
        return required(path).read_text("utf-8")
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
