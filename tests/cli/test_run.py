import subprocess

import numpy as np
import pytest
from support import tflite_models as tfl
from support.commands import EXECUTABLE, refusal, saved, tilework


def test_the_best_classes_come_first(classifier, photos, device):
    out, err = tilework("run", classifier, photos / "blue.png", "--top", "2", "--device", device.id)
    assert not err
    assert [line.split() for line in out.splitlines()] == [
        [str(photos / "blue.png")],
        ["0.8000", "2", "class", "2"],
        ["0.2000", "0", "class", "0"],
    ]


def test_json_has_a_line_for_each_input_in_order(classifier, photos):
    inputs = [photos / "red.png", photos / "blue.png"]
    red, blue = tilework("run", classifier, *inputs, "--json", "--precision", "fp16").records
    assert [red["input"], blue["input"]] == list(map(str, inputs))
    assert [found["index"] for found in blue["top"]] == [2, 0, 1]
    assert red["top"][0]["score"] == pytest.approx(0.8, 1e-3)
    assert red["outputs"]["scores"]["shape"] == [1, 3]


def test_in_a_folder_other_files_are_skipped_and_broken_photos_reported(classifier, photos):
    (photos / "notes.txt").write_text("not a photo")
    (photos / "._red.png").write_bytes(b"what macOS leaves behind")
    (photos / "more.png").mkdir()
    assert len(tilework("run", classifier, photos, "--json").records) == 3
    (photos / "cut.png").write_bytes((photos / "red.png").read_bytes()[:50])
    (photos / "empty.jpg").touch()
    outcome = tilework("run", classifier, photos, "--json", status=1)
    assert [record["top"][0]["index"] for record in outcome.records] == [2, 1, 0]
    cut, empty = outcome.err.splitlines()
    assert "cut.png" in cut
    assert "empty.jpg" in empty


@pytest.fixture
def difference(tmp_path):
    a, b = (tfl.given(np.zeros((1, 2, 2), "float32"), name=name) for name in "ab")
    graph = tfl.chain(tfl.Op("SUB", [a, b], [tfl.result(name="gap")], tfl.options("Sub")))
    return saved(tmp_path / "difference.tflite", graph)


def test_an_npz_has_the_inputs_by_name(difference, tmp_path):
    a = np.array([[[1, 2], [np.nan, 4]]])
    np.savez(tmp_path / "in.npz", b=np.ones((1, 2, 2), "float32"), a=a)
    options = "--output", tmp_path / "out.npz", "--json"
    (record,) = tilework("run", difference, tmp_path / "in.npz", *options).records
    assert record["outputs"]["gap"]["values"] == [[[0, 1], [None, 3]]]
    with np.load(tmp_path / "out.npz") as outputs:
        np.testing.assert_array_equal(outputs["gap"], a - 1)


def test_a_lone_array_needs_no_name_and_no_batch_axis(classifier, tmp_path):
    pixels = np.full((8, 8, 3), [0, 255, 0], "uint8")
    np.save(tmp_path / "a.npy", pixels)
    np.savez(tmp_path / "b.npz", np.asfortranarray(pixels[None]))
    records = tilework("run", classifier, tmp_path, "--json").records
    assert [record["top"][0]["index"] for record in records] == [1, 1]


def test_wrong_arrays_are_each_reported_and_leave_the_output_alone(difference, tmp_path):
    good = np.ones((1, 2, 2), "float32")
    np.save(tmp_path / "1.npy", good)
    np.savez(tmp_path / "2.npz", a=good, c=good)
    np.savez(tmp_path / "3.npz", a=good, b=good[0])
    np.save(tmp_path / "4.npy", np.array([{}]))
    (tmp_path / "5.npz").write_bytes((tmp_path / "2.npz").read_bytes()[:-30])
    (earlier := tmp_path / ".results.npz").write_text("earlier results")
    options = "--output", earlier, "--force"
    lines = tilework("run", difference, tmp_path, *options, status=1).err.splitlines()
    causes = ["in a .npz", "'c' is unknown", "shape (1, 2, 2)", "of numbers", "damaged"]
    assert all(cause in line for cause, line in zip(causes, lines, strict=True))
    assert earlier.read_text() == "earlier results"


def test_the_output_never_overwrites_an_input(classifier, photos, tmp_path):
    before, labels = classifier.read_bytes(), tmp_path / "labels.txt"
    labels.write_text("a\nb\nc\n")
    assert "overwrite" in refusal("run", classifier, photos, "--labels", labels, "--output", labels)
    assert "overwrite" in refusal("profile", classifier, "--trace", classifier)
    assert "overwrite" in refusal("run", classifier, photos, "--output", classifier)
    assert classifier.read_bytes() == before


def test_no_state_passes_from_one_input_to_the_next(cli, tmp_path):
    x = tfl.given(np.ones((1, 1, 1), "float32"))
    weights = [tfl.constant(np.float32(value)) for value in ([[1]], [[1]], [0])]
    total = tfl.result(shape=(1, 1), fields={"isVariable": True})
    inputs, outputs = [x, *weights, total], [tfl.result(name="sum")]
    rnn = tfl.Op("UNIDIRECTIONAL_SEQUENCE_RNN", inputs, outputs, tfl.options("SequenceRNN"))
    np.save("x.npy", np.float32([[[3]]]))
    records = cli("run", saved(tmp_path / "m.tflite", tfl.chain(rnn)), "x.npy", "x.npy", "--json")
    assert [record["outputs"]["sum"]["values"] for record in records.records] == [[[[3]]]] * 2


def test_a_closed_pipe_is_no_error_message(classifier, photos):
    command = [EXECUTABLE, "run", classifier, photos, "--device", "reference"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert not process.stderr.read()


def test_the_published_classifier_knows_espresso(shared):
    model, photo = "tflite/mobilenet_v2_int8.tflite", "inputs/coffee.png"
    (record,) = tilework("run", model, photo, "--json", cwd=shared / "models").records
    assert record["top"][0] == {"index": 968, "label": "espresso", "score": 217 / 256}


def test_the_published_detector_finds_the_cat(shared):
    model, photo = "tflite/ssd_mobilenet_v1_uint8.tflite", "inputs/chelsea.png"
    options = "--json", "--labels", "labels/coco_labels.txt"
    best = tilework("run", model, photo, *options, cwd=shared / "models").records[0]["top"][0]
    assert (best["label"], round(best["score"], 4), len(best["box"])) == ("cat", 0.6328, 4)
