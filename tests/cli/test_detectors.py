"""Each detector's layout, encoded here from one known box, comes back in the photo's pixels."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from PIL import Image
from support import tflite_models as tfl
from support.commands import mirror, saved

HEIGHT, WIDTH = 64, 96
CELLS = np.float32(
    [(x, y, s) for s in (8, 16, 32) for y in range(HEIGHT // s) for x in range(WIDTH // s)]
)
#: In the model's input: the centre and the size, and the corners.
BOX, CORNERS, SIDES = [36, 20, 24, 16], [24, 12, 48, 28], np.float32([WIDTH, HEIGHT] * 2)
SCALING = "--mean", "0", "--std", "255"
ULTRALYTICS = {"author": "Ultralytics", "task": "detect", "names": "{0: 'a', 1: 'b', 2: 'Cat'}"}


def decoded_rows(*scores, anchors=1):
    """The box twice, so that one must be suppressed."""
    rows = np.zeros((len(CELLS), 4 + len(scores)), "float32")
    rows[:, :2], rows[:, 2:4] = (CELLS[:, :2] + 0.5) * CELLS[:, 2:], 8
    rows[[28, 29]] = [*BOX, *scores]
    rows[29, 4:] *= 0.9
    return np.repeat(rows, anchors, 0)[None]


def yolox():
    rows = np.zeros((1, len(CELLS), 8), "float32")
    rows[0, 28] = 0.5, 0.5, np.log(3), np.log(2), 0.9, 0, 0, 8 / 9
    return [rows]


def queries(empty, found):
    logits, boxes = np.float32([[empty] * 9 + [found]]), np.full((1, 10, 4), 0.5, "float32")
    boxes[0, 9] = BOX / SIDES
    return [logits, boxes]


def ssd():
    rows = decoded_rows(0, 0, 0, 0.8)[0]
    rows[:, 4] = 1 - rows[:, 7]
    corners = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2])
    return [rows[None, :, 4:], corners[None] / SIDES]


V8 = decoded_rows(0, 0, 0.8).transpose(0, 2, 1)
FINAL = np.float32([[[*CORNERS, 0.8, 2]] + [[0] * 6] * 9])
LAYOUTS = {
    "ssd": ssd(),
    "yolox": yolox(),
    "yolov5": [decoded_rows(0.9, 0, 0, 8 / 9, anchors=3)],
    "yolov8": [V8],
    "yolov8 in fractions": [V8 / np.float32([*SIDES, 1, 1, 1])[:, None]],
    "yolov5 with its raw heads": [
        decoded_rows(0.9, 0, 0, 8 / 9, anchors=3),
        *(np.zeros((1, 3, HEIGHT // s, WIDTH // s, 8), "float32") for s in (8, 16, 32)),
    ],
    "detr": queries([0, 0, 0, 9], np.log([0.05, 0.05, 0.8, 0.1])),
    "rtdetr": queries([-4, -5, -6], [-3, -3, np.log(4)]),
}


def giving(outputs, photo=(192, 128), shape=(1, 3, HEIGHT, WIDTH), **metadata):
    """The command for a model with these outputs, on a grey photo."""
    nodes = [
        helper.make_node("Constant", [], [f"y{n}"], value=numpy_helper.from_array(x))
        for n, x in enumerate(outputs)
    ]
    results = [
        helper.make_tensor_value_info(f"y{n}", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for n, x in enumerate(outputs)
    ]
    graph = helper.make_graph(nodes, "g", [helper.make_tensor_value_info("x", 1, shape)], results)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    helper.set_model_props(model, metadata)
    onnx.save(model, "m.onnx")
    Image.new("RGB", photo, "grey").save("photo.png")
    return "run", "m.onnx", "photo.png", "--json"


def only(outcome):
    (found,) = outcome.records[0]["top"]
    assert (found["index"], found["score"]) == (2, pytest.approx(0.8))
    return found


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_are_told_apart(cli, layout):
    found = only(cli(*giving(LAYOUTS[layout]), *SCALING))
    assert found["pixels"] == [48, 24, 96, 56]
    np.testing.assert_allclose(found["box"], [12 / 64, 24 / 96, 28 / 64, 48 / 96], atol=1e-6)


@pytest.mark.parametrize(
    ("outputs", "layout"),
    [
        ([decoded_rows(0, 0, 0.8)], "yolov8"),
        ([decoded_rows(0.9, 0, 0, 8 / 9)], "yolov5"),
        ([FINAL], "yolov10"),
        ([np.float32([[[*BOX / SIDES, 0, 0, 0.8]] + [[0] * 7] * 99])], "rtdetr"),
        (queries([-9, -9, -9, -1], [-3, -3, np.log(4), -3]), "rtdetr"),
    ],
)
def test_a_doubtful_layout_is_asked_for(cli, refused, outputs, layout):
    command = *giving(outputs), *SCALING
    outcome = cli(*command)
    assert outcome.records[0]["top"] is None and f"--detector {layout}" in outcome.err
    assert f"--detector {layout}" in refused(*command, "--output", "out.png")
    assert only(cli(*command, "--detector", layout))["pixels"] == [48, 24, 96, 56]


@pytest.mark.parametrize("layout", ["detr", "yolox", "yolov10"])
def test_a_layout_that_does_not_fit(refused, layout):
    assert layout in refused(*giving([V8]), *SCALING, "--detector", layout)


@pytest.mark.parametrize(
    ("resize", "pixels"),
    [
        ("stretch", [48, 48, 96, 112]),
        ("letterbox", [96, 48, 192, 112]),
        ("crop", [48, 88, 96, 120]),
    ],
)
def test_boxes_follow_the_resize(cli, resize, pixels):
    assert only(cli(*giving([V8], (192, 256)), *SCALING, "--resize", resize))["pixels"] == pixels


def test_a_large_turned_jpeg_keeps_its_own_pixels(cli):
    giving([V8])
    exif = Image.Exif()
    exif[0x112] = 6
    Image.new("RGB", (1280, 1920)).save("large.jpg", exif=exif)
    found = only(cli("run", "m.onnx", "large.jpg", "--json", *SCALING))
    assert found["pixels"] == [480, 240, 960, 560]


@pytest.mark.parametrize("outputs", [[V8], [FINAL], [decoded_rows(0, 0, 0.8)]])
def test_the_file_gives_labels_size_and_scaling(cli, outputs):
    command = giving(outputs, (192, 256), ("n", 3, "h", "w"), imgsz="[64, 96]", **ULTRALYTICS)
    found = only(cli(*command))
    assert (found["label"], found["pixels"]) == ("Cat", [96, 48, 192, 112])


@pytest.mark.parametrize("task", ["segment", "pose"])
@pytest.mark.parametrize(("table", "axis"), [(V8, 1), (FINAL, 2)])
def test_boxes_that_come_with_masks_or_keypoints(cli, task, table, axis):
    longer = np.concatenate([table, np.full_like(table, 7)], axis)
    prototypes = [np.zeros((1, 4, 16, 24), "float32")] * (task == "segment")
    said = ULTRALYTICS | {"task": task, "end2end": str(table is FINAL)}
    found = only(cli(*giving([longer, *prototypes], (192, 256), **said)))
    assert (found["label"], found["pixels"]) == ("Cat", [96, 48, 192, 112])


def test_a_fixed_batch_gives_the_photos_boxes_once(cli):
    command = giving([V8.repeat(2, 0)], shape=(2, 3, HEIGHT, WIDTH), **ULTRALYTICS)
    assert only(cli(*command, "--output", "out.png"))["pixels"] == [48, 24, 96, 56]


def test_a_hugging_face_export_takes_a_photo_and_its_config(cli, tmp_path):
    command = giving(LAYOUTS["detr"], shape=("batch_size", "num_channels", "height", "width"))
    config = {"num_queries": 10, "id2label": {"2": "Cat", "0": "N/A", "1": "b"}}
    (tmp_path / "config.json").write_text(json.dumps(config, indent=2))
    found = only(cli(*command, *SCALING, "--labels", "config.json"))
    assert (found["label"], found["pixels"]) == ("Cat", [48, 24, 96, 56])


def test_a_photo_of_a_size_that_the_model_cannot_take(refused):
    command = giving([V8], (5, 4))
    text = """<ir_version: 8, opset_import: ["": 17]> g (float[1, 3, h, w] x) => (float[a, b] y)
      <int64[2] rows = {-1, 32}> { y = Reshape(x, rows) }"""
    onnx.save(onnx.parser.parse_model(text), "m.onnx")
    assert "--shape" in refused(*command, *SCALING)


@pytest.mark.parametrize("said", [{"head": "RTDETRDecoder"}, {"description": "rt-detr-l model"}])
@pytest.mark.parametrize("ending", [(0.8, 2), (0, 0, 0.8)])
def test_ultralytics_rtdetr_has_centres_and_is_stretched(cli, said, ending):
    table = np.float32([[[*BOX / SIDES, *ending]] + [[0] * (4 + len(ending))] * 9])
    found = only(cli(*giving([table], (192, 256), **ULTRALYTICS, **said)))
    assert (found["label"], found["pixels"]) == ("Cat", [48, 48, 96, 112])


@pytest.mark.parametrize(
    "outputs",
    [
        [np.float32([CORNERS]), np.float32([0.8]), np.int64([2])],
        [np.float32([[CORNERS]]) / SIDES, np.int64([[2]]), np.float32([[0.8]])],
    ],
)
def test_boxes_that_the_model_has_chosen(cli, outputs):
    assert only(cli(*giving(outputs), *SCALING))["pixels"] == [48, 24, 96, 56]


@pytest.mark.parametrize(
    ("name", "shape", "steps"),
    [
        ("pixel_mask", "n, 2, 2", "m = ReduceMin <keepdims=0> (more)  sides = Mul(m, known)"),
        ("orig_target_sizes", "n, 2", "sides = Concat <axis=1> (more, more)"),
    ],
)
def test_a_detr_with_a_second_input_takes_a_photo(cli, name, shape, steps):
    command = giving([V8])
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 17]>
      g (int64[{shape}] {name}, float[1, 3, {HEIGHT}, {WIDTH}] x)
        => (int64[1, 1] labels, float[1, 1, 4] boxes, float[1, 1] scores)
        <int64[4] known = {{{WIDTH}, {HEIGHT}, {WIDTH}, {HEIGHT}}}> {{
        more = Identity({name})  {steps}  real = Cast <to=1> (sides)  boxes = Mul(shares, real)
        labels = Constant <value = int64[1, 1] {{2}}> ()
        scores = Constant <value = float[1, 1] {{0.8}}> ()
      }}""")
    model.graph.initializer.append(
        numpy_helper.from_array(np.float32([[CORNERS]]) / SIDES, "shares")
    )
    onnx.save(model, "m.onnx")
    assert only(cli(*command, *SCALING, "--output", "out.png"))["pixels"] == [48, 24, 96, 56]


def test_a_tflite_export_gives_its_labels(cli, tmp_path):
    np.save("x.npy", np.float32([[0, 0, 0.8]]))
    files = {"metadata.json": '{"names": {"0": "a", "1": "b", "2": "Cat"}}'}
    model = saved(tmp_path / "m.tflite", mirror((1, 3), "float32"), files=files)
    assert only(cli("run", model, "x.npy", "--json", "--top", "1"))["label"] == "Cat"


#: The scale and the zero point of an export's input, and those of its table.
CODINGS = {
    "float32": ((None, 0), (None, 0)),
    "int8": ((1 / 255, -128), (0.0081, -126)),
    "uint8": ((1 / 255, 0), (0.0081, 2)),
    "int16": ((1 / 32767, 0), (1 / 16000, 0)),
}


def tflite_export(path, table, dtype, files):
    """Channels come last, and boxes are fractions. Only a white pixel of 1 keeps the table."""
    table = table.copy()
    rows = table[0].T if table.shape[2] > table.shape[1] else table[0]
    rows[:, :4] /= SIDES
    taken, given = CODINGS[dtype]
    real = x = tfl.given(np.zeros((1, HEIGHT, WIDTH, 3), dtype), *taken)
    ops = [] if dtype == "float32" else [tfl.Op("DEQUANTIZE", [x], [real := tfl.result()])]
    ops.append(tfl.Op("REDUCE_MAX", [real, [1, 2, 3]], [white := tfl.result()]))
    ops.append(tfl.Op("MUL", [white, table], [y := tfl.result(shape=table.shape)]))
    if dtype != "float32":
        ops.append(tfl.Op("QUANTIZE", [y], [tfl.result(dtype, *given, shape=table.shape)]))
    Image.new("RGB", (192, 256), "white").save("photo.png")
    return "run", saved(path, tfl.chain(*ops), files=files), "photo.png", "--json"


def assert_is_the_cat(outcome):
    """A code of the table is 0.0081 of the 384 pixels that the letterbox spans."""
    (found,) = outcome.records[0]["top"]
    assert (found["label"], found["score"]) == ("Cat", pytest.approx(0.8, abs=0.0081))
    np.testing.assert_allclose(found["pixels"], [96, 48, 192, 112], atol=0.75 * 0.0081 * 384)


@pytest.mark.parametrize("dtype", CODINGS)
@pytest.mark.parametrize(
    ("table", "file", "more"),
    [
        (V8, "metadata.json", {"end2end": False, "args": {"nms": False}}),
        (V8, "TFLITE_ULTRALYTICS_METADATA.json", {}),
        (V8, "temp_meta.txt", {}),
        (FINAL, "metadata.json", {"end2end": True}),
        (FINAL, "metadata.json", {"args": {"nms": True}}),
    ],
)
def test_ultralytics_tflite_exports(cli, tmp_path, table, file, more, dtype):
    said = ULTRALYTICS | {"names": dict(enumerate(["a", "b", "Cat"]))} | more
    files = {file: json.dumps(said) if file.endswith(".json") else str(said)}
    assert_is_the_cat(cli(*tflite_export(tmp_path / "m.tflite", table, dtype, files)))


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_yolov5s_own_tflite_export(cli, tmp_path, dtype):
    files = {"meta.txt": "{'stride': 32, 'names': {0: 'a', 1: 'b', 2: 'Cat'}}"}
    command = tflite_export(tmp_path / "m.tflite", LAYOUTS["yolov5"][0], dtype, files)
    assert_is_the_cat(cli(*command, *SCALING, "--resize", "letterbox"))


def test_final_boxes_that_are_as_many_as_the_cells(cli):
    table = np.pad(FINAL, ((0, 0), (0, len(CELLS) - FINAL.shape[1]), (0, 0)))
    assert only(cli(*giving([table], **ULTRALYTICS, end2end="True")))["pixels"] == [48, 24, 96, 56]


def test_other_tasks_and_broken_metadata(cli):
    assert cli(*giving([V8], **ULTRALYTICS | {"task": "obb"})).records[0]["top"] is None
    assert only(cli(*giving([V8], names="{0: f(", imgsz="[0]"), *SCALING))["label"] == "class 2"


@pytest.mark.parametrize("name", ["out.png", "out.jpg"])
def test_boxes_are_drawn_on_the_photo(cli, name):
    command = *giving(LAYOUTS["detr"]), *SCALING, "--output", name
    for options, is_drawn in (((), True), (("--score", "0.9"), False)):
        cli(*command, *options)
        change = np.abs(np.asarray(Image.open(name), int) - 128).max(2)
        assert change.shape == (128, 192) and change[40, 72] < 8
        assert [change[at] > 30 for at in ((40, 48), (40, 96), (56, 72))] == [is_drawn] * 3


@pytest.mark.parametrize(("sides", "stride"), [((HEIGHT, WIDTH), 1), ("hw", 1), ("hw", 4)])
def test_scores_at_each_pixel_become_a_mask(cli, sides, stride):
    scores = np.random.default_rng(0).normal(size=(1, 21, HEIGHT // stride, WIDTH // stride))
    command = giving([np.float32(scores)], (WIDTH, HEIGHT), (1, 3, *sides))
    cli(*command, *SCALING, "--output", "out.png")
    np.testing.assert_array_equal(np.asarray(Image.open("out.png")), scores[0].argmax(0))


def test_the_published_yolox_finds_the_cup(cli, shared):
    model, photo, labels = (
        shared / "models" / name
        for name in ("onnx/yolox_nano.onnx", "inputs/coffee.png", "labels/coco_labels.txt")
    )
    options = "--bgr", "--resize", "letterbox", "--mean", "0", "--std", "1", "--json"
    found = cli("run", model, photo, "--labels", labels, *options).records[0]["top"]
    assert [x["label"] for x in found] == ["cup", "dining table"]
    np.testing.assert_allclose([x["score"] for x in found], [0.899, 0.732], atol=0.011)
