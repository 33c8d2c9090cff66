"""Greedy decoding of a GenAI folder by ONNX Runtime.

As a script it loads a folder, and prints the first token of its answer if it is given a question.
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime


class Decoder:
    """As in ONNX Runtime GenAI, each cache is one buffer, which attention appends to in place."""

    def __init__(self, folder, model=None, context=1024):
        sizes = json.loads(Path(folder, "genai_config.json").read_bytes())["model"]["decoder"]
        self.session = onnxruntime.InferenceSession(model or Path(folder, sizes["filename"]))
        self._binding = self.session.io_binding()
        # It is bound first, to be the first of the results.
        self._binding.bind_output("logits")
        shape = (1, sizes["num_key_value_heads"], context, sizes["head_size"])
        pasts = [x.name for x in self.session.get_inputs() if x.name.startswith("past")]
        self._caches = [np.zeros(shape, np.float32) for _ in pasts]
        for name, array in zip(pasts, self._caches, strict=True):
            cache = onnxruntime.OrtValue.ortvalue_from_numpy(array)
            self._binding.bind_ortvalue_input(name, cache)
            self._binding.bind_ortvalue_output(name.replace("past_key_values", "present"), cache)

    def logits(self, ids, past=0):
        self._binding.bind_cpu_input("input_ids", np.array([ids], np.int64))
        self._binding.bind_cpu_input("attention_mask", np.ones((1, past + len(ids)), np.int64))
        self._binding.bind_output("logits")
        self.session.run_with_iobinding(self._binding)
        return self._binding.get_outputs()[0].numpy()[0]

    def tokens(self, ids, count):
        past = 0
        for _ in range(count):
            token = int(self.logits(ids, past)[-1].argmax())
            past, ids = past + len(ids), [token]
            yield token


def first_token(folder, question):
    from jinja2.sandbox import ImmutableSandboxedEnvironment
    from tokenizers import Tokenizer

    words = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    source = (folder / "chat_template.jinja").read_text()
    template = ImmutableSandboxedEnvironment(trim_blocks=True).from_string(source)
    messages = [{"role": "user", "content": question}]
    ids = words.encode(template.render(messages=messages, add_generation_prompt=True)).ids
    decoder = Decoder(folder)
    print(words.decode([*decoder.tokens(ids, 1)]), flush=True)


if __name__ == "__main__":
    if sys.argv[2:]:
        first_token(Path(sys.argv[1]), sys.argv[2])
    else:
        loaded = Decoder(sys.argv[1])
        print("Loaded", flush=True)
