"""A plan is a value: it is made, printed and stored with no device."""

import re

import pytest
from support.pretend import PROFILES
from support.warm import W, dense

from tilework.backends import discovery
from tilework.core.guards import Scope
from tilework.core.spec import Form
from tilework.core.symbols import new_size
from tilework.core.types import FLOAT32
from tilework.graph.graph import Graph
from tilework.graph.value import placeholder
from tilework.importers import ModelFile
from tilework.kernels.codegen.buffers import packed_bytes
from tilework.runtime.planning import Traced, make_plan
from tilework.runtime.routines import RoutineCache
from tilework.runtime.storage.encoding import Codec


@pytest.mark.parametrize("profile", ["gles minimum", "mali-g52 opencl", "processor"])
def test_capabilities_are_enough_to_make_print_and_store_a_plan(profile, monkeypatch):
    monkeypatch.delattr(discovery, "find_device")
    file, scope = ModelFile.read(dense().SerializeToString()), Scope()
    contents = file.contents()
    x = placeholder(Form((new_size(scope, 12, True), 8), FLOAT32))
    graph = Graph((x,), tuple(file.blueprint(None, contents).trace({"x": x}).values()))
    plan, _ = make_plan(Traced(graph, scope.guards(), [12]), RoutineCache(PROFILES[profile]))

    text = str(plan)
    assert re.match(r"guard \d+ <= s0", text)
    assert "\ninput t0: float32[s0, 8]\n" in text
    assert re.search(
        r"\nstep t\d: float32\[s0, 600\]  # 'product', 'y'\n +\w+\(.*w\d.* groups", text
    )
    assert re.search(r"\noutput t\d: float32\[s0, 600\]$", text)

    stored = Codec(contents).encode(plan)
    assert len(stored) < W.nbytes / 2, "weights stay in their file"
    copy = Codec(file.contents()).decode(stored)
    assert (str(copy), copy.steps, copy.layout) == (text, plan.steps, plan.layout)
    for ours, theirs in zip(copy.weights.values(), plan.weights.values(), strict=True):
        assert ours.digest == theirs.digest
        assert packed_bytes(ours).tobytes() == packed_bytes(theirs).tobytes()
