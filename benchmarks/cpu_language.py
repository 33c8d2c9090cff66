"""Language and speech models on a CPU's OpenCL driver, beside ONNX Runtime with its optimisations.

The first run makes the models. That needs the `examples` extra, and ONNX Runtime GenAI's builder.
"""

import compileall
import importlib
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import platformdirs
from harness import Row, check, empty_cache, faster
from ort_decoder import Decoder

import tilework as tw

HERE = Path(__file__).parent
EXAMPLES = HERE.parent / "examples"
QUESTION = "What is the capital of France?"
SPEECH = (
    "The weather is very good today, and so we walked down to the river after breakfast. The water "
    "was cold and clear, and small fish were swimming near the old stone bridge. My brother wanted "
    "to take the boat across, but the wind was too strong. We sat on the grass and talked about "
    "the summer, when the whole family would come home again. In the evening we made a fire, "
    "cooked our dinner, and watched the stars come out over the hills. It was the best day of the "
    "year, and nobody wanted it to end."
)
_TOKENS, _TURNS, _MOST_WEIGHTS = 128, 7, 1.15
# Both sides' threads spin for a while after their work.
_SETTLING_SECONDS = 0.15
_BUILDER = [
    "-m",
    "onnxruntime_genai.models.builder",
    "-e",
    "cpu",
    "--extra_options",
    "hf_token=false",
]
#: The commands that make each file. Its path comes last.
_RECIPES = {
    "smollm2.gguf": [EXAMPLES / "convert_to_gguf.py", "--output"],
    "smollm2": [*_BUILDER, "-m", "HuggingFaceTB/SmolLM2-135M-Instruct", "-p", "int4", "-o"],
    "whisper": [*_BUILDER, "-m", "openai/whisper-tiny", "-p", "fp32", "-o"],
    "speech.wav": [EXAMPLES / "speak.py", SPEECH, "--output"],
}
_SOURCES = {"ONNX in 4 bits": "smollm2", "GGUF in Q4_0": "smollm2.gguf"}


def tokens(options):
    """Greedy, after a prompt. The peer rounds its activations to bytes, as the file lets it."""
    peer = Decoder(_made("smollm2"))
    with empty_cache():
        models = [tw.LanguageModel(_made(x), device=options.device) for x in _SOURCES.values()]
        ids = models[0].encode(SPEECH)[:32]
        _check_decoders(*models, peer, ids)
        streams = [partial(x.generate, ids, max_tokens=_TOKENS, stop_at_end=False) for x in models]
        streams.append(partial(peer.tokens, ids, _TOKENS))
        *ours, theirs = _medians([partial(_rate, x) for x in streams])
    for name, rate in zip(_SOURCES, ours, strict=True):
        case = f"SmolLM2-135M, {name}"
        yield Row(case, "tokens/s", rate, "ONNX Runtime", theirs, rate / theirs, 0.8)


def first_token(options):
    """From a new process to its first output. The peer's only loads, or also runs the same chat."""
    # As pip does when it installs.
    compileall.compile_dir(Path(tw.__file__).parent, quiet=2)
    peer = [HERE / "ort_decoder.py", _made("smollm2")]
    ours = ["-m", "tilework", "generate", "--device", "cpu", "--max-tokens", "1"]
    commands = [[*ours, _made(x), QUESTION] for x in _SOURCES.values()]
    starts = [partial(_first_output, x, b"The") for x in (*commands, [*peer, QUESTION])]
    with empty_cache():
        *times, theirs, loading = _medians([*starts, partial(_first_output, peer, b"Loaded")])
    for name, seconds in zip(_SOURCES, times, strict=True):
        extra = {"to its first token": theirs}
        yield faster(
            f"SmolLM2-135M, {name}", seconds, "ONNX Runtime, loading", loading, 0.5, **extra
        )


def weights(options):
    """On the device, after a prompt, single tokens and the logits of a text."""
    for name, source in _SOURCES.items():
        path, messages = _made(source), [{"role": "user", "content": QUESTION}]
        files = list(path.glob("model.onnx*")) if path.is_dir() else [path]
        stored = sum(x.stat().st_size for x in files) / 1e6
        for precision in ("fp32", "fp16"):
            with tw.LanguageModel(path, device=options.device, precision=precision) as model:
                model.logits(model.encode(SPEECH))
                assert "Paris" in "".join(model.generate(messages))
                held = model.memory().weights / 1e6
            case = f"SmolLM2-135M, {name}, {precision}"
            yield Row(case, "MB", held, "the file", stored, stored / held, 1 / _MOST_WEIGHTS)


def whisper(options):
    """From 30 s of samples to their text, in fp32. Every side computes the spectrogram in NumPy."""
    sys.path.append(str(EXAMPLES))
    example = importlib.import_module("transcribe")
    samples = next(example.clips_of(str(_made("speech.wav"))))
    paths = [_made("whisper") / f"{part}.onnx" for part in ("encoder", "decoder")]
    with empty_cache():
        written = example.Whisper("openai/whisper-tiny", "fp32", options.device)
        models = [tw.load(path, device=options.device).run for path in paths]
        sessions = [partial(_by_name, onnxruntime.InferenceSession(path)) for path in paths]
        resident = partial(tw.tensor, device=options.device)
        runs = {
            "ONNX": partial(_transcribed, written, samples, *models, resident),
            "`transcribe.py`": partial(written.transcribe, samples, "en"),
            "peer": partial(_transcribed, written, samples, *sessions, np.asarray),
        }
        (text,) = {run() for run in runs.values()}
        assert len(set(text.split()) & set(SPEECH.split())) > 0.9 * len(set(SPEECH.split()))
        *ours, theirs = _medians([partial(_seconds, run) for run in runs.values()])
    for name, seconds in zip(runs, ours, strict=False):
        yield faster(f"Whisper-tiny on 30 s, {name}", seconds, "ONNX Runtime", theirs, 0.8)


def _made(name):
    path = platformdirs.user_cache_path("tilework-benchmarks", ensure_exists=True) / name
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            subprocess.run([sys.executable, *_RECIPES[name], name], cwd=folder, check=True)
            Path(folder, name).rename(path)
    return path


def _check_decoders(folder, file, peer, ids):
    """Against ONNX Runtime with float activations. The GGUF file has other roundings."""
    exact = onnx.load(_made("smollm2") / "model.onnx")
    for attribute in (x for node in exact.graph.node for x in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 0
    oracle = Decoder(_made("smollm2"), exact.SerializeToString())
    want = oracle.logits(ids).copy()
    check(folder.logits(ids), want, 1e-3)
    check(peer.logits(ids), want, 0.1)
    check(file.logits(ids), want, 0.25)
    text = "".join(folder.generate(ids, max_tokens=32, stop_at_end=False))
    assert text == folder.decode(oracle.tokens(ids, 32))
    assert "Paris" in "".join(file.generate([{"role": "user", "content": QUESTION}]))


def _transcribed(whisper, samples, encode, step, place):
    """The example's greedy search, on the builder's files. Outputs are fed back as they come."""
    rules = whisper.rules
    heard = encode({"audio_features": place(whisper.spectrogram(samples).T[None].copy())})
    feeds = {x.replace("present", "past"): y for x, y in heard.items() if "present" in x}
    empty = np.zeros((1, whisper.heads, 0, 64), np.float32)
    feeds |= {name.replace("cross", "self"): empty for name in feeds}
    new = [rules["decoder_start_token_id"], rules["lang_to_id"]["<|en|>"]]
    new += [rules["task_to_id"]["transcribe"], rules["no_timestamps_token_id"]]
    ids, end = [], rules["eos_token_id"]
    while end not in new and len(ids) < rules["max_length"] - 4:
        made = step({"input_ids": np.array([new], np.int32), **feeds})
        logits = np.array(np.asarray(made.pop("logits"))[0, -1, : end + 1])
        banned = rules["suppress_tokens"] + rules["begin_suppress_tokens"] * (not ids)
        logits[[x for x in banned if x <= end]] = -np.inf
        feeds |= {name.replace("present", "past"): x for name, x in made.items()}
        ids += (new := [int(logits.argmax())])
    return whisper.words.decode(ids).strip()


def _by_name(session, feeds):
    names = [x.name for x in session.get_outputs()]
    return dict(zip(names, session.run(names, feeds), strict=True))


def _medians(measures):
    """A host's speed drifts, so they take turns. The first turn fills the cache."""
    turns = [[time.sleep(_SETTLING_SECONDS) or x() for x in measures] for _ in range(1 + _TURNS)]
    return list(map(statistics.median, zip(*turns[1:], strict=True)))


def _seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _rate(stream):
    next(rest := stream())
    return (_TOKENS - 1) / _seconds(partial(list, rest))


def _first_output(arguments, want):
    start, pipes = time.perf_counter(), {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, *arguments], **pipes) as process:
        got, seconds = process.stdout.read(len(want)), time.perf_counter() - start
        complaint = process.communicate()[1]
    assert (got, process.returncode) == (want, 0), complaint
    return seconds
