"""The start of a model in a new process, where its modules have yet to be imported."""

import subprocess
import sys

import pytest
from support.language_models import Tiny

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
