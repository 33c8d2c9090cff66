"""An interrupt while the library is being imported leaves later calls right."""

import subprocess
import sys
from contextvars import copy_context

import pytest

from tilework.graph.evaluate import answering
from tilework.graph.state import TracedState

SCRIPT = """
import sys
import numpy as np
import tilework as tw

def trace(frame, event, _):
    if frame.f_globals.get("__name__") == sys.argv[1] and frame.f_code.co_name == "<module>":
        raise KeyboardInterrupt

sys.settrace(trace)
try:
    tw.tensor(np.ones(2), device="reference")
    import tilework.core.templates
    sys.exit("nothing was interrupted")
except KeyboardInterrupt:
    pass
x = tw.tensor(np.ones((2, 2)), device="reference")
assert abs(-(x + 1) @ x.T).reshape(4).astype("int32")[0].item() == 4

from tilework.core.templates import Vocabulary
assert Vocabulary("kernels/prelude/integer.jinja")._macros
"""


@pytest.mark.parametrize("module", ["jinja2.loaders", "tilework.api.model"])
def test_an_interrupt_in_the_first_import(module):
    subprocess.run([sys.executable, "-c", SCRIPT, module], check=True, timeout=120)


@pytest.mark.parametrize("block", [lambda: answering(len), lambda: TracedState().active()])
def test_a_block_that_an_interrupt_abandons_ends_silently(block, monkeypatch):
    ignored = []
    monkeypatch.setattr(sys, "unraisablehook", ignored.append)
    manager = block()
    copy_context().run(manager.__enter__)
    del manager
    assert not ignored
