"""Compiled templates are kept between processes, and never travel to other machines."""

import jinja2
import pytest

from tilework.core import templates
from tilework.core.cache import Cache, open_cache

PATH = "kernels/map/map.jinja"


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """Loads a template as a new process would, and gives how many times Jinja compiled."""
    monkeypatch.setenv("TILEWORK_CACHE_DIR", str(tmp_path / "cache"))
    original = jinja2.Environment.compile

    def count():
        calls = []
        monkeypatch.setattr(
            jinja2.Environment, "compile", lambda *x: calls.append(x) or original(*x)
        )
        assert templates._environment.__wrapped__().get_template(PATH).name == PATH
        return len(calls)

    return count


def test_a_template_is_compiled_once_and_again_when_its_text_changes(compilations, monkeypatch):
    assert [compilations(), compilations()] == [1, 0]
    monkeypatch.setattr(jinja2.PackageLoader, "get_source", lambda *_: ("new", None, None))
    assert compilations() == 1


def test_code_is_neither_exported_nor_taken_from_an_export(compilations, tmp_path, monkeypatch):
    compilations()
    own = open_cache().path
    assert open_cache().export(tmp_path / "export") == 0
    assert Cache(tmp_path / "other").merge(own) == 0
    monkeypatch.setenv("TILEWORK_CACHE_DIR", str(own))
    assert compilations() == 1
