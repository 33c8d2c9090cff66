"""Calls a model at many sizes, checks each answer, and counts the traces that they cost."""

import pytest

from support.environment import open_device
from tilework.runtime.executor import Executor
from tilework.runtime.staging import StagedTrace

#: On the reference, a graph that was traced once is evaluated at each size, with no compiling.
DEVICES = ["reference", *(pytest.param(x, marks=pytest.mark.slow) for x in ("opencl", "gles"))]


class Traces:
    """Leaves sizes open on the reference device too. `count` is that of all models' traces."""

    def __init__(self, monkeypatch, device):
        self.count, self.device = 0, open_device(device)
        begin, conclude = Executor.__init__, StagedTrace.conclude

        def opening(executor, *arguments, **options):
            begin(executor, *arguments, **options)
            executor._leaves_open |= device == "reference"

        def counting(trace, outputs):
            self.count += 1
            conclude(trace, outputs)

        monkeypatch.setattr(Executor, "__init__", opening)
        monkeypatch.setattr(StagedTrace, "conclude", counting)

    def follow(self, check, warm_ups, served, special=()):
        """After the `warm_ups`, the `served` sizes cost no trace. The `special` ones may."""
        for size in warm_ups:
            check(size)
        for size in served:
            before = self.count
            check(size)
            assert self.count == before, f"{size} needed a plan of its own"
        for size in special if self.device.id == "reference" else special[:1]:
            check(size)
