"""The examples for video. The servers listen only on the loopback, or in the test's folder."""

import importlib
import importlib.util
import json
import os
import re
import struct
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from support.commands import ROOT, execute, mirror, saved
from support.environment import missing, open_device

EXAMPLES = ROOT / "examples"


@pytest.fixture
def zmq():
    if not importlib.util.find_spec("zmq"):
        missing("pyzmq is not installed")
    return importlib.import_module("zmq")


@pytest.fixture
def server(zmq, tmp_path):
    """Gives its folder, where the default socket is."""
    (folder := tmp_path / "server").mkdir()
    with subprocess.Popen(
        [sys.executable, EXAMPLES / "serve_frigate.py"],
        cwd=folder,
        env=os.environ | {"TILEWORK_DEVICE": "reference"},
        stdout=subprocess.PIPE,
    ) as process:
        try:
            assert process.stdout.readline().startswith(b"listening on ipc://")
            yield folder
        finally:
            process.kill()


def test_the_server_outlives_bad_requests(zmq, server, tmp_path, monkeypatch):
    table = np.zeros((1, 3, 8, 7), "float32")
    model = saved(tmp_path / "m.tflite", mirror(table.shape, "float32")).read_bytes()
    frame = {"shape": table.shape, "dtype": "float32", "model_type": "yolox"}
    monkeypatch.chdir(server)
    with zmq.Context() as context, context.socket(zmq.REQ) as socket:
        socket.rcvtimeo, socket.linger = 60_000, 0
        socket.connect("ipc://tilework-detector.sock")

        def ask(header, *data):
            text = header if isinstance(header, bytes) else json.dumps(header).encode()
            socket.send_multipart([text, *data])
            return json.loads(socket.recv())

        assert "no model" in ask(frame, table.tobytes())["error"]
        assert not ask({"model_request": True, "model_name": "../m.tflite"})["model_available"]
        assert ask({"model_data": True, "model_name": "../new.tflite"}, model)["model_loaded"]
        for request in [
            [b"\xff"],
            [[1], b""],
            [frame],
            [frame, b"short"],
            [frame | {"dtype": "object"}, table.tobytes()],
            [frame | {"model_type": "other"}, table.tobytes()],
            [frame, table.tobytes()],
            [{"model_data": True, "model_name": "broken"}, b"no model"],
        ]:
            assert list(ask(*request)) == ["error"]
        assert ask({"model_request": True, "model_name": "../new.tflite"})["model_loaded"]
    files = sorted(path.name for path in tmp_path.rglob("*"))
    assert files == ["m.tflite", "server", "tilework-detector.sock"]


@pytest.fixture
def frigate(zmq, monkeypatch):
    """The server's module."""
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("serve_frigate")


def rows_for(frigate, monkeypatch, kind, outputs):
    monkeypatch.setattr(frigate, "run", lambda *_: (list(map(np.float32, outputs)), (64, 32)))
    detector, header = frigate.Detector(), {"shape": [1], "dtype": "uint8", "model_type": kind}
    detector.model = object()
    return np.frombuffer(detector.answer([json.dumps(header), b"\0"]), "float32").reshape(20, 6)


def heads():
    """The box is the second of its cell, at the stride of 8, whose prior is 19 by 36."""
    cells = np.zeros((3, 7, 4, 8))
    cells[1, :, 2, 2] = 0.5, 0.25, (24 / 19) ** 0.5 / 2, (16 / 36) ** 0.5 / 2, 1, 0, 0.8
    return [cells.reshape(1, 21, 4, 8), np.zeros((1, 21, 2, 4)), np.zeros((1, 21, 1, 2))]


@pytest.mark.parametrize(
    ("kind", "outputs"),
    [
        ("ssd", [[[[0.25, 0.125, 0.75, 0.5]]], [[1]], [[0.8]], [1]]),
        ("yologeneric", [np.transpose([[[20, 16, 24, 16, 0, 0.8]] * 7], (0, 2, 1))]),
        ("yologeneric", heads()),
        ("yolonas", [[[0, 8, 8, 32, 24, 0.8, 1], [0, 0, 0, 9, 9, 0.9, -1]]]),
        ("dfine", [[[1]], [[[8, 8, 32, 24]]], [[0.8]]]),
        ("rfdetr", [[[[0.3125, 0.5, 0.375, 0.5]]], np.log([[[0.1, 0.1, 0.8]]])]),
    ],
)
def test_frigates_model_types(frigate, monkeypatch, kind, outputs):
    rows = rows_for(frigate, monkeypatch, kind, outputs)
    np.testing.assert_allclose(rows, [[1, 0.8, 0.25, 0.125, 0.75, 0.5]] + [[0] * 6] * 19, 1e-6)


@pytest.mark.parametrize(
    ("kind", "outputs", "scores"),
    [
        ("ssd", [[[[0, 0, 1, 1], [0, 0, 1, 0.5]]], [[1, 1]], [[0.75, 0.5]], [2]], [0.75, 0.5]),
        ("yolonas", [[[0, 0, 0, 8, 8, 0.75, 1], [0, 0, 0, 8, 4, 0.5, 1]]], [0.75, 0.5]),
        ("dfine", [[[2, 7]], [[[0, 0, 8, 8], [0, 0, 8, 4]]], [[0.75, 0.5]]], [0.75, 0]),
    ],
)
def test_overlapping_boxes_are_kept_as_in_frigate(frigate, monkeypatch, kind, outputs, scores):
    assert rows_for(frigate, monkeypatch, kind, outputs)[:2, 1].tolist() == scores


def test_the_server_answers_while_kernels_compile(frigate, monkeypatch, tmp_path):
    compiled, found = threading.Event(), np.float32([[0, 0, 0, 8, 8, 0.75, 1]])
    monkeypatch.setenv("TILEWORK_DEVICE", "reference")
    monkeypatch.setattr(frigate, "run", lambda *_: compiled.wait(60) and ([found], (8, 8)))
    monkeypatch.setattr(frigate, "MODEL_SECONDS", 0)
    monkeypatch.setattr(frigate, "FRAME_SECONDS", 0)
    model = saved(tmp_path / "m.tflite", mirror((1, 1, 1, 3))).read_bytes()
    header = {"shape": [1, 1, 1, 3], "dtype": "uint8", "model_type": "yolonas"}
    detector, frame = frigate.Detector(), [json.dumps(header), b"rgb"]
    sent = detector.answer([json.dumps({"model_data": True, "model_name": "m"}), model])
    early = detector.answer(frame)
    compiled.set()
    assert json.loads(sent)["model_loaded"] and b"still compiling" in early
    monkeypatch.setattr(frigate, "FRAME_SECONDS", 60)
    assert np.frombuffer(detector.answer(frame), "float32")[1] == 0.75


@pytest.mark.slow
def test_the_client_gets_boxes(server, shared):
    def first(model, photo, *options):
        files = shared / "models" / model, shared / "models" / "inputs" / photo
        script = EXAMPLES / "ask_as_frigate.py"
        return execute(sys.executable, script, *files, *options, cwd=server).out

    ssd = first("tflite/ssd_mobilenet_v1_uint8.tflite", "chelsea.png", "--size", 300)
    assert ssd.startswith("class 16 0.6328")
    options = "--type", "yolox", "--size", 416, "--nchw", "--bgr", "--dtype", "float_denorm"
    assert first("onnx/yolox_nano.onnx", "coffee.png", *options).startswith("class 41 ")


@pytest.mark.slow
@pytest.mark.usefixtures("in_video")
@pytest.mark.parametrize("place", ["reference", "opencl"])
def test_a_videos_frames_come_in_order(shared, tmp_path, place):
    cup = cv2.imread(str(shared / "models/inputs/coffee.png"))
    shown, path = [True, False, False, True, True], tmp_path / "video.avi"
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 30, cup.shape[1::-1])
    for is_shown in shown:
        writer.write(cup * is_shown)
    writer.release()
    command = (
        sys.executable,
        EXAMPLES / "detect_in_video.py",
        shared / "models/onnx/yolox_nano.onnx",
    )
    out, err = execute(*command, path, TILEWORK_DEVICE=open_device(place).id)
    assert [bool(re.match(r"\d: 41 0\.[89]", line)) for line in out.splitlines()] == shown
    assert "frames a second" in err


@pytest.mark.usefixtures("in_video")
def test_a_wrong_model_and_a_video_that_breaks_off_are_errors(shared, tmp_path):
    path, script = tmp_path / "video.avi", EXAMPLES / "detect_in_video.py"
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 30, (64, 64))
    for frame in np.random.default_rng(0).integers(0, 256, (40, 64, 64, 3), np.uint8):
        writer.write(frame)
    writer.release()
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 8])
    causes = {"yolox_nano": "beyond frame", "mnist_cntk": "a YOLOX export", "missing": "missing"}
    for name, cause in causes.items():
        command = sys.executable, script, shared / f"models/onnx/{name}.onnx", path
        assert cause in execute(*command, status=1, TILEWORK_DEVICE="reference").err


@pytest.fixture
def in_video(monkeypatch):
    """The example, with a detector that gives the picture that it is shown."""
    if not importlib.util.find_spec("av"):
        missing("PyAV is not installed")
    monkeypatch.syspath_prepend(EXAMPLES)
    example = importlib.import_module("detect_in_video")
    monkeypatch.setattr(example, "detector", lambda model: model.function)
    return example


def pictures_in(example, source):
    model = SimpleNamespace(function=lambda picture: picture, device="reference")
    results = example.stream(example.video_detector(model), example.frames_of(str(source)))
    return [picture for found in results for picture in found.values()]


def filmed(example, path, pictures, codec="ffv1", layout="yuv420p", coding=(5, 1), degrees=0):
    """`coding` has FFmpeg's numbers for the colour space and the range."""
    with example.av.open(path, "w") as container:
        video = container.add_stream(codec, 30)
        (video.height, video.width, _), video.pix_fmt = pictures[0].shape, layout
        video.codec_context.colorspace, video.codec_context.color_range = coding
        video.set_display_rotation(degrees)
        for picture in pictures:
            frame = example.av.VideoFrame.from_ndarray(picture)
            coded = frame.reformat(
                format=layout, dst_colorspace=coding[0], dst_color_range=coding[1]
            )
            container.mux(video.encode(coded))
        container.mux(video.encode())
    return path


@pytest.mark.parametrize(
    ("layout", "coding", "degrees", "width"),
    [
        ("yuv420p", (5, 1), 0, 64),
        ("yuv420p", (1, 1), 90, 64),
        ("yuv420p", (1, 2), -90, 64),
        ("yuv420p10le", (1, 1), 180, 64),
        ("yuv444p", (5, 2), 0, 63),
    ],
)
def test_a_video_is_seen_as_a_player_shows_it(in_video, tmp_path, layout, coding, degrees, width):
    picture = np.full((32, width, 3), (30, 200, 60), "uint8")
    picture[:16, :32] = 220, 40, 30
    path = filmed(in_video, tmp_path / "video.mov", [picture], "libx264", layout, coding, degrees)
    (got,) = pictures_in(in_video, path)
    want = np.rot90(np.pad(picture, [(0, 0), (0, width % 2), (0, 0)], "edge"), degrees // 90)
    # Colours are smeared along the edges.
    assert np.quantile(np.abs(got.astype(int) - want), 0.8) <= 3
    assert cv2.VideoCapture(str(path)).read()[1].shape[0] == len(got)


def test_a_stream_comes_whole_and_in_order_from_a_url(in_video, tmp_path):
    levels = range(0, 250, 10)
    filmed(in_video, tmp_path / "video.mkv", [np.full((16, 16, 3), x, "uint8") for x in levels])
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as web:
        threading.Thread(target=web.serve_forever, args=(0.01,)).start()
        try:
            got = pictures_in(in_video, f"http://127.0.0.1:{web.server_port}/video.mkv")
        finally:
            web.shutdown()
    np.testing.assert_allclose([x.mean() for x in got], levels, atol=2)


def test_a_damaged_frame_does_not_end_a_video(in_video, tmp_path, capsys):
    pictures = [np.full((16, 16, 3), x, "uint8") for x in range(0, 200, 10)]
    path = filmed(in_video, tmp_path / "video.avi", pictures, "mjpeg", "yuvj420p", (5, 2))
    data = path.read_bytes()
    start, end = [x.start() for x in re.finditer(b"\xff\xd8", data)][5:7]
    # The last eight bytes belong to the container.
    path.write_bytes(data[:start] + bytes(end - start - 8) + data[end - 8 :])
    got = [x.mean() for x in pictures_in(in_video, path)]
    np.testing.assert_allclose(got, [x.mean() for x in pictures[:5] + pictures[6:]], atol=2)
    assert "damaged" in capsys.readouterr().err


def greys(count):
    return [np.full((16, 16, 3), 10 * number, "uint8") for number in range(count)]


def test_a_trimmed_video_named_by_its_time_and_tagged_in_latin_1(in_video, tmp_path, monkeypatch):
    data = bytearray(filmed(in_video, tmp_path / "video.mp4", greys(24), "libx264").read_bytes())
    # The edit list's length, in milliseconds.
    struct.pack_into(">I", data, data.index(b"elst") + 12, 200)
    (tmp_path / "12:30.mp4").write_bytes(data.replace(b"VideoHandler", b"Vid\xe9oHandler"))
    monkeypatch.chdir(tmp_path)
    got = [x.mean() for x in pictures_in(in_video, "12:30.mp4")]
    np.testing.assert_allclose(got, range(0, 60, 10), atol=2)


def test_the_frames_before_a_cut_are_all_given(in_video, tmp_path):
    path = filmed(in_video, tmp_path / "video.avi", greys(20), "mjpeg", "yuvj420p", (5, 2))
    data, got = path.read_bytes(), []
    path.write_bytes(data[: [x.start() for x in re.finditer(b"\xff\xd8", data)][18] + 4])
    busy = SimpleNamespace(done=lambda: False, result=lambda: None)
    model = SimpleNamespace(submit=lambda *_, **__: busy, device=SimpleNamespace(kind="cpu"))
    with pytest.raises(OSError, match="beyond frame 18"):
        got.extend(in_video.stream(lambda *_: model, in_video.frames_of(str(path))))
    assert len(got) == 18


def test_a_video_without_a_whole_frame_is_an_error(in_video, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (1, 64, 64, 3), np.uint8)
    path = filmed(in_video, tmp_path / "video.mkv", noise)
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(OSError, match="beyond frame 0"):
        pictures_in(in_video, path)


def test_a_broadcast_may_gain_a_track_midway(in_video, tmp_path):
    path = filmed(in_video, tmp_path / "video.ts", 3 * greys(20), "libx264")
    # Null packets keep the other track out of what FFmpeg probes, at either end.
    data, gap = path.read_bytes(), b"\x47\x1f\xff\x10".ljust(188, b"\xff") * 3000
    other = np.frombuffer(data, "uint8").reshape(-1, 188).copy()
    other[other[:, 1] & 31 == 1, 2] = 1  # The identifier 0x100 becomes 0x101.
    path.write_bytes(data + gap + other.tobytes() + gap + data)
    assert len(pictures_in(in_video, path)) == 120
