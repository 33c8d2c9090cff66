"""A language model from a GGUF file."""

from functools import partial
from pathlib import Path

import numpy as np

from tilework.core.types import FLOAT16, FLOAT32
from tilework.importers.gguf import GGUFFile, Transformer
from tilework.language.network import Network, Readers, plan_storage
from tilework.language.vocabulary import read_tokenizer


def open_file(path: Path, precision: str) -> Readers:
    file = GGUFFile(path)
    return partial(_network, file, precision), partial(read_tokenizer, file)


def _network(file: GGUFFile, precision: str) -> Network:
    model = Transformer(file)
    empty = np.empty(model.empty_cache, FLOAT16 if precision == "fp16" else FLOAT32)
    return Network(
        model.forward,
        empty_caches=[empty] * model.layers,
        vocabulary=model.vocabulary,
        context=model.context,
        storage=plan_storage(model.contents),
        check=file.check_unchanged,
        narrows_caches=precision == "fp16",
    )
