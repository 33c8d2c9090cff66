"""Transcribes a 16-bit WAV file with Whisper, which is written here with Tilework's operators."""

import argparse
import json
import sys
import wave
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import tilework as tw

RATE, WINDOW, HOP, CLIP = 16_000, 400, 160, 480_000
DEPTH = 64


class Whisper:
    def __init__(self, repository, precision, device=None):
        def settings(name):
            return json.loads(Path(hf_hub_download(repository, f"{name}.json")).read_bytes())

        weights = load_file(hf_hub_download(repository, "model.safetensors"))
        self.weights = {name.removeprefix("model."): x for name, x in weights.items()}
        self.config, self.rules = settings("config"), settings("generation_config")
        self.filters = np.float32(settings("preprocessor_config")["mel_filters"])
        self.words = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json")).compile()
        self.heads = self.config["d_model"] // DEPTH
        self.encode = tw.compile(self.encoder, device=device, precision=precision)
        self.step = tw.compile(self.decoder, device=device, precision=precision)

    def transcribe(self, samples, language):
        """Of at most 30 seconds. Keys and values stay on the device, and grow in place."""
        rules, layers = self.rules, self.config["decoder_layers"]
        heard = self.encode(tw.tensor(self.spectrogram(samples), device=self.step.device))
        pasts = [np.zeros((2 * self.heads, 0, DEPTH), "float32")] * layers
        end, ids = rules["eos_token_id"], [rules["decoder_start_token_id"]]
        # At each position, only some tokens may follow. First come the language and the task.
        languages = [x for name, x in rules["lang_to_id"].items() if language in (None, name[2:-2])]
        if not languages:
            sys.exit(f"error: Whisper knows no language {language!r}")
        text = np.setdiff1d(np.arange(end + 1), rules["suppress_tokens"])
        choices = [languages, rules["task_to_id"]["transcribe"], rules["no_timestamps_token_id"]]
        choices += [np.setdiff1d(text, rules["begin_suppress_tokens"]), text]
        masks = np.zeros((len(choices), self.config["vocab_size"]), bool)
        for mask, allowed in zip(masks, choices, strict=True):
            mask[allowed] = True
        masks = [tw.tensor(mask, device=self.step.device) for mask in masks]
        for position, place in enumerate(self.weights["decoder.embed_positions.weight"]):
            x = self.weights["decoder.embed_tokens.weight"][ids[-1:]] + place
            token, *pasts = self.step(x, masks[min(position, len(masks) - 1)], *heard, *pasts)
            ids.append(token.item())
            if ids[-1] == end:
                break
        return self.words.decode(ids).strip()

    def spectrogram(self, samples):
        padded = np.pad(np.pad(samples, (0, CLIP - len(samples))), WINDOW // 2, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[:CLIP:HOP]
        power = np.abs(np.fft.rfft(frames * np.hanning(WINDOW + 1)[:-1])) ** 2
        levels = np.log10(np.maximum(power @ self.filters.T, 1e-10))
        return np.float32(np.maximum(levels, levels.max() - 8) / 4 + 1)

    def encoder(self, levels):
        """The keys and values that each layer of the decoder attends to."""
        x = levels[None, None]
        for name, stride in (("encoder.conv1", 1), ("encoder.conv2", 2)):
            filters = self.weights[f"{name}.weight"].transpose(0, 2, 1)[:, None]
            bias, border = self.weights[f"{name}.bias"], ((0, 0), (1, 1))
            x = tw.gelu(tw.conv2d(x, filters, bias, stride=(1, stride), padding=border))
        x = x[0, 0] + self.weights["encoder.embed_positions.weight"]
        for number in range(self.config["encoder_layers"]):
            name = f"encoder.layers.{number}"
            y = self.norm(x, f"{name}.self_attn_layer_norm")
            keys, values = (self.in_heads(y, f"{name}.self_attn.{n}_proj") for n in "kv")
            x = self.feed_forward(x + self.attend(y, keys, values, f"{name}.self_attn"), name)
        x = self.norm(x, "encoder.layer_norm")
        names = (f"decoder.layers.{n}.encoder_attn" for n in range(self.config["decoder_layers"]))
        return tuple(self.remembered(x, name) for name in names)

    def decoder(self, x, allowed, *memories):
        """The next token, and each layer's keys and values with those of `x` added."""
        layers, pasts = self.config["decoder_layers"], []
        for number in range(layers):
            name = f"decoder.layers.{number}"
            y = self.norm(x, f"{name}.self_attn_layer_norm")
            new = self.remembered(y, f"{name}.self_attn")
            pasts.append(tw.concatenate([memories[layers + number], new], 1))
            x = x + self.attend(y, *self.apart(pasts[-1]), f"{name}.self_attn")
            y = self.norm(x, f"{name}.encoder_attn_layer_norm")
            x = x + self.attend(y, *self.apart(memories[number]), f"{name}.encoder_attn")
            x = self.feed_forward(x, name)
        logits = self.dense(self.norm(x, "decoder.layer_norm"), "decoder.embed_tokens")
        return tw.argmax(tw.where(allowed, logits[0], -np.inf)), *pasts

    def remembered(self, x, name):
        return tw.concatenate([self.in_heads(x, f"{name}.{n}_proj") for n in "kv"])

    def apart(self, memory):
        return memory[: self.heads], memory[self.heads :]

    def attend(self, x, keys, values, name):
        scores = self.in_heads(x, f"{name}.q_proj") @ keys.transpose(0, 2, 1) * DEPTH**-0.5
        mixed = (tw.softmax(scores) @ values).transpose(1, 0, 2)
        return self.dense(mixed.reshape(-1, self.heads * DEPTH), f"{name}.out_proj")

    def feed_forward(self, x, name):
        inner = tw.gelu(self.dense(self.norm(x, f"{name}.final_layer_norm"), f"{name}.fc1"))
        return x + self.dense(inner, f"{name}.fc2")

    def in_heads(self, x, name):
        return self.dense(x, name).reshape(-1, self.heads, DEPTH).transpose(1, 0, 2)

    def dense(self, x, name):
        bias = self.weights.get(f"{name}.bias")
        return tw.fully_connected(x, self.weights[f"{name}.weight"], bias)

    def norm(self, x, name):
        return tw.layer_normalization(x, *(self.weights[f"{name}.{n}"] for n in ("weight", "bias")))


def clips_of(path):
    """Thirty seconds at a time, as mono sound at Whisper's rate."""
    with wave.open(path) as sound:
        channels, width, rate = sound.getparams()[:3]
        if width != 2 or not rate:
            raise wave.Error("it is not 16-bit sound")
        while data := sound.readframes(CLIP * rate // RATE):
            whole = np.frombuffer(data, "<i2", len(data) // (2 * channels) * channels)
            samples = whole.reshape(-1, channels).mean(1) / 32768
            if count := len(samples) * RATE // rate:
                yield np.fft.irfft(np.fft.rfft(samples), count) * (count / len(samples))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sound")
    parser.add_argument("--language", help="a code such as en (default: detected)")
    parser.add_argument("--model", default="openai/whisper-tiny", help="or -base, or -small")
    parser.add_argument("--precision", default="fp32", choices=["fp32", "fp16"])
    options = parser.parse_args()
    try:
        clips = list(clips_of(options.sound))
    except (OSError, EOFError, wave.Error) as error:
        sys.exit(f"error: cannot read {options.sound}: {str(error) or 'it is cut short'}")
    whisper = Whisper(options.model, options.precision)
    for clip in clips:
        print(whisper.transcribe(clip, options.language), flush=True)
