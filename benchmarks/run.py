"""Runs named parts of the benchmarks, and merges their rows into one file of results."""

import argparse
import importlib
import json
from pathlib import Path

from harness import environment

import tilework as tw

#: Each part's module and function, and the device that it runs on.
PARTS = {
    "gemm": ("gpu_operators", "gemm", "opencl"),
    "fully-connected": ("gpu_operators", "fully_connected", "opencl"),
    "reductions": ("gpu_operators", "reductions", "opencl"),
    "gles-reductions": ("gpu_operators", "reductions", "gles"),
    "halves": ("gpu_operators", "half_arithmetic", "opencl"),
    "vulkan-halves": ("gpu_operators", "half_arithmetic", "vulkan"),
    "fp32": ("gpu_models", "fp32", "opencl"),
    "fp16": ("gpu_models", "fp16", "opencl"),
    "int8": ("gpu_models", "int8", "opencl"),
    "encoder": ("gpu_models", "encoder", "opencl"),
    "architectures": ("architectures", "architectures", "opencl"),
    "gles": ("gpu_models", "fp32", "gles"),
    "vulkan-fp32": ("gpu_models", "fp32", "vulkan"),
    "vulkan-fp16": ("gpu_models", "fp16", "vulkan"),
    "vulkan-int8": ("gpu_models", "int8", "vulkan"),
    "vulkan-gemm": ("gpu_operators", "gemm", "vulkan"),
    "vulkan-reductions": ("gpu_operators", "reductions", "vulkan"),
    "vulkan-replay": ("replay", "replay", "vulkan"),
    "language": ("language", "language", None),
    "startup": ("gpu_models", "startup", "opencl"),
    "warm-start": ("loading", "warm_start", "opencl"),
    "host-memory": ("loading", "host_memory", "opencl"),
    "weights": ("loading", "device_weights", "opencl"),
    "memory": ("cpu", "memory", "opencl"),
    "growth": ("growth", "growth", "opencl"),
    "cpu-reductions": ("cpu", "reductions", "cpu"),
    "cpu-models": ("cpu", "models", "cpu"),
    "cpu-minilm": ("cpu", "minilm", "cpu"),
    "cpu-architectures": ("cpu_architectures", "on_cpu", "cpu"),
    "cpu-tokens": ("cpu_language", "tokens", "cpu"),
    "cpu-first-token": ("cpu_language", "first_token", "cpu"),
    "cpu-whisper": ("cpu_language", "whisper", "cpu"),
    "language-weights": ("cpu_language", "weights", "opencl"),
    "clients": ("clients", "clients", "cpu"),
    "camera": ("camera", "operators", "cpu"),
    "camera-arrays": ("camera", "operators_on_arrays", "cpu"),
    "nms": ("camera", "suppression", "cpu"),
    "video": ("camera", "video", "cpu"),
    "gpu-video": ("camera", "video", "opencl"),
    "vulkan-video": ("camera", "video", "vulkan"),
    "recurrent-start": ("recurrent", "first_call", "cpu"),
    "recurrent-lengths": ("recurrent", "new_lengths", "cpu"),
    "recurrent-memory": ("recurrent", "memory", "cpu"),
    "text-sizes": ("sizes_text", "speed", "cpu"),
    "text-memory": ("sizes_text", "memory", "cpu"),
    "signal-sizes": ("sizes_signals", "speed", "cpu"),
    "signal-memory": ("sizes_signals", "memory", "cpu"),
    "compilers": ("compilers", "sample", None),
    "compilers-all": ("compilers", "sweep", None),
    "command-line": ("command_line", "command_line", "opencl"),
}
RESULTS = Path(__file__).with_name("results.json")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--results", type=Path, default=RESULTS, help="the file to update")
    parser.add_argument("--merge", type=Path, nargs="*", default=[], help="results from elsewhere")
    parser.add_argument("--only", default="", help="run the cases whose names hold this text")
    parser.add_argument(
        "--effort", type=float, default=1, help="the share of a GPU's tuning budget"
    )
    parser.add_argument("--profile", action="store_true", help="architectures: time by kernel")
    parser.add_argument("--llama", type=Path, help="language: llama.cpp's programs, for Vulkan")
    parser.add_argument("--models", type=Path, default=Path("../shared/models"))
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(unknown)}")
    for path in options.merge:
        for part, found in json.loads(path.read_text()).items():
            _record(options.results, part, found["environment"], found["rows"])
    for part in options.parts:
        module, function, device = PARTS[part]
        options.device = device and tw.tensor(0.0, device=device).device
        for row in getattr(importlib.import_module(module), function)(options):
            extra = "".join(f", {name} {value:.4g}" for name, value in (row.extra or {}).items())
            ours, theirs = f"{row.ours:.4g} {row.unit}", f"{row.peer} {row.theirs:.4g}"
            print(f"{part}: {row.case}: {ours}, {theirs}, ratio {row.ratio:.2f}{extra}", flush=True)
            _record(options.results, part, environment(options.device), [row._asdict()])


def _record(path, part, machine, rows):
    """Rows of other cases stay, if they were measured on the same machine."""
    results = json.loads(path.read_text()) if path.exists() else {}
    before = results.get(part, {"environment": {}})
    is_same = all(before["environment"].get(key) == machine[key] for key in ("device", "driver"))
    earlier = before["rows"] if is_same else []
    merged = {row["case"]: row for row in earlier + rows}
    results[part] = {"environment": machine, "rows": list(merged.values())}
    rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.4g}"))
    path.write_text(json.dumps(rounded, indent=1) + "\n")


if __name__ == "__main__":
    main()
