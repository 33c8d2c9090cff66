"""Prints how likely speech is in each 32 ms of a recording, as it streams by.

MODEL is Silero VAD as ONNX, and SOUND is a 16-bit mono WAV file at 16 kHz.
"""

import argparse
import sys
import wave

import numpy as np

import tilework as tw

RATE, CHUNK, CONTEXT = 16_000, 512, 64


def speech_probabilities(model, chunks):
    """Only new samples go to the device, and one number comes back. The state stays there."""

    def step(samples, context, state):
        window = tw.concatenate([context, samples[None] / 32768], 1)
        outputs = model.run({"input": window, "state": state, "sr": RATE})
        return outputs["output"], window[:, -CONTEXT:], outputs["stateN"]

    listen = tw.compile(step, device=model.device)
    context = tw.full((1, CONTEXT), 0, "float32", device=model.device)
    state = tw.full((2, 1, 128), 0, "float32", device=model.device)
    for samples in chunks:
        probability, context, state = listen(samples, context, state)
        yield probability.item()


def chunks_of(path):
    with wave.open(path) as sound:
        if sound.getparams()[:3] != (1, 2, RATE):
            sys.exit(f"error: {path} must be 16-bit mono sound at {RATE} Hz")
        while len(data := sound.readframes(CHUNK)) == 2 * CHUNK:
            yield np.frombuffer(data, "<i2")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("sound")
    options = parser.parse_args()
    stream = speech_probabilities(tw.load(options.model), chunks_of(options.sound))
    for index, probability in enumerate(stream):
        print(f"{index * CHUNK / RATE:7.3f} s  {probability:.4f}  {'#' * round(20 * probability)}")
