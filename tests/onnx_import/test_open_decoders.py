"""Decoders as exporters write them: one plan for prompts, and one for every later token."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support.environment import open_device
from support.onnx_models import assert_close, session
from support.plans import follow_guards
from support.varying import DEVICES, Traces

import tilework as tw

decoders = SimpleNamespace(
    **runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "decoders.py"))
)
KINDS = ["grouped_query", "plain", "cross_attending"]


class Decoder:
    def __init__(self, kind, device):
        shared = 4 if kind == "cross_attending" else 2
        self.size = decoders.Dimensions(2, 4, shared, 16, 24, 50, 600)
        file = getattr(decoders, kind)(self.size)
        self.model, self.oracle = tw.load(file.SerializeToString(), device=device), session(file)

    def feeds(self, batch, tokens, past):
        return decoders.feeds(list(self.model.inputs), self.size, batch, tokens, past, 11)

    def check(self, sizes, masked=0):
        """The last row's mask ends in so many zeros."""
        inputs = self.feeds(*sizes)
        if masked:
            inputs["attention_mask"][-1, -masked:] = 0
        assert_close(self.model.run(inputs).values(), self.oracle.run(None, inputs), 1e-5)


@pytest.fixture(params=DEVICES)
def traces(request, monkeypatch):
    return Traces(monkeypatch, request.param)


@pytest.mark.parametrize("kind", KINDS)
def test_one_plan_serves_every_token(traces, kind):
    # From an empty cache, the first open length is by chance equal to other sizes.
    first, later = (0, 1, 2), (3, 4, 15, 16, 63, 64, 65, 599)
    traces.follow(
        Decoder(kind, traces.device).check, *([(1, 1, n) for n in x] for x in (first, later))
    )


@pytest.mark.parametrize("kind", KINDS)
def test_one_plan_serves_every_prompt(traces, kind):
    first, later = (9, 4), (2, 3, 16, 33, 70)
    traces.follow(
        Decoder(kind, traces.device).check, *([(1, n, 0) for n in x] for x in (first, later))
    )


@pytest.mark.parametrize("kind", KINDS)
def test_one_plan_serves_batches_of_several_tokens(traces, kind):
    if kind == "grouped_query":
        # ONNX Runtime takes several tokens after a past only in a batch of one.
        first, later = [(1, 3, 5), (1, 4, 9)], [(1, 2, 2), (1, 16, 16), (1, 35, 3)]
    else:
        first, later = [(2, 3, 5), (3, 4, 9)], [(2, 2, 2), (4, 16, 16), (5, 35, 3)]
    traces.follow(Decoder(kind, traces.device).check, first, later)


@pytest.mark.parametrize("kind", KINDS[:2])
def test_a_plan_for_full_rows_does_not_serve_ragged_ones(traces, kind):
    decoder = Decoder(kind, traces.device)
    for past, masked in ((5, 0), (8, 0), (8, 3), (9, 0), (12, 1)):
        decoder.check((2, 1, past), masked)
    for tokens, masked in ((5, 0), (8, 0), (8, 3)):
        decoder.check((2, tokens, 0), masked)


@pytest.mark.parametrize("kind", KINDS[:2])
def test_a_step_is_right_around_its_guards(traces, monkeypatch, kind):
    decoder = Decoder(kind, traces.device)

    def check(past):
        if past < decoder.size.positions or kind != "grouped_query":
            decoder.check((1, 1, past))
        else:
            with pytest.raises(tw.InputError):
                decoder.model.run(decoder.feeds(1, 1, past))

    shapes = np.array(
        [[n for x in decoder.feeds(1, 1, k).values() for n in x.shape] for k in (0, 1)]
    )
    growth = shapes[1] - shapes[0]
    follow_guards(monkeypatch, check, lambda n: (shapes[0] + n * growth).tolist(), (7, 20), 602)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "per_layer"), [("grouped_query", 11), ("plain", 13)])
def test_a_step_waits_once_and_repeats_no_keys(kind, per_layer):
    decoder = Decoder(kind, open_device("opencl"))
    for past in (7, 20):
        decoder.check((1, 1, past))
    inputs, before = decoder.feeds(1, 1, 500), decoder.model.stats()
    decoder.model.run(inputs)
    assert decoder.model.stats().waits == before.waits + 1
    rows = decoder.model.profile(inputs)
    assert sum(row.kernel.startswith("attention") for row in rows) == 2
    assert len(rows) <= 2 * per_layer + 14
    # Besides attention, only the appends touch the cache.
    assert sum(row.bytes_moved > 2 * inputs["past.0.key"].nbytes for row in rows) == 6


def test_grouped_query_attention_appends_as_it_attends():
    """It takes buffers for the heads, the angles and both caches."""
    decoder = Decoder("grouped_query", device := open_device("vulkan"))
    names = [name for name in decoder.model.inputs if name.startswith("past")]
    want = decoder.feeds(2, 1, 61)
    got = {name: tw.tensor(want[name], device=device) for name in names}
    for past in range(61, 66):
        inputs = decoder.feeds(2, 1, past)
        results = list(decoder.model.run(inputs | got).values())
        expected = decoder.oracle.run(None, inputs | {name: want[name] for name in names})
        assert_close(map(np.asarray, results), expected, 1e-5)
        got, want = (dict(zip(names, x[1:], strict=True)) for x in (results, expected))
    rows = decoder.model.profile(decoder.feeds(2, 1, 66) | got)
    assert not any(row.kernel.startswith("append") for row in rows)
