"""Real applications give the same results with Tilework's class as with their own runtime's.

All but the detection script need the `clients` extra, which `make test-clients` installs.
"""

import importlib
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from support.environment import open_device

import tilework as tw

pytestmark = pytest.mark.slow


@pytest.fixture
def clients(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("clients")


def results(client, shared, ours=tw.InferenceSession, theirs=onnxruntime.InferenceSession):
    made = []

    def noting(*arguments, **options):
        made.append(ours(*arguments, **options, device=open_device("opencl")))
        return made[-1]

    got, want = (client(each, shared / "models")() for each in (noting, theirs))
    assert made and all(each.model.stats().launches for each in made)
    return got, want


def test_rapid_ocr(clients, shared):
    pytest.importorskip("rapidocr_onnxruntime")
    got, want = results(clients.rapid_ocr, shared)
    assert len(want) == len(clients.LINES)
    assert [row[:2] for row in got] == [row[:2] for row in want]
    np.testing.assert_allclose([row[2] for row in got], [row[2] for row in want], atol=1e-3)


def test_piper(clients, shared):
    pytest.importorskip("piper")
    got, want = results(clients.piper, shared)
    assert got.shape == want.shape
    assert np.linalg.norm(got - want) < 1e-3 * np.linalg.norm(want)


def test_silero_vad(clients, shared):
    pytest.importorskip("silero_vad")
    got, want = results(clients.silero_vad, shared)
    assert got[0] == want[0] != []
    np.testing.assert_allclose(got[1], want[1], atol=1e-4)


def test_a_detection_script(clients, shared):
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    reference = partial(Interpreter, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    got, want = results(clients.detection, shared, tw.Interpreter, reference)
    assert [row[:2] for row in got] == [row[:2] for row in want] != []
    np.testing.assert_allclose([row[2] for row in got], [row[2] for row in want], atol=1e-6)


def test_pytorch_s_tensors_go_in_and_out():
    torch = pytest.importorskip("torch")
    x, device = torch.arange(6.0).reshape(2, 3).T, open_device("opencl")
    assert torch.equal(torch.from_dlpack(tw.tensor(x, device=device) + x), 2 * x)
    assert tw.compile(lambda y: y * y, device=device)(x).tolist() == (x * x).tolist()
    with pytest.raises(tw.InputError, match="detach"):
        tw.tensor(x.clone().requires_grad_(), device=device)
