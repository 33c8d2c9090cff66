"""Text at changing sizes: MiniLM's sentences, and one token of a decoder after a growing cache."""

import itertools
from functools import partial

import decoders
import numpy as np
from varying import MANY_SIZES, SIZES, WARM_UPS, memory_growth, new_sizes, shuffled

_DECODERS = {
    "SmolLM2-135M's step with GroupQueryAttention": decoders.grouped_query,
    "SmolLM2-135M's step with plain operators": decoders.plain,
}


def speed(options):
    if options.only in "MiniLM":
        feeds = [sentences(1, length) for length in shuffled(range(4, 257), WARM_UPS + SIZES)]
        yield from new_sizes("MiniLM", minilm(), feeds, options.device)
    for name, build in _DECODERS.items():
        if options.only in name:
            size = decoders.Dimensions()
            model = build(size)
            names = [x.name for x in model.graph.input]
            pasts = shuffled(range(4, 257), WARM_UPS + SIZES)
            feeds = [decoders.feeds(names, size, 1, 1, past) for past in pasts]
            yield from new_sizes(name, model.SerializeToString(), feeds, options.device)


def memory(options):
    sizes = shuffled(itertools.product(range(2, 10), range(3, 128)), MANY_SIZES)
    first = itertools.starmap(sentences, [*sizes[:WARM_UPS], (9, 128)])
    feeds = itertools.starmap(sentences, sizes)
    yield memory_growth("MiniLM", minilm(), first, feeds, options.device)
    size = decoders.Dimensions()
    model = decoders.grouped_query(size)
    step = partial(decoders.feeds, [x.name for x in model.graph.input], size, 1, 1)
    pasts = shuffled(range(MANY_SIZES), MANY_SIZES)
    first, feeds = map(step, [*pasts[:WARM_UPS], MANY_SIZES]), map(step, pasts)
    yield memory_growth("SmolLM2-135M", model.SerializeToString(), first, feeds, options.device)


def minilm():
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def sentences(batch, length):
    ids = np.random.default_rng(length).integers(1000, 20000, (batch, length))
    return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
