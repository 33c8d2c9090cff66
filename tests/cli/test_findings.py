"""Which output is which, and which label belongs to which class."""

import numpy as np
import onnx
import pytest
from flatbuffers import flexbuffers
from support import tflite_models as tfl
from support.commands import saved

NAMES = ["ant", "bee", "cat", "dog", "eel"]


@pytest.fixture
def detector(tmp_path):
    """Finds classes 4 and 2 of five, with scores that could pass for classes."""

    def make(order=(0, 1, 2, 3), per_box=1, **embedded):
        scores = np.zeros((1, 2, 6), "float32")
        scores[0, [0, 1], [5, 3]] = 2, 1
        np.save(tmp_path / "x.npy", scores)
        anchors = np.float32([[0.25, 0.25, 0.5, 0.5], [0.75, 0.75, 0.5, 0.5]])
        settings = {f"{side}_scale": 1.0 for side in "xyhw"} | {
            "num_classes": 5,
            "max_detections": 3,
            "max_classes_per_detection": per_box,
            "nms_iou_threshold": 0.5,
            "nms_score_threshold": 0.5,
        }
        x, outputs = tfl.given(scores), [tfl.result() for _ in range(4)]
        inputs = [np.zeros((1, 2, 4), "float32"), x, anchors]
        op = tfl.Op("TFLite_Detection_PostProcess", inputs, outputs, flexbuffers.Dumps(settings))
        graph = tfl.Graph([op], [x], [outputs[at] for at in order])
        return "run", saved(tmp_path / "m.tflite", graph, **embedded), "x.npy", "--json"

    return make


def labelled(tmp_path, lines):
    (tmp_path / "labels.txt").write_text("\n".join(lines))
    return "--labels", "labels.txt"


def top(outcome):
    return [(found["label"], found["score"]) for found in outcome.records[0]["top"]]


@pytest.mark.parametrize(
    "lines",
    [
        NAMES,
        ["???", *NAMES],
        ["__background__", *NAMES],
        ["ant", "", "cat", "n/a", "eel"],
        ["0  ant", "2  cat", "4  eel"],
        ["5\teel", "3\tcat", "", "1\tant"],
        ["0: unlabeled", "3: cat", "5: eel"],
        [f"{n},{name}" for n, name in enumerate(NAMES, 1)],
        ['["ant", "bee",', '"cat", "dog", "eel"]'],
        ["{4: 'eel',", " 2: 'cat'}"],
    ],
    ids=" ".join,
)
def test_labels_as_people_list_them(cli, detector, tmp_path, lines):
    assert top(cli(*detector(), *labelled(tmp_path, lines))) == [("eel", 2), ("cat", 1)]


@pytest.mark.parametrize(
    "lines",
    [
        [],
        [*NAMES, "fox"],
        NAMES * 9,
        ["???", "???", *NAMES],
        NAMES[1:],
        ["0 ant", "2 cat", "3 dog"],
        ["0 ant", "5 fox"],
    ],
    ids=" ".join,
)
def test_labels_that_do_not_fit_a_detector(refused, detector, tmp_path, lines):
    line = refused(*detector(), *labelled(tmp_path, lines), "--output", "out.npz")
    assert "but the model has 5 classes" in line
    assert not (tmp_path / "out.npz").exists()


@pytest.mark.parametrize("order", [(2, 0, 3, 1), (3, 2, 1, 0), (1, 2, 0, 3)])
def test_the_graph_says_which_output_is_which(cli, detector, order):
    first, second = cli(*detector(order)).records[0]["top"]
    assert first == {"index": 4, "label": "class 4", "score": 2, "box": [0, 0, 0.5, 0.5]}
    assert (second["index"], second["score"]) == (2, 1)


def test_several_classes_a_box_hide_no_box(cli, detector):
    assert top(cli(*detector(per_box=2)))[:2] == [("class 4", 2), ("class 2", 1)]


def test_a_background_line_among_a_detectors_classes(cli, refused, detector, tmp_path):
    short = ["background", *NAMES[:4]]
    assert "off by one" in refused(*detector(), *labelled(tmp_path, short))
    assert top(cli(*detector(files={"labelmap.txt": "\n".join(short)})))[0] == ("class 4", 2)
    numbered = [f"{number} {name}" for number, name in enumerate(short)]
    assert top(cli(*detector(), *labelled(tmp_path, numbered)))[0] == (NAMES[3], 2)


def test_embedded_labels_are_checked_too(cli, detector):
    fitting = detector(files={"labelmap.txt": "\n".join(["???", *NAMES])})
    assert top(cli(*fitting))[0] == ("eel", 2)
    outcome = cli(*detector(files={"labelmap.txt": "\n".join(NAMES * 2)}))
    assert top(outcome)[0] == ("class 4", 2)
    assert "10 labels" in outcome.err


def test_a_classifier_takes_a_background_line_and_names_with_numbers(
    cli, classifier, photos, tmp_path
):
    def best(*lines):
        command = "run", classifier, photos / "blue.png", "--json"
        return top(cli(*command, *labelled(tmp_path, lines)))[0][0]

    assert best("background", "red", "green", "blue") == "blue"
    assert best("2 blue", "0 red", "1 green") == "blue"
    assert best("1 star", "2 stars", "3 stars") == "3 stars"
    assert best("20 km/h", "30 km/h", "50 km/h") == "50 km/h"


def passing_on(**arrays):
    """The command for an ONNX model whose outputs are these arrays."""
    types = {"float32": "float", "int64": "int64"}
    inputs, outputs = (
        ", ".join(f"{types[x.dtype.name]}{list(x.shape)} {prefix}{n}" for n, x in arrays.items())
        for prefix in ("in_", "")
    )
    body = "\n".join(f"{name} = Identity(in_{name})" for name in arrays)
    text = f'<ir_version: 8, opset_import: ["": 17]> g ({inputs}) => ({outputs}) {{ {body} }}'
    onnx.save(onnx.parser.parse_model(text), "m.onnx")
    np.savez("x.npz", **{f"in_{name}": x for name, x in arrays.items()})
    return "run", "m.onnx", "x.npz", "--json"


def test_a_detector_of_unknown_classes_needs_numbered_labels(cli, refused, tmp_path):
    rest = {"boxes": np.zeros((1, 2, 4), "float32"), "count": np.float32([1])}
    command = passing_on(a=np.float32([[0.5, 0]]), b=np.float32([[3, 0]]), **rest)
    assert top(cli(*command)) == [("class 3", 0.5)]
    assert "class's number" in refused(*command, *labelled(tmp_path, NAMES))
    assert top(cli(*command, *labelled(tmp_path, ["1 ant", "3 cat"]))) == [("cat", 0.5)]
    assert "found class 3" in refused(*command, *labelled(tmp_path, ["1 ant", "2 bee"]))
    whole = np.float32([[1, 0]]), np.float32([[3, 0]])
    assert top(cli(*passing_on(scores=whole[0], b=whole[1], **rest))) == [("class 3", 1)]
    assert cli(*passing_on(a=whole[0], b=whole[1], **rest)).records[0]["top"] is None


def test_tensorflows_detections_among_its_other_outputs(cli):
    command = passing_on(
        detection_anchor_indices=np.float32([[7, 9]]),
        detection_boxes=np.zeros((1, 2, 4), "float32"),
        detection_classes=np.float32([[3, 1]]),
        detection_scores=np.float32([[0.5, 0]]),
        num_detections=np.float32([1]),
        raw_detection_boxes=np.zeros((1, 10, 4), "float32"),
    )
    assert top(cli(*command)) == [("class 3", 0.5)]


def test_indices_are_not_scores(cli):
    assert cli(*passing_on(best=np.int64([[7, 3, 9]]))).records[0]["top"] is None


def test_labels_that_fit_two_heads(cli, refused, tmp_path):
    labels, logits = labelled(tmp_path, NAMES[:3]), np.float32([[1, 3, 2]])
    assert top(cli(*passing_on(a=logits, b=logits / 6), *labels))[0] == ("bee", 3)
    assert "disagree" in refused(*passing_on(a=logits, b=-logits), *labels)
