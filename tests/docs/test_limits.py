"""The table in docs/limits.md has the source's numbers."""

import pytest
from support.commands import ROOT

from tilework.backends.common import KEPT_PROGRAMS
from tilework.core.cache_format import MAX_BINARY_BYTES, MAX_PLAN_BYTES, MAX_PLAN_ENTRIES
from tilework.core.capabilities import MAX_INDEX
from tilework.graph import loops
from tilework.graph.build import fourier, scatter
from tilework.graph.parts.steps import MAX_PARTS
from tilework.importers import limits
from tilework.importers.onnx.parser import MAX_EXPANDED_BYTES
from tilework.importers.tflite.geometry import MAX_LISTED
from tilework.runtime.storage.encoding import MAX_BYTES

#: By the words that a row starts with.
LIMITS = {
    "Elements in a tensor": MAX_INDEX,
    "Parts of one step": MAX_PARTS,
    "Axes": limits.MAX_RANK,
    "Layers": limits.MAX_LAYERS,
    "Levels": limits.MAX_NESTING,
    "Trips of all": loops.MAX_TRIPS,
    "Trips of a loop": loops.FEW_TRIPS,
    "Elements of the ranges": limits.MAX_GENERATED,
    "Points": fourier.MAX_LENGTH,
    "Largest prime": fourier.MAX_FACTOR,
    "Updates": scatter.MAX_SORTED,
    "Entries": MAX_LISTED,
    "Bytes that an ONNX": MAX_EXPANDED_BYTES,
    "Bytes of the [stored": MAX_PLAN_BYTES,
    "Bytes of the binaries": MAX_BINARY_BYTES,
    "Records": MAX_PLAN_ENTRIES,
    "Bytes of one stored": MAX_BYTES,
    "Kernels": KEPT_PROGRAMS,
}


@pytest.mark.parametrize("words", LIMITS)
def test_a_limit_is_current(words):
    lines = (ROOT / "docs" / "limits.md").read_text().splitlines()
    (row,) = (line for line in lines if line.startswith(f"| {words}"))
    assert row.split(" | ")[1] == f"{LIMITS[words]:,}"
