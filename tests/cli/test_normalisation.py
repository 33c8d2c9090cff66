"""How pixels are scaled comes from the user or from the file, and is never guessed."""

import numpy as np
import onnx
import pytest
from PIL import Image
from support.commands import metadata_of, mirror, saved

PIXELS = np.arange(8 * 16 * 3).reshape(8, 16, 3).astype("uint8")
SHAPE = (1, *PIXELS.shape)
MEAN, STD = np.array([123.675, 116.28, 103.53]), np.array([58.395, 57.12, 57.375])
#: How calibration quantizes an input with that mean and deviation.
IMAGENET = ("int8", 0.018658, -14)


@pytest.fixture(autouse=True)
def photo(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "photo.png")


@pytest.fixture
def seen(cli):
    def run(model, *options):
        assert not cli("run", model, "photo.png", "--output", "seen.npy", *options).err
        return np.load("seen.npy")[0]

    return run


def embedded(mean, std):
    return {"metadata": metadata_of(mean, std, "a.txt"), "files": {"a.txt": "a"}}


@pytest.mark.parametrize(
    ("graph", "metadata"),
    [
        (mirror(SHAPE, "float32"), {}),
        (mirror((1, 3, 8, 16), "float32"), {}),
        (mirror((1, 1, 8, 16), "float32"), {}),
        (mirror(SHAPE, *IMAGENET), {}),
        (mirror(SHAPE, "uint8", 0.05, 128), {}),
        (mirror(SHAPE, "uint8", 0.05, 128), embedded([0], [1])),
        (mirror(SHAPE, "float32"), embedded([0], [0])),
        (mirror(SHAPE, "float32"), embedded([1, 2], [1])),
    ],
)
def test_what_nothing_settles_is_refused_where_values_matter(
    cli, refused, tmp_path, graph, metadata
):
    model = saved(tmp_path / "m.tflite", graph, **metadata)
    line = refused("run", model, "photo.png", "--output", "out.npz")
    assert "--mean 127.5 --std 127.5" in line
    assert not (tmp_path / "out.npz").exists()
    assert cli("bench", model, "photo.png", "--runs", 1, "--json").records[0]["runs"] == 1


@pytest.mark.parametrize(
    ("dtype", "scale", "zero", "less"),
    [
        ("uint8", None, 0, 0),
        ("int32", None, 0, 0),
        ("uint8", 1 / 128, 128, 0),
        ("uint8", 1 / 255, 0, 0),
        ("int8", 1.0, -128, 128),
        ("int8", 0.00784, -1, 128),
    ],
)
def test_integers_that_span_the_pixels_take_them(seen, tmp_path, dtype, scale, zero, less):
    model = saved(tmp_path / "m.tflite", mirror(SHAPE, dtype, scale, zero), **embedded([0], [1]))
    np.testing.assert_array_equal(seen(model), PIXELS.astype(int) - less)


def test_the_files_numbers_serve_floats_and_other_quantizations(seen, tmp_path):
    real = (PIXELS - MEAN) / STD
    model = saved(tmp_path / "f.tflite", mirror(SHAPE, "float32"), **embedded(MEAN, STD))
    np.testing.assert_allclose(seen(model), real, atol=1e-6)
    np.testing.assert_array_equal(seen(model, "--mean", 1, "--std", 2), (PIXELS - 1.0) / 2)
    model = saved(tmp_path / "q.tflite", mirror(SHAPE, *IMAGENET), **embedded(MEAN, STD))
    assert np.abs(seen(model) - (real / IMAGENET[1] + IMAGENET[2])).max() <= 0.501


def test_the_users_numbers_are_quantized(seen, tmp_path):
    model = saved(tmp_path / "m.tflite", mirror(SHAPE, "int8", 0.5, -3))
    want = np.clip((PIXELS - 100.0) / 0.5 - 3, -128, 127)
    np.testing.assert_array_equal(seen(model, "--mean", 100, "--std", 1), want)


@pytest.mark.parametrize(
    ("pixel_range", "black", "white"),
    [
        ("NominalRange_0_255", 0, 255),
        ("normalized_0_1", 0, 1),
        ("Normalized_1_1", -1, 1),
        ("NominalRange_16_235", 16, 235),
    ],
)
def test_onnx_metadata_gives_the_range_and_the_order(seen, tmp_path, pixel_range, black, white):
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        g (float[1, 3, 8, 16] x) => (float[1, 3, 8, 16] y) { y = Identity(x) }""")
    said = {"Image.NominalPixelRange": pixel_range, "Image.BitmapPixelFormat": "Bgr8"}
    onnx.helper.set_model_props(model, said)
    onnx.save(model, tmp_path / "m.onnx")
    want = black + PIXELS.transpose(2, 0, 1)[::-1] / 255 * (white - black)
    np.testing.assert_allclose(seen("m.onnx"), want, atol=1e-4)


@pytest.mark.parametrize(
    ("dtype", "options", "message"),
    [
        ("float32", "--mean 127.5", "both --mean and --std"),
        ("float32", "--std 127.5", "both --mean and --std"),
        ("float32", "--mean 0 --std 0", "cannot be 0"),
        ("float32", "--mean 0.5 --std 0.25", "give --mean 127.5 --std 63.75"),
        ("uint8", "--mean 0 --std 255", "only 2 of 256 levels"),
    ],
)
def test_numbers_that_would_ruin_the_photo(refused, tmp_path, dtype, options, message):
    model = saved(tmp_path / "m.tflite", mirror(SHAPE, dtype), **embedded([127.5], [127.5]))
    assert message in refused("run", model, "photo.png", *options.split())


def test_options_for_photos_are_not_ignored_on_arrays(refused, tmp_path):
    model = saved(tmp_path / "m.tflite", mirror(SHAPE, "float32"))
    np.save("x.npy", np.float32(PIXELS))
    assert "for photos" in refused("run", model, "x.npy", "--mean", 0, "--std", 255)


def test_a_layout_that_reads_both_ways_is_refused(refused, tmp_path):
    model = saved(tmp_path / "m.tflite", mirror((1, 3, 16, 3)))
    assert "layout" in refused("run", model, "photo.png")


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_a_photo_with_no_known_white_is_refused(refused, tmp_path, dtype):
    Image.fromarray(PIXELS[..., 0].astype(dtype)).save("deep.tiff")
    assert "white" in refused("run", saved(tmp_path / "m.tflite", mirror(SHAPE)), "deep.tiff")
