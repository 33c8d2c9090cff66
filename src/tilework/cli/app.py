"""The commands and their options. Each imports its work when it runs, so that help is quick."""

import gc
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from click import (
    Abort,
    Choice,
    Context,
    FloatRange,
    Group,
    IntRange,
    argument,
    option,
    pass_context,
    version_option,
)
from click import group as command_group

F = TypeVar("F", bound=Callable[..., Any])

_DEVICES = "An id, a back end, 'gpu', 'cpu' or part of a name."
_POSITIVE = IntRange(min=1)


def _choice(name: str, values: str, help: str, default: str | None = None) -> Callable[[F], F]:
    return option(name, type=Choice(values.split()), default=default, show_default=True, help=help)


def _path(name: str, help: str, metavar: str = "FILE", **settings: Any) -> Callable[[F], F]:
    return option(name, type=Path, metavar=metavar, show_default=True, help=help, **settings)


_model = argument("path", type=Path, metavar="MODEL")
_sample = argument("sample", type=Path, required=False, metavar="[INPUT]")
_device = option("--device", help=f"{_DEVICES} Default: the best.")
_precision = _choice("--precision", "fp32 fp16", "How float tensors are stored.", "fp32")
_shapes = option(
    *("--shape", "shapes"),
    multiple=True,
    metavar="[NAME=]1,3,224,224",
    help="Sizes that the model leaves open. Repeatable.",
)
_json = option("--json", "as_json", is_flag=True, help="Print JSON, one line for each result.")
_force = option("--force", is_flag=True, help="Replace a file that Tilework did not write.")


def _job(command: F) -> F:
    """The options that every `Job` has."""
    return _device(_precision(_shapes(command)))


class _Commands(Group):
    def list_commands(self, ctx: Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: Context) -> Any:
        """Left to click, an interrupt would add a blank line to what the command has said."""
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            raise Abort from None


@command_group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@version_option(package_name="tilework", message="tilework %(version)s")
@pass_context
def app(context: Context) -> None:
    """Run neural networks on any OpenCL, OpenGL ES or Vulkan GPU.

    A MODEL is an ONNX or TFLite file. An INPUT is a photo, a .npy or a .npz file, and is made up
    where it may be left out.
    """
    from tilework.cli.progress import end_progress, show_progress

    show_progress()
    context.call_on_close(end_progress)


@app.command()
def devices() -> None:
    """List the devices, and say why a driver is missing."""
    from tilework.cli.devices import list_devices

    list_devices()


@app.command()
@_model
@_shapes
def inspect(path: Path, shapes: Sequence[str]) -> None:
    """Describe a model. Needs no device."""
    from tilework.cli.inspection import describe_model

    describe_model(path, list(shapes))


@app.command()
@_model
@argument("inputs", type=Path, nargs=-1, required=True, metavar="INPUT...")
@_path("--labels", "A text file with a label on each line.")
@option("--top", type=_POSITIVE, help="How many of the best to print.")
@option("--score", type=float, help="The score that a box must pass.")
@_choice("--detector", "ssd yolox yolov5 yolov8 yolov10 detr rtdetr none", "The boxes' layout.")
@_path("--output", "Save the outputs in a .npz or .npy, or draw a .png or .jpg.")
@_force
@_json
@_choice("--resize", "stretch crop letterbox", "How a photo gets the model's size.")
@option("--bgr", is_flag=True, help="The model wants blue first.")
@option("--mean", help="Subtracted from pixels of 0-255: one number, or one a channel.")
@option("--std", help="Divides the pixels after that. Give both or neither.")
@_job
def run(
    inputs: Sequence[Path],
    labels: Path | None,
    top: int | None,
    score: float | None,
    detector: str | None,
    output: Path | None,
    force: bool,
    as_json: bool,
    resize: str | None,
    bgr: bool,
    mean: str | None,
    std: str | None,
    **settings: Any,
) -> int:
    """Run a model on photos, folders of them, or arrays."""
    from tilework.cli.findings import Wanted
    from tilework.cli.job import Job
    from tilework.cli.photos import PhotoOptions
    from tilework.cli.running import run_files

    job = Job(**settings, photo_options=PhotoOptions(resize, bgr, mean, std))
    return run_files(
        job, list(inputs), labels, Wanted(top, score, detector), output, force, as_json
    )


@app.command()
@_model
@argument("prompt", required=False)
@option("--max-tokens", type=IntRange(min=0), help="The longest answer.")
@option("--temperature", type=FloatRange(min=0), default=0, help="0 takes the likeliest token.")
@option("--top-k", type=_POSITIVE, help="Draw from so many tokens.")
@option("--top-p", type=float, help="Draw from this share of the probability.")
@option("--seed", type=int, help="Makes the draws repeatable.")
@option("--system", help="A system message.")
@_device
@_precision
def generate(
    path: Path,
    prompt: str | None,
    max_tokens: int | None,
    system: str | None,
    device: str | None,
    precision: str,
    **drawing: Any,
) -> int:
    """Answer a message with a language model, or chat.

    MODEL is a GGUF file, or a folder from ONNX Runtime GenAI. Without a PROMPT, it is a chat.
    """
    # NumPy multiplies nothing here, and its idle threads would spin through the start.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Threads that load the model share short calls, and each would wait 5 ms for its next turn.
    sys.setswitchinterval(2e-4)
    # A start makes many objects and no garbage. Looking for some would take a tenth of its time.
    gc.disable()
    try:
        from tilework.cli import generation
        from tilework.language import LanguageModel
        from tilework.language.sampling import Sampling

        sampling = Sampling(**drawing)
        loaded = LanguageModel(path, device=device, precision=precision)
        gc.freeze()
    finally:
        gc.enable()
    return generation.generate(loaded, prompt, system, max_tokens, sampling)


@app.command()
@_model
@_sample
@option("--runs", type=_POSITIVE, help="How many runs to time. Default: two seconds' worth.")
@_json
@_job
def bench(sample: Path | None, runs: int | None, as_json: bool, **settings: Any) -> None:
    """Measure latency, throughput, first-result time and memory."""
    from tilework.cli import measuring
    from tilework.cli.job import Job

    measuring.bench(Job(**settings), sample, runs, as_json)


@app.command()
@_model
@_sample
@_path("--trace", "Write a trace that Perfetto opens.")
@_force
@_job
def profile(sample: Path | None, trace: Path | None, force: bool, **settings: Any) -> None:
    """Show where the time goes, step by step."""
    from tilework.cli import measuring
    from tilework.cli.job import Job

    measuring.profile(Job(**settings), sample, trace, force)


@app.command()
@_model
@_sample
@_choice("--mode", "rapid normal exhaustive", "How widely to search.", "normal")
@option("--budget", type=FloatRange(min=0), help="Stop after this many seconds.")
@_job
def tune(sample: Path | None, mode: str, budget: float | None, **settings: Any) -> None:
    """Find and store the fastest kernels for this device."""
    from tilework.cli import measuring
    from tilework.cli.job import Job

    measuring.tune(Job(**settings), sample, mode, budget)


@app.command()
@_model
@_sample
@_job
def verify(sample: Path | None, **settings: Any) -> int:
    """Compare this device with the reference, step by step."""
    from tilework.cli import measuring
    from tilework.cli.job import Job

    return measuring.verify(Job(**settings), sample)


@app.command()
@_model
@_sample
@option("--target", required=True, metavar="NAME", help="A family of GPUs, such as mali-g610.")
@_path("--output", "The folder to write into.", "DIR", required=True)
@_choice("--backend", "gles opencl vulkan", "Whose dialect to write.", "gles")
@_force
@_precision
@_shapes
def kernels(
    sample: Path | None, target: str, output: Path, backend: str, force: bool, **settings: Any
) -> None:
    """Write the kernels that a GPU would get untuned. Needs no device."""
    from tilework.cli.job import Job
    from tilework.cli.kernels import write_kernels

    write_kernels(Job(device="reference", **settings), sample, target, backend, output, force)


@app.command()
@_path("--output", "The page.", default="tilework-report.md")
@_force
@option("--device", help=f"{_DEVICES} Default: all.")
def report(output: Path, force: bool, device: str | None) -> int:
    """Test and time the devices, and write a page about them. Sends nothing."""
    from tilework.cli.report.command import write_report

    return write_report(output, force, device)


@app.group(cls=_Commands, invoke_without_command=True)
@pass_context
def cache(context: Context) -> None:
    """Show, clear, export or import the cache."""
    if context.invoked_subcommand is None:
        context.invoke(show_cache)


@cache.command("show")
def show_cache() -> None:
    """Show where the cache is and what it holds."""
    from tilework.cli import caching

    caching.describe()


@cache.command("clear")
def clear_cache() -> None:
    """Remove every tuned choice and binary."""
    from tilework.cli import caching

    caching.clear()


@cache.command("export")
@argument("file", type=Path)
@argument("models", type=Path, nargs=-1, metavar="[MODEL]...")
@_force
@_job
def export_cache(file: Path, models: Sequence[Path], force: bool, **settings: Any) -> None:
    """Write the cache to one file that other boards can use.

    With models, it holds only what those need.
    """
    from tilework.cli import caching
    from tilework.cli.job import Job

    caching.export(file, [Job(model, **settings) for model in models], force)


@cache.command("import")
@argument("file", type=Path)
def import_cache(file: Path) -> None:
    """Add an exported file to the cache."""
    from tilework.cli import caching

    caching.merge(file)
