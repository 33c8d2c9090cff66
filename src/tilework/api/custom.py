"""Operators that a user supplies for the files that need them."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from tilework.api.quantization import quantize
from tilework.api.tensors import Tensor
from tilework.api.tracing import Term, Tracer
from tilework.core.errors import InputError, ModelError
from tilework.graph.value import Value
from tilework.importers import ModelFile
from tilework.importers.view import Codes, Operand, Supplied

_registered: dict[tuple[str, str], Callable[..., Any]] = {}


def custom_operator(name: str, fn: Callable[..., Any] | None = None, *, domain: str = "") -> Any:
    """Has `fn`, a function of `tw` operators, stand for an operator in the files loaded later.

    It takes the node's inputs in order and its attributes by keyword. Without `fn`, a decorator.
    """
    if not (isinstance(name, str) and name and isinstance(domain, str)):
        raise InputError(f"an operator's name and domain must be text, not {name!r} and {domain!r}")
    if fn is None:
        return partial(custom_operator, name, domain=domain)
    if not callable(fn):
        raise InputError(f"fn must be a function, not {fn!r}; give a domain as domain=")
    _registered["" if domain == "ai.onnx" else domain, name] = fn
    if not domain and "." in name:
        # As an error names an ONNX operator, with its domain in front.
        prefix, _, last = name.rpartition(".")
        custom_operator(last, fn, domain=prefix)
    return fn


def supplied_for(file: ModelFile) -> dict[tuple[str, str], Supplied]:
    """Only those that the file may use, since a model that has any stores no plans."""
    known = dict(_registered)
    if known and file.is_tflite:
        from tilework.importers.tflite.reader import read_header

        names = read_header(file.data).operators
        used = [key for key in known if not key[0] and key[1] in names]
    else:
        used = [key for key in known if all(_holds(file, part) for part in key)]
    return {key: partial(_traced, known[key]) for key in used}


def _holds(file: ModelFile, text: str) -> bool:
    return re.search(re.escape(text.encode()), file.data) is not None


def _traced(
    fn: Callable[..., Any],
    inputs: Sequence[Operand],
    attributes: Mapping[str, Any],
    codes: Sequence[Codes],
) -> tuple[Value, ...]:
    def call(*tensors: Tensor) -> list[Any]:
        given = iter(tensors)
        returned = fn(*(x and next(given) for x in inputs), **attributes)
        results = list(returned) if isinstance(returned, tuple | list) else [returned]
        if len(results) < len(codes):
            raise ModelError(f"its function gives {len(results)} results, not {len(codes)}")
        return list(map(_as_stored, results, codes))

    terms = Tracer().run(call, [Term(*x) for x in inputs if x])
    return tuple(term.value for term in terms)


def _as_stored(result: Any, codes: Codes) -> Any:
    if codes and isinstance(result, Tensor) and result.dtype.kind == "f":
        return quantize(result, codes[1], dtype=codes[0])
    return result
