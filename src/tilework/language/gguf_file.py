"""The network in a GGUF file."""

import numpy as np

from tilework.core.types import FLOAT16, FLOAT32
from tilework.importers.gguf import GGUFFile, Transformer
from tilework.language.network import Network, plan_storage


def read_network(file: GGUFFile, precision: str) -> Network:
    model = Transformer(file)
    empty = np.empty(model.empty_cache, FLOAT16 if precision == "fp16" else FLOAT32)
    return Network(
        model.forward,
        empty_caches=[empty] * model.layers,
        vocabulary=model.vocabulary,
        context=model.context,
        storage=plan_storage(model.contents),
        check=file.mapped.check_unchanged,
        narrows_caches=precision == "fp16",
    )
