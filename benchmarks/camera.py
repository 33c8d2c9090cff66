"""From a camera to boxes: operators on a 1080p frame beside OpenCV, NMS, and a video."""

import math
import sys
import tempfile
import timeit
from collections import deque
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from harness import Row, faster, in_turns

import tilework as tw

HEIGHT, WIDTH = 1080, 1920
# A GPU takes a millisecond for each, and a decoder ten to start.
_FRAMES = 200


def cases():
    """Each one's name, input, function and OpenCV's function."""
    noise = partial(np.random.default_rng(0).integers, 0, 256, dtype="uint8")
    planar, packed = noise((HEIGHT * 3 // 2, WIDTH)), noise((HEIGHT, WIDTH, 2))
    for name, frame in (("nv12", planar), ("i420", planar), ("yuyv", packed)):
        code = getattr(cv2, f"COLOR_YUV2RGB_{name.upper()}")
        yield name, frame, partial(tw.yuv_to_rgb, format=name), partial(cv2.cvtColor, code=code)
    image = noise((1, HEIGHT, WIDTH, 3))
    for size in ((360, 640), (234, 416)):
        yield (
            f"area resize to {size[1]}x{size[0]}",
            image,
            partial(tw.resize, size=size, mode="area"),
            lambda x, size=size: cv2.resize(x[0], size[::-1], interpolation=cv2.INTER_AREA),
        )
    turn = cv2.getRotationMatrix2D((400, 300), 10, 0.5).astype("float32")
    tilt = np.float32([*turn, [1e-4, 5e-5, 1]])
    for name, matrix, ours, theirs in (
        ("affine", turn, tw.warp_affine, cv2.warpAffine),
        ("perspective", tilt, tw.warp_perspective, cv2.warpPerspective),
    ):
        yield (
            f"{name} warp to 640x640",
            image,
            partial(ours, matrix=matrix, size=640),
            lambda x, matrix=matrix, theirs=theirs: theirs(x[0], matrix, (640, 640)),
        )
    boxes = np.int32([[90 * n, 40 * n, 90 * n + 300, 40 * n + 400] for n in range(16)])
    yield (
        "16 crops to 224x224",
        image,
        partial(tw.crop_and_resize, boxes=boxes, size=224),
        lambda x: [cv2.resize(x[0, b:d, a:c], (224, 224)) for a, b, c, d in boxes],
    )


def operators(options):
    """On a device's tensors, as in a model's plan."""
    for name, array, ours, theirs in _checked(options):
        runs = partial(ours, tw.tensor(array, device=options.device)), partial(theirs, array)
        mine, peer = in_turns(runs, 1, finish=options.device.finish)
        yield faster(name, mine, "OpenCV", peer, 0.5)


def operators_on_arrays(options):
    """Each as a model of its own, from an array to an array."""
    for name, array, ours, theirs in _checked(options):
        with tw.compile(lambda x: ours(x), device=options.device) as model:  # noqa: B023
            mine, peer = in_turns((partial(model, array), partial(theirs, array)), 1)
        yield faster(name, mine, "OpenCV", peer, 0.5)


def _checked(options):
    for name, array, ours, theirs in cases():
        if options.only in name:
            got = ours(tw.tensor(array, device=options.device)).numpy()
            assert np.abs(got.astype(int) - theirs(array)).max() <= 1, name
            yield name, array, ours, theirs


def suppression(options):
    """The boxes are equally dense, so ten times as many have ten times as many overlaps.

    They must also be sorted, and the target allows for that growth.
    """

    def run(count):
        rng = np.random.default_rng(0)
        corners = rng.uniform(0, 20 * count**0.5, (count, 2))
        boxes = np.hstack([corners, corners + rng.uniform(10, 80, (count, 2))])
        boxes, scores = (tw.tensor(x, device=options.device) for x in (boxes, rng.random(count)))
        return partial(tw.nms, boxes, scores, iou=0.45, score=0, limit=count)

    few, many = (1e3 * x for x in in_turns([run(3_000), run(30_000)], 1))
    ratio, target = 10 * few / many, math.log(3_000, 30_000)
    yield Row("NMS of 30,000 boxes", "ms", many, "ten times 3,000", 10 * few, ratio, target)


def video(options):
    """The example's stream, beside the slower of decoding alone and inference alone."""
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    from detect_in_video import frames_of, stream, video_detector

    network = tw.load(options.models / "onnx/yolox_nano.onnx", device=options.device)
    detector_for = video_detector(network)
    photo = cv2.resize(cv2.imread(str(options.models / "inputs/coffee.png")), (1280, 720))
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/video.mp4"
        writer = cv2.VideoWriter(path, cv2.VideoWriter.fourcc(*"mp4v"), 30, (1280, 720))
        for number in range(_FRAMES):
            writer.write(np.roll(photo, 8 * number, 1))
        writer.release()
        ((frame, coding),) = deque(frames_of(path), 1)
        model = detector_for(*coding)
        (last,) = deque(stream(detector_for, frames_of(path)), 1)
        assert all(map(np.array_equal, last.values(), model(frame)))
        runs = (
            lambda: deque(stream(detector_for, frames_of(path)), 0),
            lambda: deque(frames_of(path), 0),
            lambda: [model(frame) for _ in range(_FRAMES)],
        )
        turns = [[timeit.timeit(run, number=1) / _FRAMES for run in runs] for _ in range(9)]
    both, decoding, inference = np.median(turns, axis=0).tolist()
    case, slower = "YOLOX-Nano on 720p, a frame", max(decoding, inference)
    yield faster(case, both, "the slower part", slower, 0.9, decoding=decoding, inference=inference)
