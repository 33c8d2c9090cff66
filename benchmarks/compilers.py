"""What mobile GPUs' compilers make of the published models' default kernels. Nothing is timed."""

import hashlib
import itertools
import re
import shelve
import sys
import tempfile
from pathlib import Path

import language
import mesa
import numpy as np
from harness import Row
from huggingface_hub import hf_hub_download

import tilework as tw
from tilework.api.targets import default_kernels
from tilework.backends import targets
from tilework.runtime.stand_in import StandIn

MOST_INSTRUCTIONS, LEAST_SHARE = 4000, 0.6
#: Dense fp32 convolutions, and products whose tiles have more than one row.
DENSE = re.compile(r"conv_f32|matmul_f32_\w+_(?!1x)\d+x")
_TOKENS = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), (1, 128))
_INPUTS = {
    "ppocr_v2_cls": {"x": (1, 3, 48, 192)},
    "silero_vad_op18": {"input": (1, 576), "state": (2, 1, 128), "sr": np.array(16000)},
    "model": _TOKENS,
    "model_quantized": _TOKENS,
}


def sample(options):
    """Of each schedule and tile, the kernel with the longest text."""
    yield from _rows(options, lambda named: {_schedule(x): (x, y) for x, y in named}.values())


def sweep(options):
    yield from _rows(options, list)


def statistics(target, named):
    """Each answer is kept under the kernel's text, so a sweep goes on where it was stopped."""
    mesa.install()
    mesa.FOLDER.mkdir(parents=True, exist_ok=True)
    with (
        shelve.open(mesa.FOLDER / "statistics") as known,
        mesa.Compiler(target) as plain,
        mesa.Compiler(target, lists=True) as listing,
    ):
        for name, text in named:
            key = hashlib.sha256(f"{target} {text}".encode()).hexdigest()
            if key not in known:
                compiler = listing if target == "mali-g610" and DENSE.match(name) else plain
                known[key] = tuple(compiler.statistics(text))
                known.sync()
            yield name, mesa.Statistics(*known[key])


def faults(found):
    """A kernel whose depth is too short for a loop has no share."""
    return [
        f"{name}: {x}"
        for name, x in found
        if x.spills
        or x.fills
        or x.instructions > MOST_INSTRUCTIONS
        or 0 < (x.share or 0) < LEAST_SHARE
    ]


def decoder_kernels(path, target, precision):
    """Those of a language model's prompt, of its later steps, and of its sampling."""
    device = StandIn(target, *targets.target(target, "gles"))
    model = tw.LanguageModel(path, device=device, precision=precision)
    list(model.generate(range(40), max_tokens=3, temperature=1, top_p=0.9, stop_at_end=False))
    return {
        f"{x.name}-{hashlib.sha256(x.text.encode()).hexdigest()}": x.text for x in device.sources
    }


def _rows(options, choose):
    files = ("onnx/model.onnx", "onnx/model_quantized.onnx")
    paths = [Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", x)) for x in files]
    paths += sorted(x for x in options.models.glob("*/*") if x.suffix in (".onnx", ".tflite"))
    for target in (name for name in mesa.TARGETS if options.only in name):
        kernels = {}
        for path, precision in itertools.product(paths, ("fp32", "fp16")):
            kernels |= default_kernels(path, target, "gles", precision, _INPUTS.get(path.stem))
        for shape, precision in itertools.product(language.SHAPES.values(), ("fp32", "fp16")):
            with tempfile.TemporaryDirectory() as folder:
                small = shape._replace(layers=2, vocabulary=4096)
                path = language.write_model(Path(folder) / "model.gguf", small)
                kernels |= decoder_kernels(path, target, precision)
        found = list(statistics(target, choose(sorted(kernels.items(), key=lambda x: len(x[1])))))
        print(*faults(found), sep="\n", file=sys.stderr)
        most = max(x.instructions for _, x in found)
        counts = {
            "kernels": len(found),
            "that spill": sum(x.spills + x.fills > 0 for _, x in found),
        }
        limit = "the limit", MOST_INSTRUCTIONS, MOST_INSTRUCTIONS / most, 1.0
        yield Row(f"{target}, the longest kernel", "instructions", most, *limit, counts)
        if shares := [x.share for _, x in found if x.share]:
            least, counts = min(shares), {"kernels": len(shares)}
            aim = "the aim", 100 * LEAST_SHARE, least / LEAST_SHARE, 1.0
            yield Row(f"{target}, the fewest multiply-adds", "%", 100 * least, *aim, counts)


def _schedule(name):
    return name.rpartition("-")[0]
