import sys

import pytest
from support.commands import Outcome, colour_classifier, colour_photos, saved

from tilework.cli import main


@pytest.fixture
def classifier(tmp_path):
    return saved(tmp_path / "colours.tflite", colour_classifier())


@pytest.fixture
def photos(tmp_path):
    return colour_photos(tmp_path / "photos")


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Runs a command in this process, on the reference device, in the test's folder."""
    monkeypatch.setenv("TILEWORK_DEVICE", "reference")
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["tilework", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        outcome = Outcome(*capsys.readouterr())
        assert (exit.value.code or 0) == status, outcome
        return outcome

    return run


@pytest.fixture
def refused(cli):
    """The one line that a mistake gets."""

    def run(*arguments):
        out, err = cli(*arguments, status=1)
        assert not out
        (line,) = err.splitlines()
        return line

    return run
