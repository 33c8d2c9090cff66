import pytest
from PIL import Image
from support.commands import COLOURS, colour_classifier, saved


@pytest.fixture
def classifier(tmp_path):
    return saved(tmp_path / "colours.tflite", colour_classifier())


@pytest.fixture
def photos(tmp_path):
    """A folder with blue.png, green.png and red.png."""
    folder = tmp_path / "photos"
    folder.mkdir()
    for name, colour in zip(COLOURS, [(204, 51, 0), (0, 204, 51), (51, 0, 204)], strict=True):
        Image.new("RGB", (20, 10), colour).save(folder / f"{name}.png")
    return folder
