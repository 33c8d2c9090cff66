"""What the loop needs of a model, whichever format it came in."""

import hashlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilework.core.types import Array
from tilework.graph.value import Value
from tilework.importers.contents import Contents
from tilework.runtime.storage import entries
from tilework.runtime.storage.encoding import Codec
from tilework.runtime.storage.entries import Storage

#: The axis of a cache that counts its tokens.
TOKEN_AXIS = 2

#: From `[1, token]` ids, the caches, and whether only the last token's logits are wanted; to the
#: logits, and the caches with these tokens added. Positions follow from the caches' length.
Forward = Callable[[Value, Sequence[Value], bool], tuple[Value, list[Value]]]


class Network(NamedTuple):
    forward: Forward
    empty_caches: list[Array]
    vocabulary: int
    #: The number of tokens that the model was made for.
    context: int
    storage: Storage | None
    #: Raises an error if the weights' file has changed.
    check: Callable[[], None] = lambda: None
    #: Whether it cannot run beyond its context.
    is_bounded: bool = False
    #: Some files compute no logits but the last token's.
    scores_all: bool = True
    #: Its caches hold halves only to save memory, and it takes floats too.
    narrows_caches: bool = False


def plan_storage(contents: Contents, *settings: object) -> Storage | None:
    """For the plans of the network that follows from these files and settings."""
    if entries.CODE is None:
        return None
    secret = hashlib.sha256(entries.CODE + contents.digest + contents.external_digest()).digest()
    return Storage(entries.Entries(Codec(contents), secret).under("language", *settings))
