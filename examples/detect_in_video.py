"""Finds objects in a video with YOLOX, decoding the next frames while the device works.

MODEL is a YOLOX export such as yolox_nano.onnx, and VIDEO is a file or a stream's URL. Each line is
a frame's number, and for each object its class, its score and its box in pixels.
"""

import argparse
import functools
import os
import sys
import time
from collections import deque
from pathlib import Path
from queue import SimpleQueue
from threading import Thread

import av
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from detect_objects import detector

import tilework as tw

# On a CPU, a thread that wakes displaces one of the device's, so work comes in bursts.
BURST = 8
# Each of FFmpeg's threads holds a frame back, and by default there is one for each core.
CODEC_THREADS = min(4, os.cpu_count() or 1)
PATIENCE_SECONDS = 15


def unless_damaged(packet):
    """A network loses packets, and a stream may be joined between two key frames."""
    try:
        return packet.decode()
    except av.FFmpegError:
        print("warning: a damaged frame is skipped", file=sys.stderr)
        return []


def decoded(source):
    # FFmpeg would take the start of "12:30.mp4" for a protocol.
    url = f"file:{source}" if ":" in source and os.path.exists(source) else source  # noqa: PTH110
    with av.open(url, timeout=PATIENCE_SECONDS, metadata_errors="replace") as container:
        video, count, is_cut = container.streams.best("video"), 0, False
        if video is None or video.codec_context is None:
            raise OSError(f"{source} has no video that FFmpeg can decode")
        video.thread_type, video.thread_count = "AUTO", CODEC_THREADS
        for packet in container.demux():
            is_cut = packet.is_corrupt if packet.size else is_cut
            if packet.stream is video:
                for frame in unless_damaged(packet):
                    count += 1
                    yield frame
                if not packet.buffer_ptr:
                    break  # That flushed the decoder. PyAV fails to flush tracks that began late.
        # A trimmed file also plays fewer frames than it counts, but its last packet is whole.
        if not count or (is_cut and count < video.frames):
            raise OSError(f"{source} cannot be decoded beyond frame {count}")


def ahead(frames):
    """A thread takes the next frames, while the caller submits these and uses their results."""
    ready, wanted = SimpleQueue(), SimpleQueue()

    def fill():
        try:
            while wanted.get():
                for _ in range(BURST):
                    ready.put(next(frames, None))
        except Exception as error:
            ready.put(error)

    Thread(target=fill, daemon=True).start()
    try:
        wanted.put(True)
        for number, frame in enumerate(iter(ready.get, None)):
            if isinstance(frame, Exception):
                raise frame
            if number % BURST == BURST // 2:
                wanted.put(True)
            yield frame
    finally:
        wanted.put(False)


def frames_of(source):
    """Each frame in I420, as most codecs leave it, and the coding that makes a picture of it."""
    reformatter = VideoReformatter()
    for frame in ahead(decoded(source)):
        width, height, turns = frame.width, frame.height, round(frame.rotation / 90) % 4
        frame = reformatter.reformat(frame, width + width % 2, height + height % 2, "yuv420p")
        standard = "bt709" if frame.colorspace == Colorspace.ITU709 else "bt601"
        yield frame.to_ndarray(), (standard, frame.color_range == ColorRange.JPEG, turns)


def video_detector(model):
    """For each coding, one plan from I420 to boxes, which spares the host the conversion to RGB."""
    detect = detector(model)

    @functools.cache
    def for_coding(standard, full_range, quarter_turns):
        def candidates(frame):
            picture = tw.yuv_to_rgb(frame, "i420", standard=standard, full_range=full_range)
            for _ in range(quarter_turns):
                picture = picture.transpose(1, 0, 2)[::-1]
            return detect(picture)

        return tw.compile(candidates, device=model.device)

    return for_coding


def stream(detector_for, frames):
    """Each frame's results, in order. Only a few frames wait, so memory stays constant."""
    waiting = deque()
    try:
        for frame, coding in frames:
            model = detector_for(*coding)
            # Each frame is a new array, which nothing changes.
            waiting.append(model.submit({"frame": frame}, copy=False))
            # A few even out a GPU's short calls. On a CPU, this thread sleeps through a burst.
            most, awaited = (BURST, -2) if model.device.kind == "cpu" else (3, 0)
            if len(waiting) > most:
                waiting[awaited].result()
            while waiting and waiting[0].done():
                yield waiting.popleft().result()
    except (av.FFmpegError, OSError):
        # The frames before a video breaks off still count.
        yield from (x.result() for x in waiting)
        raise
    yield from (x.result() for x in waiting)


def print_objects(detector_for, source):
    number = 0
    for number, found in enumerate(stream(detector_for, frames_of(source))):
        if not number:
            start = time.perf_counter()  # The first frame compiles the kernels.
        boxes, scores, classes = found.values()
        # On the host, so that it does not wait behind the frames that are on the device.
        on_host = tw.tensor(boxes, device="reference")
        kept = tw.nms(on_host, scores, iou=0.45, score=0.3, limit=50, classes=classes).numpy()
        objects = (f"{classes[n]} {scores[n]:.2f} {[*map(round, boxes[n])]}" for n in kept)
        print(f"{number}:", "; ".join(objects), flush=True)
    if number:
        print(f"{number / (time.perf_counter() - start):.1f} frames a second", file=sys.stderr)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("video")
    parser.add_argument("--device")
    options = parser.parse_args()
    try:
        model = tw.load(options.model, device=options.device)
        print_objects(video_detector(model), options.video)
    except av.ExitError:
        sys.exit(f"error: {options.video} sent nothing for {PATIENCE_SECONDS} seconds")
    except av.FFmpegError as error:
        sys.exit(f"error: {options.video}: {error.strerror}")
    except BrokenPipeError:
        sys.stdout = sys.stderr = None  # The reader has left, so there is nothing to flush at exit.
    except (tw.Error, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
