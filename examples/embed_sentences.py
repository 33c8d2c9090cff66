"""Embeds sentences with MiniLM, and prints how similar each is to the first."""

import argparse

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tilework as tw

REPOSITORY = "Xenova/all-MiniLM-L6-v2"


def embedder():
    """A function from a list of sentences to their unit vectors, `[sentences, 384]`."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    model = tw.load(hf_hub_download(REPOSITORY, "onnx/model.onnx"))

    @tw.compile
    def pooled(ids, mask):
        tokens = model(ids, mask, np.zeros(ids.shape, "int64"))
        total = tw.sum(tokens * mask[..., None].astype("float32"), 1)
        return total / tw.sqrt(tw.sum_square(total, 1, keepdims=True))

    def embed(sentences):
        encodings = tokenizer.encode_batch(sentences)
        ids = np.array([encoding.ids for encoding in encodings], "int64")
        mask = np.array([encoding.attention_mask for encoding in encodings], "int64")
        longest = mask.sum(1).max()
        return pooled(ids[:, :longest], mask[:, :longest])

    return embed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="+")
    sentences = parser.parse_args().sentences
    vectors = embedder()(sentences)
    for similarity, sentence in zip(vectors @ vectors[0], sentences, strict=True):
        print(f"{similarity:7.4f}  {sentence}")
