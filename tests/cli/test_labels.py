import codecs

import pytest
from support.commands import colour_classifier, metadata_of, refusal, saved, tilework

LABELS = ["rouge, café", "green", "[bold]blue[/bold]"]
TEXT = "\n".join(LABELS)


def labels_found(model, photos, *options):
    records = tilework("run", model, photos, "--json", "--top", "1", *options).records
    return [record["top"][0]["label"] for record in reversed(records)]


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        codecs.BOM_UTF8 + TEXT.encode() + b"\n",
        TEXT.replace("\n", "\r\n").encode() + b"\r\n\r\n \r\n",
        TEXT.replace("\n", "\r\n").encode("utf-16"),
    ],
    ids=["plain", "byte-order mark", "CRLF and blank lines", "UTF-16"],
)
def test_label_files_as_people_save_them(classifier, photos, tmp_path, content):
    (tmp_path / "labels.txt").write_bytes(content)
    assert labels_found(classifier, photos, "--labels", tmp_path / "labels.txt") == LABELS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a\nb\nc\nd\ne\n", "5 labels, but the model has 3 classes"),
        (b"a\nb\n", "background class"),
        (b'{"a": 0,\n"b": 1,\n"c": 2}', "neither a list of labels"),
        (TEXT.encode("latin-1"), "labels.txt is not UTF-8"),
    ],
)
def test_a_label_file_that_does_not_fit(classifier, photos, tmp_path, content, message):
    (tmp_path / "labels.txt").write_bytes(content)
    assert message in refusal("run", classifier, photos, "--labels", tmp_path / "labels.txt")


def test_embedded_labels_need_no_flag_and_yield_to_one(photos, tmp_path):
    files = {"labels_fr.txt": "x\ny\nz", "names.txt": TEXT}
    metadata = metadata_of([0], [1], "names.txt")
    model = saved(tmp_path / "m.tflite", colour_classifier(), metadata, files)
    assert labels_found(model, photos) == LABELS
    (tmp_path / "own.txt").write_text("r\ng\nb")
    assert labels_found(model, photos, "--labels", tmp_path / "own.txt") == ["r", "g", "b"]


def test_packed_labels_that_no_metadata_names(photos, tmp_path):
    model = saved(tmp_path / "m.tflite", colour_classifier(), files={"labelmap.txt": TEXT})
    assert labels_found(model, photos) == LABELS


def test_damaged_metadata_is_reported_and_the_model_runs(photos, tmp_path):
    model = saved(tmp_path / "m.tflite", colour_classifier(), metadata_of([0], [1], "a.txt")[:40])
    out, err = tilework("run", model, photos / "green.png", "--top", "1")
    assert "class 1" in out
    assert "metadata is damaged" in err


def test_a_label_cannot_steer_the_terminal(classifier, photos, tmp_path):
    (tmp_path / "labels.txt").write_text("\x1b[2Jred\ngreen\n[bold]blue")
    out, _ = tilework("run", classifier, photos / "red.png", "--labels", tmp_path / "labels.txt")
    assert "\\x1b[2Jred" in out
    assert "[bold]blue" in out
