"""What the model sees of a photo, read back through a model that returns its input."""

import struct

import numpy as np
import pytest
from PIL import Image
from support.commands import mirror, refusal, saved, tilework

# Four patches of colour, so that any turn or flip shows.
PATCHES = np.array([[[200, 30, 30], [30, 200, 30]], [[30, 30, 200], [220, 220, 40]]], "uint8")
PIXELS = PATCHES.repeat(16, 0).repeat(24, 1)
UPRIGHT = Image.fromarray(PIXELS)
GREY = np.asarray(UPRIGHT.convert("L"))
_ORIENTATION = 0x0112
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_90",
    7: "TRANSVERSE",
    8: "ROTATE_270",
}
JPEG = {"quality": 100, "subsampling": 0}


def turned(orientation, **options):
    exif = Image.Exif()
    exif[_ORIENTATION] = orientation
    return UPRIGHT.transpose(Image.Transpose[_TURNS[orientation]]), {"exif": exif, **options}


def turned_with_a_malformed_tag(tag):
    orientation = struct.pack("<HHII", _ORIENTATION, 3, 1, 6)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + tag + bytes(4)
    return turned(6)[0], {"exif": exif, **JPEG}


def half_transparent():
    alpha = np.broadcast_to(np.repeat(np.uint8([255, 0]), 24)[:, None], (32, 48, 1))
    return Image.fromarray(np.dstack([PIXELS, alpha])), {}


DEEP = Image.fromarray(GREY.astype("uint16") * 257)
#: The image and the options to save it with, and the pixels that it shows.
KINDS = {
    "plain.png": ((UPRIGHT, {}), PIXELS),
    "plain.bmp": ((UPRIGHT, {}), PIXELS),
    "plain.tiff": ((UPRIGHT, {}), PIXELS),
    "UPPER.JPG": ((UPRIGHT, JPEG), PIXELS),
    "progressive.jpeg": ((UPRIGHT, {"progressive": True, **JPEG}), PIXELS),
    "café au lait 猫.png": ((UPRIGHT, {}), PIXELS),
    "lossless.webp": ((UPRIGHT, {"lossless": True}), PIXELS),
    "rgba.png": ((UPRIGHT.convert("RGBA"), {}), PIXELS),
    "transparent.png": (half_transparent(), np.where(np.arange(48)[:, None] < 24, PIXELS, 255)),
    "palette.png": ((UPRIGHT.quantize(4), {}), PIXELS),
    "palette.gif": ((UPRIGHT.quantize(4), {}), PIXELS),
    "cmyk.jpg": ((UPRIGHT.convert("CMYK"), JPEG), PIXELS),
    "cmyk.tif": ((UPRIGHT.convert("CMYK"), {}), PIXELS),
    "grey.jpg": ((UPRIGHT.convert("L"), JPEG), GREY[..., None]),
    "grey with alpha.png": ((UPRIGHT.convert("LA"), {}), GREY[..., None]),
    "16-bit.png": ((DEEP, {}), GREY[..., None]),
    "16-bit.tiff": ((DEEP, {}), GREY[..., None]),
    "16-bit.pgm": ((DEEP.convert("I"), {}), GREY[..., None]),
    "turned.png": (turned(6), PIXELS),
    "turned.tiff": (turned(6), PIXELS),
    "turned.webp": (turned(8, lossless=True), PIXELS),
    "garbled exif.png": ((UPRIGHT, {"exif": b"Exif\0\0garbage!"}), PIXELS),
    "text for a number.jpg": (turned_with_a_malformed_tag(b"\x1a\1\2\0\3\0\0\x0072\0\0"), PIXELS),
    "tag past the end.jpg": (turned_with_a_malformed_tag(b"\x0f\1\2\0(\0\0\0\0\0\1\0"), PIXELS),
    **{f"turned {n}.jpg": (turned(n, **JPEG), PIXELS) for n in _TURNS},
}


@pytest.fixture(scope="module")
def seen_in_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mes photos d'été")
    for name, ((image, options), _) in KINDS.items():
        image.save(folder / name, **options)
    model = saved(folder / "mirror.tflite", mirror((1, 32, 48, 3)))
    assert not tilework("run", model, folder, "--output", folder / "seen.npz").err
    with np.load(folder / "seen.npz") as seen:
        return {path: seen[f"{at}/seen"][0] for at, path in enumerate(seen["inputs"])}, folder


@pytest.mark.parametrize("name", KINDS)
def test_each_kind_of_photo_shows_its_pixels(seen_in_folder, name):
    seen, folder = seen_in_folder
    error = np.abs(seen[str(folder / name)].astype(int) - KINDS[name][1]).max()
    assert error <= (2 if name.lower().endswith((".jpg", ".jpeg")) else 0)


@pytest.fixture
def see(tmp_path):
    def run(graph, *options, photo=UPRIGHT, name="photo.png", **embedded):
        photo.save(tmp_path / name)
        model, output = saved(tmp_path / "m.tflite", graph, **embedded), tmp_path / "seen.npz"
        run.err = tilework("run", model, tmp_path / name, "--output", output, *options).err
        with np.load(output) as arrays:
            return arrays["seen"][0]

    return run


def test_stretching_is_the_default(see):
    want = UPRIGHT.resize((10, 16), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(see(mirror((1, 16, 10, 3))), want)


def test_crop_keeps_the_centre(see):
    np.testing.assert_array_equal(see(mirror((1, 32, 32, 3)), "--resize", "crop"), PIXELS[:, 8:40])


def test_letterbox_pads_below_and_to_the_right(see):
    want = np.pad(PIXELS, ((0, 16), (0, 0), (0, 0)), constant_values=114)
    np.testing.assert_array_equal(see(mirror((1, 48, 48, 3)), "--resize", "letterbox"), want)


def test_a_200_megapixel_jpeg_is_decoded_at_reduced_size(see):
    """At full size it would be refused."""
    huge = Image.new("L", (16320, 12240), 90)
    seen = see(mirror((1, 8, 8, 3)), photo=huge, name="huge.jpg")
    assert np.abs(seen.astype(int) - 90).max() <= 1


def test_the_layout_comes_from_the_model(see):
    options = "--bgr", "--mean", "1,2,3", "--std", "2"
    want = (PIXELS[..., ::-1] - np.float32([1, 2, 3])) / 2
    got = see(mirror((1, 3, 32, 48), "float32"), *options)
    np.testing.assert_array_equal(got, want.transpose(2, 0, 1))
    assert not see.err


def test_a_grey_model_gets_luminance(see):
    seen = see(mirror((1, 1, 32, 48), "float32"), "--mean", "0", "--std", "255")
    np.testing.assert_allclose(seen[0], GREY / 255, 1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--mean", "grey"], "--mean must be numbers"), (["--std", "1,2"], "one number or 3")],
)
def test_wrong_normalisation_is_reported_once(classifier, photos, options, message):
    assert message in refusal("run", classifier, photos, *options)


def test_a_model_that_takes_no_photo_says_so(tmp_path, photos):
    model = saved(tmp_path / "sound.tflite", mirror((1, 400), "float32"))
    assert "float32[1, 400], which is not a photo" in refusal("run", model, photos)
