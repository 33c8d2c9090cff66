"""The start of a model in a new process, where its modules have yet to be imported."""

import subprocess
import sys
import threading
import time

import pytest
from support.language_models import Tiny

import tilework as tw
from tilework.core.threads import mapped
from tilework.importers import contents
from tilework.runtime import devices

WITHOUT = """
import sys
sys.modules[sys.argv[2]] = None
import tilework as tw
try:
    tw.LanguageModel(sys.argv[1], device="reference")
except tw.UnsupportedError as error:
    print(error)
"""
IMPORTS = """
import sys
import tilework as tw
import tilework.cli.generation, tilework.language.genai_words
assert "numpy" not in sys.modules, "a tokenizer's job would have to wait for it"
tw.LanguageModel(sys.argv[1], device="reference")
import tilework.language.genai_folder
assert not {"gguf", "tilework.api", "pyopencl"} & set(sys.modules)
import gguf
from tilework.importers.gguf import tables
assert gguf.constants.GGML_QUANT_SIZES == tables.GGML_QUANT_SIZES
"""


def output_of(script, *arguments):
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.mark.parametrize("package", ["gguf", "tokenizers"])
def test_a_missing_package_is_named(package, tmp_path):
    printed = output_of(WITHOUT, Tiny(layers=1).save(tmp_path), package)
    assert f"need the package {package}: pip install 'tilework[language]'" in printed


def test_a_start_imports_only_what_it_needs(tmp_path):
    output_of(IMPORTS, Tiny(layers=1).save(tmp_path))


def test_an_error_does_not_wait_for_the_hash_of_a_large_file(tmp_path, monkeypatch):
    chunks, hashed, has_begun = range(2000), [], threading.Event()

    def slowly(chunk):
        has_begun.set()
        time.sleep(0.005)
        hashed.append(chunk)

    def refuse(_):
        has_begun.wait(10)
        raise tw.DeviceError("no device matches")

    monkeypatch.setattr(contents, "digest_of", lambda _: list(mapped(slowly, chunks, 2)))
    monkeypatch.setattr(devices, "select_replaying", refuse)
    with pytest.raises(tw.DeviceError, match="no device"):
        tw.LanguageModel(Tiny(layers=1).save(tmp_path), device="reference")
    assert 0 < len(hashed) < len(chunks)
