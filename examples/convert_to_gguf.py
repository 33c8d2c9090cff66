"""Makes a GGUF file of a SmolLM2 model from Hugging Face, with NumPy alone.

For other models, download a GGUF file, or use llama.cpp's converter.
"""

import argparse
import json
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from huggingface_hub import snapshot_download
from safetensors import deserialize

TYPES = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "F16", "BF16", "F32"]


def add_settings(writer, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def add_vocabulary(writer, folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text("utf-8"))
    ids, special = tokenizer["model"]["vocab"], {x["id"] for x in tokenizer["added_tokens"]}
    kinds = [gguf.TokenType.NORMAL, gguf.TokenType.CONTROL]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_types([int(kinds[number in special]) for number in range(len(ids))])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)


def add_weights(writer, folder, config, kind):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    depth = config["hidden_size"] // config["num_attention_heads"]
    for name, stored in sorted(deserialize((folder / "model.safetensors").read_bytes())):
        name = names.get_name(name, try_suffixes=[".weight"])
        raw = np.frombuffer(stored["data"], np.uint8)
        weights = gguf.dequantize(raw, Type[stored["dtype"]]).reshape(stored["shape"])
        if name.endswith(("attn_q.weight", "attn_k.weight")):
            # In GGUF, the two channels that rotate together are neighbours.
            halves = weights.reshape(-1, 2, depth // 2, weights.shape[1])
            weights = halves.swapaxes(1, 2).reshape(weights.shape)
        own = Type.F32 if weights.ndim == 1 else kind
        if name == "token_embd.weight" and own.name.startswith("Q"):
            # It also gives the logits, so llama.cpp keeps more of its bits too.
            own = Type.Q8_0
        writer.add_tensor(name, gguf.quantize(weights, own), raw_dtype=own)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--type", default="Q4_0", choices=TYPES)
    parser.add_argument("--output", type=Path, help="default: the model's name and the type")
    options = parser.parse_args()
    path = options.output or Path(f"{Path(options.model).name}-{options.type}.gguf".lower())
    if path.exists():
        parser.error(f"{path} exists already")
    folder = Path(snapshot_download(options.model, allow_patterns=["*.json", "model.safetensors"]))
    config = json.loads((folder / "config.json").read_text("utf-8"))
    if "smollm2" not in options.model.lower():
        parser.error(f"{options.model} is not a SmolLM2 model")
    writer = gguf.GGUFWriter(path, "llama")
    add_settings(writer, config)
    add_vocabulary(writer, folder)
    add_weights(writer, folder, config, Type[options.type])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    print(path)


if __name__ == "__main__":
    main()
