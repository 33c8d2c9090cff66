"""Applications that were written for ONNX Runtime or LiteRT, with only that class replaced.

Each function takes the class, and gives a call that does the application's job once.
"""

import importlib
import wave
from functools import partial
from unittest import mock

import numpy as np
import onnxruntime
from harness import empty_cache, faster, in_turns
from PIL import Image, ImageDraw, ImageFont

import tilework as tw

VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
LINES = ("Switch in one line", "Invoice 20417", "Total due 86.50")


def rapid_ocr(session, models):
    from rapidocr_onnxruntime import RapidOCR

    engine = importlib.import_module("rapidocr_onnxruntime.utils.infer_engine")
    with mock.patch.object(engine, "InferenceSession", session):
        reader = RapidOCR()
    page = Image.new("RGB", (480, 360), "white")
    for row, line in enumerate(LINES):
        ImageDraw.Draw(page).text((30, 50 + 90 * row), line, "black", ImageFont.load_default(36))
    return lambda: reader(np.asarray(page))[0]


def piper(session, models):
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    paths = [hf_hub_download(VOICE[0], VOICE[1] + suffix) for suffix in ("", ".json")]
    with mock.patch.object(onnxruntime, "InferenceSession", session):
        voice = PiperVoice.load(*paths)
    # Without noise, since no two runtimes draw the same.
    config = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    text = "The weather is fine today."
    return lambda: np.concatenate([x.audio_float_array for x in voice.synthesize(text, config)])


def silero_vad(session, models):
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    with mock.patch.object(onnxruntime, "InferenceSession", session):
        model = load_silero_vad(onnx=True)
    with wave.open(str(models / "inputs" / "yes_1000ms.wav")) as file:
        word = np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(32768)
    audio = torch.from_numpy(np.concatenate([word, 0 * word, word]))
    return lambda: (get_speech_timestamps(audio, model), model.audio_forward(audio, 16000).numpy())


def detection(interpreter_class, models):
    """As the usual scripts for TFLite's SSD models do it."""
    path = models / "tflite" / "ssd_mobilenet_v1_uint8.tflite"
    interpreter = interpreter_class(model_path=str(path))
    interpreter.allocate_tensors()
    photo = Image.open(models / "inputs" / "grace_hopper.bmp").convert("RGB")

    def detect():
        (given,) = interpreter.get_input_details()
        _, height, width, _ = given["shape"]
        interpreter.tensor(given["index"])()[0] = photo.resize((width, height))
        interpreter.invoke()
        outputs = [interpreter.get_tensor(x["index"])[0] for x in interpreter.get_output_details()]
        boxes, classes, scores, count = outputs
        return [
            (int(classes[i]), scores[i], boxes[i]) for i in range(int(count)) if scores[i] > 0.4
        ]

    return detect


def clients(options):
    """It needs the environment of `make test-clients`. The tests compare the results."""
    for name, client in (
        ("RapidOCR", rapid_ocr),
        ("Piper", piper),
        ("Silero VAD", silero_vad),
        ("SSD detection", detection),
    ):
        if options.only not in name:
            continue
        peer, ours, theirs = "ONNX Runtime", tw.InferenceSession, onnxruntime.InferenceSession
        if client is detection:
            from ai_edge_litert.interpreter import Interpreter

            peer, ours, theirs = "LiteRT", tw.Interpreter, Interpreter
        with empty_cache():
            calls = [
                client(x, options.models) for x in (partial(ours, device=options.device), theirs)
            ]
            for call in 2 * calls:
                call()
            mine, other = in_turns(calls, 2)
        yield faster(name, mine, peer, other, 0.8)
