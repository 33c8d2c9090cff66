"""Which function builds each ONNX operator, in which operator sets.

A function takes the operator's inputs by position and its attributes by keyword, under the
specification's names and with its defaults. The annotations say what a file may hold, so a
`Literal` lists the values that are supported. Three keywords are not attributes: `output_count` is
the number of the node's outputs, `output_name` the name of the first, and `narrow` gives the types
of the inputs that a wider type holds, by place.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

MICROSOFT, ML = "com.microsoft", "ai.onnx.ml"
#: Earlier operator sets go through `legacy.py`.
OLDEST_OPSET, NEWEST_OPSET = 7, 29

Build = TypeVar("Build", bound=Callable[..., Any])


@dataclass(frozen=True)
class Handler:
    since: int
    build: Callable[..., Any]

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.build)

    @cached_property
    def keywords(self) -> dict[str, inspect.Parameter]:
        parameters = self.signature.parameters.values()
        return {p.name: p for p in parameters if p.kind is p.KEYWORD_ONLY}

    @cached_property
    def float_defaults(self) -> dict[str, float]:
        """A float attribute is a float32, so its default is one too, even beside doubles."""
        defaults = ((name, parameter.default) for name, parameter in self.keywords.items())
        return {name: float(np.float32(x)) for name, x in defaults if type(x) is float}


HANDLERS: dict[tuple[str, str], list[Handler]] = defaultdict(list)


def operator(name: str, since: int = 1, domain: str = "") -> Callable[[Build], Build]:
    """Registers a function for the operator sets from `since` until the next one's."""

    def register(build: Build) -> Build:
        HANDLERS[domain, name].append(Handler(since, build))
        return build

    return register


def find_handler(domain: str, name: str, opset: int) -> Handler | None:
    known = (handler for handler in HANDLERS.get((domain, name), ()) if handler.since <= opset)
    return max(known, key=lambda handler: handler.since, default=None)
