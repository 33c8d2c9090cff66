"""The code in the README and the docs runs, in a folder that holds the files that it names."""

import os
import re

import pytest
from support.commands import EXECUTABLE, ROOT, execute
from support.environment import open_device
from support.pages import PAGES, blocks, run_python

import tilework as tw

slow = pytest.mark.slow


def commands(page):
    lines = "".join(blocks(page, "sh")).splitlines()
    return [line for line in lines if re.match(r"(\w+=\S+ )*tilework ", line)]


def pages_with(content):
    return pytest.mark.parametrize("page", list(filter(content, PAGES)), ids=lambda page: page.name)


@pytest.fixture
def desk(request, page, tmp_path, monkeypatch):
    if re.search(r"\w\.(onnx|tflite)\b", "".join(blocks(page, "python") + commands(page))):
        models = request.getfixturevalue("shared") / "models"
        for path in models.glob("*/*"):
            (tmp_path / path.name).symlink_to(path)
        (tmp_path / "photos").symlink_to(models / "inputs")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("place", ["opencl", pytest.param("gles", marks=slow)])
@pages_with(lambda page: blocks(page, "python"))
def test_python(page, desk, place, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWORK_DEVICE", open_device(place).id)
    monkeypatch.setenv("TILEWORK_CACHE_DIR", str(tmp_path / "cache"))
    run_python(page)


@pytest.mark.parametrize("place", ["reference", pytest.param("opencl", marks=slow)])
@pages_with(commands)
def test_commands(page, desk, place, tmp_path):
    variables = {
        "PATH": f"{EXECUTABLE.parent}{os.pathsep}{os.environ['PATH']}",
        "TILEWORK_DEVICE": open_device(place).id,
        "TILEWORK_CACHE_DIR": tmp_path / "cache",
    }
    for line in commands(page):
        assert execute("sh", "-c", line, **variables).out


@pages_with(None)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_every_public_name_is_in_the_manual():
    pages = (ROOT / "docs" / f"{name}.md" for name in ("python", "operators", "limits"))
    named = re.findall(r"`(?:tw\.)?(\w+)", "".join(page.read_text() for page in pages))
    assert set(tw.__all__) - set(named) == set()
