"""The format's tables, from the `gguf` package."""

import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any


def _alone(name: str) -> ModuleType:
    """The package's own import brings its writer and YAML, and takes four times as long."""
    package = find_spec("gguf")
    spec: Any = package and PathFinder.find_spec(name, package.submodule_search_locations or [])
    if not spec:
        raise ModuleNotFoundError(f"No module named {name!r}", name="gguf")
    # Under its own name, a later import of the package would not make it an attribute.
    module = sys.modules[f"{name}_alone"] = ModuleType(f"{name}_alone")
    exec(spec.loader.get_code(name), vars(module))
    return module


if TYPE_CHECKING:
    from gguf import constants
else:
    constants = _alone("gguf.constants")

GGML_QUANT_SIZES = constants.GGML_QUANT_SIZES
GGUF_DEFAULT_ALIGNMENT = constants.GGUF_DEFAULT_ALIGNMENT
GGMLQuantizationType = constants.GGMLQuantizationType
GGUFValueType = constants.GGUFValueType
TokenType = constants.TokenType
