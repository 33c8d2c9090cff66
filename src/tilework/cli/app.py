"""The commands and their options. Each imports its work when it runs, so that help is quick."""

import gc
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option, Typer

Precision = StrEnum("Precision", ["fp32", "fp16"])
Mode = StrEnum("Mode", ["rapid", "normal", "exhaustive"])
Backend = StrEnum("Backend", ["gles", "opencl", "vulkan"])
Resize = StrEnum("Resize", ["stretch", "crop", "letterbox"])
Detector = StrEnum("Detector", "ssd yolox yolov5 yolov8 yolov10 detr rtdetr none")

ModelPath = Annotated[Path, Argument(metavar="MODEL", help="An ONNX or TFLite file.")]
Sample = Annotated[
    Path | None, Argument(metavar="[INPUT]", help="A photo, .npy or .npz. Made up if absent.")
]
DeviceName = Annotated[
    str | None, Option(help="An id, a back end, 'gpu', 'cpu' or part of a name. Default: the best.")
]
Storage = Annotated[Precision, Option(help="How float tensors are stored.")]
Shapes = Annotated[
    list[str] | None,
    Option(metavar="[NAME=]1,3,224,224", help="Sizes that the model leaves open. Repeatable."),
]
AsJson = Annotated[bool, Option("--json", help="Print JSON, one line for each result.")]
Force = Annotated[bool, Option("--force", help="Replace a file that Tilework did not write.")]

app = Typer(
    help="Run neural networks on any OpenCL, OpenGL ES or Vulkan GPU.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
cache_app = Typer(help="Show, clear, export or import the cache.", rich_markup_mode=None)
app.add_typer(cache_app, name="cache")


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"tilework {version('tilework')}")
        raise Exit


@app.callback()
def options(
    context: Context,
    version: Annotated[
        bool, Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    from tilework.cli.progress import end_progress, show_progress

    show_progress()
    context.call_on_close(end_progress)


@app.command()
def devices() -> None:
    """List the devices, and say why a driver is missing."""
    from tilework.cli.devices import list_devices

    list_devices()


@app.command()
def inspect(model: ModelPath, shape: Shapes = None) -> None:
    """Describe a model. Needs no device."""
    from tilework.cli.inspection import describe_model

    describe_model(model, shape or [])


@app.command()
def run(
    model: ModelPath,
    inputs: Annotated[
        list[Path], Argument(metavar="INPUT...", help="Photos, folders, .npy and .npz files.")
    ],
    labels: Annotated[Path | None, Option(help="A text file with a label on each line.")] = None,
    top: Annotated[int | None, Option(min=1, help="How many of the best to print.")] = None,
    score: Annotated[float | None, Option(help="The score that a box must pass.")] = None,
    detector: Annotated[Detector | None, Option(help="The layout of the boxes.")] = None,
    output: Annotated[
        Path | None, Option(help="Save the outputs in a .npz or .npy, or draw a .png or .jpg.")
    ] = None,
    force: Force = False,
    as_json: AsJson = False,
    resize: Annotated[Resize | None, Option(help="How a photo gets the model's size.")] = None,
    bgr: Annotated[bool, Option("--bgr", help="The model wants blue first.")] = False,
    mean: Annotated[
        str | None, Option(help="Subtracted from pixels of 0-255: one number, or one a channel.")
    ] = None,
    std: Annotated[
        str | None, Option(help="Divides the pixels after that. Give both or neither.")
    ] = None,
    device: DeviceName = None,
    precision: Storage = Precision.fp32,
    shape: Shapes = None,
) -> int:
    """Run a model on photos or arrays."""
    from tilework.cli.findings import Wanted
    from tilework.cli.job import Job
    from tilework.cli.photos import PhotoOptions
    from tilework.cli.running import run_files

    job = Job(model, device, precision, shape, PhotoOptions(resize, bgr, mean, std))
    return run_files(job, inputs, labels, Wanted(top, score, detector), output, force, as_json)


@app.command()
def generate(
    model: Annotated[
        Path, Argument(metavar="MODEL", help="A GGUF file, or a folder from ONNX Runtime GenAI.")
    ],
    prompt: Annotated[
        str | None, Argument(metavar="[PROMPT]", help="One message. Without it, a chat.")
    ] = None,
    max_tokens: Annotated[int | None, Option(min=0, help="The longest answer.")] = None,
    temperature: Annotated[float, Option(min=0, help="0 takes the likeliest token.")] = 0,
    top_k: Annotated[int | None, Option(min=1, help="Draw from so many tokens.")] = None,
    top_p: Annotated[float | None, Option(help="Draw from this share of the probability.")] = None,
    seed: Annotated[int | None, Option(help="Makes the draws repeatable.")] = None,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    device: DeviceName = None,
    precision: Storage = Precision.fp32,
) -> int:
    """Answer a message with a language model, or chat."""
    # A start makes many objects and no garbage. Looking for some would take a tenth of its time.
    gc.disable()
    try:
        from tilework.cli import generation
        from tilework.language import LanguageModel
        from tilework.language.sampling import Sampling

        sampling = Sampling(temperature, top_k, top_p, seed)
        loaded = LanguageModel(model, device=device, precision=precision.value)
        gc.freeze()
    finally:
        gc.enable()
    return generation.generate(loaded, prompt, system, max_tokens, sampling)


@app.command()
def bench(
    model: ModelPath,
    sample: Sample = None,
    runs: Annotated[
        int | None, Option(min=1, help="How many runs to time. Default: two seconds' worth.")
    ] = None,
    as_json: AsJson = False,
    device: DeviceName = None,
    precision: Storage = Precision.fp32,
    shape: Shapes = None,
) -> None:
    """Measure latency, throughput, first-result time and memory."""
    from tilework.cli import measuring
    from tilework.cli.job import Job

    measuring.bench(Job(model, device, precision, shape), sample, runs, as_json)


@app.command()
def profile(
    model: ModelPath,
    sample: Sample = None,
    trace: Annotated[Path | None, Option(help="Write a trace that Perfetto opens.")] = None,
    force: Force = False,
    device: DeviceName = None,
    precision: Storage = Precision.fp32,
    shape: Shapes = None,
) -> None:
    """Show where the time goes, step by step."""
    from tilework.cli import measuring
    from tilework.cli.job import Job

    measuring.profile(Job(model, device, precision, shape), sample, trace, force)


@app.command()
def tune(
    model: ModelPath,
    sample: Sample = None,
    mode: Annotated[Mode, Option(help="How widely to search.")] = Mode.normal,
    budget: Annotated[float | None, Option(min=0, help="Stop after this many seconds.")] = None,
    device: DeviceName = None,
    precision: Storage = Precision.fp32,
    shape: Shapes = None,
) -> None:
    """Find and store the fastest kernels for this device."""
    from tilework.cli import measuring
    from tilework.cli.job import Job

    measuring.tune(Job(model, device, precision, shape), sample, mode.value, budget)


@app.command()
def verify(
    model: ModelPath,
    sample: Sample = None,
    device: DeviceName = None,
    precision: Storage = Precision.fp32,
    shape: Shapes = None,
) -> int:
    """Compare this device with the reference, step by step."""
    from tilework.cli import measuring
    from tilework.cli.job import Job

    return measuring.verify(Job(model, device, precision, shape), sample)


@app.command()
def kernels(
    model: ModelPath,
    target: Annotated[str, Option(metavar="NAME", help="A family of GPUs, such as mali-g610.")],
    output: Annotated[Path, Option(metavar="DIR", help="The folder to write into.")],
    sample: Sample = None,
    backend: Annotated[Backend, Option(help="Whose dialect to write.")] = Backend.gles,
    force: Force = False,
    precision: Storage = Precision.fp32,
    shape: Shapes = None,
) -> None:
    """Write the kernels that a GPU would get untuned. Needs no device."""
    from tilework.cli.job import Job
    from tilework.cli.kernels import write_kernels

    job = Job(model, "reference", precision, shape)
    write_kernels(job, sample, target, backend.value, output, force)


@app.command()
def report(
    output: Annotated[Path, Option(metavar="FILE", help="The page.")] = Path("tilework-report.md"),
    force: Force = False,
    device: Annotated[
        str | None, Option(help="An id, a back end, 'gpu', 'cpu' or part of a name. Default: all.")
    ] = None,
) -> int:
    """Test and time the devices, and write a page about them. Sends nothing."""
    from tilework.cli.report.command import write_report

    return write_report(output, force, device)


@cache_app.callback(invoke_without_command=True)
def cache(context: Context) -> None:
    if context.invoked_subcommand is None:
        show_cache()


@cache_app.command("show")
def show_cache() -> None:
    """Show where the cache is and what it holds."""
    from tilework.cli import caching

    caching.describe()


@cache_app.command("clear")
def clear_cache() -> None:
    """Remove every tuned choice and binary."""
    from tilework.cli import caching

    caching.clear()


@cache_app.command("export")
def export_cache(
    file: Annotated[Path, Argument(metavar="FILE", help="The file to write.")],
    models: Annotated[
        list[Path] | None, Argument(metavar="[MODEL]...", help="Only what these models need.")
    ] = None,
    force: Force = False,
    device: DeviceName = None,
    precision: Storage = Precision.fp32,
    shape: Shapes = None,
) -> None:
    """Write the cache to one file that other boards can use."""
    from tilework.cli import caching
    from tilework.cli.job import Job

    caching.export(file, [Job(model, device, precision, shape) for model in models or []], force)


@cache_app.command("import")
def import_cache(file: Annotated[Path, Argument(metavar="FILE", help="An export.")]) -> None:
    """Add an exported file to the cache."""
    from tilework.cli import caching

    caching.merge(file)
