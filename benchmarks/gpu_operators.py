"""Single operators on tensors that stay on an NVIDIA GPU, beside PyTorch and CuPy."""

import itertools
import math
from dataclasses import replace
from functools import partial
from unittest import mock

import cupy
import torch
from harness import Row, check, empty_cache, faster, in_turns, median_seconds, operator_times
from shapes import REDUCTION_TYPES, reduction_shapes

import tilework as tw

torch.backends.cuda.matmul.allow_tf32 = False

_GIB = 1 << 30
_TOLERANCES = {"float32": 1e-5, "float16": 2e-3}
_BANDWIDTH = "read bandwidth"


def reductions(options):
    bandwidth = _read_bandwidth()
    for dtype in REDUCTION_TYPES:
        flat = _random((_GIB // getattr(torch, dtype).itemsize,), dtype)
        resident = tw.tensor(flat.cpu().numpy(), device=options.device)
        shapes = reduction_shapes(len(flat), 16384).items()
        for kind, (label, (shape, axis)) in itertools.product(("sum", "argmax"), shapes):
            if options.only in (case := f"{kind} {dtype}, {label}"):
                yield _reduction(
                    case,
                    kind,
                    flat.view(shape),
                    resident.reshape(shape),
                    axis,
                    bandwidth,
                    options.effort,
                )


def fully_connected(options):
    bandwidth = _read_bandwidth()
    for dtype in REDUCTION_TYPES:
        depth = 16384
        weights = _random((_GIB // depth // getattr(torch, dtype).itemsize, depth), dtype)
        x = _random((1, depth), dtype)
        want = torch.cat([part.double() @ x[0].double() for part in weights.split(4096)])[None]
        operands = [tw.tensor(t.cpu().numpy(), device=options.device) for t in (x, weights)]
        times = _times(lambda x, w: tw.fully_connected(x, w), operands, want, dtype, options.effort)
        yield _share(f"fully_connected {dtype}", _GIB, times, bandwidth, {})


def gemm(options):
    size, work = 4096, 2 * 4096**3 / 1e12
    targets = {"float32": 0.85, "float16": 0.6, "int8": 0.85}
    if options.device.backend == "vulkan":
        targets = {"float16": 0.4, "int8": 0.4}
    for dtype, target in targets.items():
        a, b = (_random((size, size), dtype) for _ in "ab")
        ours, theirs = (
            (tw.matmul_integer, torch._int_mm) if dtype == "int8" else (tw.matmul, torch.mm)
        )
        operands = [tw.tensor(t.cpu().numpy(), device=options.device) for t in (a, b)]
        untuned, tuned = _times(
            lambda a, b, ours=ours: ours(a, b),
            operands,
            a.double() @ b.double(),
            dtype,
            options.effort,
        )
        # cuBLAS is timed on both layouts of `b`, and the faster counts.
        peer = min(_peer_seconds(theirs, a, layout) for layout in (b, b.T.contiguous().T))
        extra = {"untuned": work / untuned}
        yield Row(
            f"GEMM {dtype}",
            "TOP/s",
            work / tuned,
            "cuBLAS",
            work / peer,
            peer / tuned,
            target,
            extra,
        )


def half_arithmetic(options):
    """A large convolution in halves, beside the same in floats. Neither uses the matrix units.

    Neither is tuned, because Winograd would then take the place of both.
    """
    can, side, channels = options.device.capabilities, 56, 256
    plain = replace(can, features=can.features - {"matrix", "warpgroup"}, matrix_shapes=())
    x = _random((32, side, side, channels), "float16")
    weights = _random((channels, 3, 3, channels), "float16")
    planes = (t.permute(0, 3, 1, 2).double() for t in (x, weights))
    want = torch.conv2d(*planes, padding=1).permute(0, 2, 3, 1).cpu().numpy()
    runs = []
    with mock.patch.object(options.device, "_capabilities", plain), empty_cache():
        for precision, dtype in {"fp16": "float16", "fp32": "float32"}.items():
            image, filters = (t.cpu().numpy().astype(dtype) for t in (x, weights))
            layer = partial(lambda x, w: tw.conv2d(x, w, padding="same"), w=filters)
            model = tw.compile(layer, device=options.device, precision=precision)
            runs.append(partial(model, tw.tensor(image, device=options.device)))
            check(runs[-1]().numpy(), want, _TOLERANCES[dtype])
        halves, floats = in_turns(runs, 0, finish=options.device.finish, calls=10)
    case = f"3x3 convolution of halves, {options.device.backend}"
    # The aim is for the card's default back end.
    target = 1.4 if options.device.backend == "opencl" else None
    yield faster(case, halves, "The same in fp32", floats, target)


def _reduction(case, kind, x, resident, axis, bandwidth, effort):
    dtype = resident.dtype.name
    if kind == "argmax":
        want = x.argmax(axis)
    elif x.is_floating_point():
        want = x.sum(axis, dtype=torch.float64)
    else:
        want = x.sum(axis)
    operator = getattr(tw, kind)
    result = dtype if want.is_floating_point() else "int64"
    times = _times(lambda x: operator(x, axis), [resident], want, result, effort)
    moved = _GIB + want.numel() * getattr(torch, result).itemsize
    if (backend := resident.device.backend) != "opencl":
        row = _share(case, moved, times, bandwidth, {})
        return row._replace(target=None) if backend == "gles" else row
    peers = {
        "PyTorch": _peer_seconds(getattr(torch, kind), x, axis),
        "CuPy": _peer_seconds(getattr(cupy, kind), cupy.from_dlpack(x), axis, calls=1),
    }
    return _share(case, moved, times, bandwidth, peers)


def _share(case, moved, times, bandwidth, peers):
    untuned, tuned = times
    extra = {name: moved / seconds / 1e9 for name, seconds in {"untuned": untuned, **peers}.items()}
    rate = moved / tuned / 1e9
    return Row(case, "GB/s", rate, _BANDWIDTH, bandwidth, rate / bandwidth, 0.8, extra)


def _times(function, operands, want, dtype, effort):
    want, tolerance = want.cpu().numpy(), _TOLERANCES.get(dtype, 0)
    return operator_times(function, operands, want, tolerance, seconds=0, calls=10, effort=effort)[
        :2
    ]


def _peer_seconds(function, *arguments, calls=10):
    return median_seconds(lambda: function(*arguments), torch.cuda.synchronize, calls, at_least=0)


def _read_bandwidth():
    """In GB/s: the rate of PyTorch's flat sum of floats."""
    return _GIB / _peer_seconds(torch.sum, _random((_GIB // 4,), "float32")) / 1e9


def _random(shape, dtype):
    """The sum of all the floats is near 2**14: it fits a half, and does not cancel."""
    kind = getattr(torch, dtype)
    if kind.is_floating_point:
        return (torch.randn(shape, device="cuda") * 0.25 + 2**14 / math.prod(shape)).to(kind)
    limits = torch.iinfo(kind)
    return torch.randint(limits.min, limits.max + 1, shape, dtype=kind, device="cuda")
