"""Opens a model's file through the cache. With stored plans, it need not be parsed."""

import hashlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import NamedTuple

from tilework.core.cache_format import Key
from tilework.core.errors import ModelError
from tilework.core.spec import Spec
from tilework.graph.blueprint import Blueprint
from tilework.importers import HOST_FUNCTIONS, ModelFile
from tilework.importers.contents import Contents, Extent
from tilework.importers.view import WHOLE, View
from tilework.runtime.storage import entries
from tilework.runtime.storage.encoding import Codec, NotStorableError
from tilework.runtime.storage.entries import Storage

_ALLOWED = HOST_FUNCTIONS | {
    "tilework.api.runner:Output",
    "tilework.importers.stored:_Interface",
    "tilework.graph.build.boxes:_filled_suppression",
    "tilework.graph.build.selection:_places",
    "tilework.importers.contents:Extent",
}


class _Interface(NamedTuple):
    """All that loading needs of a file that has been found sound."""

    inputs: dict[str, Spec]
    outputs: dict[str, Spec]
    defaults: dict[str, Spec]
    extents: tuple[Extent, ...]
    external_digest: bytes


class OpenFile:
    """A model with all its files read, or with its external data mapped if it `maps` them."""

    def __init__(
        self, file: ModelFile, stateful: bool | None, view: View = WHOLE, maps: bool = False
    ) -> None:
        self.contents = contents = file.contents(maps)
        parse = partial(_parsed, {}, file, stateful, contents, view)
        # Nothing short of tracing a user's operator tells what it computes.
        self._stores = entries.CODE is not None and not view.operators
        origin = entries.CODE, contents.digest, stateful, view.entry
        secret = hashlib.sha256(repr(origin).encode()).digest()
        self._entries = entries.Entries(Codec(contents, _ALLOWED), secret)
        self._name = self._entries.name("interface")
        stored = self._stored(parse)
        self.blueprint = stored or parse()
        # Variables are the importer's own objects, so a model that has some is always parsed.
        self._is_missing = not (stored or self.blueprint.variables)

    def storage(self) -> Storage | None:
        if not self._stores:
            return None
        plans = self._entries.under(self.contents.external_digest())
        count = len(self.blueprint.inputs) + len(self.blueprint.variables)
        return Storage(plans, count, self._missing)

    def _stored(self, parse: Callable[[], Blueprint]) -> Blueprint | None:
        if self._stores and (found := self._entries.get(self._name, _Interface)):
            # Parsing says which tensor's data are at fault.
            with suppress(ModelError):
                self.contents.read(found.extents)
                if self.contents.external_digest() == found.external_digest:
                    return Blueprint(
                        found.inputs,
                        found.outputs,
                        lambda x: parse().trace(x),
                        defaults=found.defaults,
                    )
        return None

    def _missing(self) -> Mapping[Key, bytes]:
        if self._is_missing:
            self._is_missing, blueprint, contents = False, self.blueprint, self.contents
            external = contents.extents, contents.external_digest()
            interface = _Interface(
                blueprint.inputs, blueprint.outputs, blueprint.defaults, *external
            )
            with suppress(NotStorableError):
                return self._entries.sealed({self._name: interface})
        return {}


def _parsed(
    done: dict[None, Blueprint],
    file: ModelFile,
    stateful: bool | None,
    contents: Contents,
    view: View,
) -> Blueprint:
    # Its trial takes nothing from a trace that is under way, and leaves nothing set. Threads that
    # parse it together must come to share one state.
    if not done:
        done.setdefault(None, Context().run(file.blueprint, stateful, contents, view))
    return done[None]
