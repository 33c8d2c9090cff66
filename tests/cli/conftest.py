import pytest
from support.commands import colour_classifier, colour_photos, saved


@pytest.fixture
def classifier(tmp_path):
    return saved(tmp_path / "colours.tflite", colour_classifier())


@pytest.fixture
def photos(tmp_path):
    return colour_photos(tmp_path / "photos")
