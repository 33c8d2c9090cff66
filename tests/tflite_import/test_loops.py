"""Long loops and long recurrent layers, against LiteRT."""

import numpy as np
import pytest
from support import tflite_cases_recurrent
from support.tflite_cases import Case
from support.tflite_cases_layers import body
from support.tflite_catalogue import CASES
from support.tflite_models import Graph, Op, chain, constant, given, options, result

SEQUENCES = {str(x): x for x in CASES if "SEQUENCE" in x.op and x.op.endswith(("LSTM", "RNN"))}
INTEGER = "UNIDIRECTIONAL_SEQUENCE_LSTM-int8-lstms"


def counting_to(limit):
    """Its weights are among the loop's tensors, and the body only passes them on."""

    def generate(draw):
        state = [constant(limit * 0), draw.input((2, 3)), given(limit), draw.floats(3, 3)]
        tested, old, new = (body(*state) for _ in range(3))
        going, (product,) = result("bool"), body(state[1])
        steps = [
            Op("ADD", [old[0], constant(limit * 0 + limit.dtype.type(1))], [new[0]]),
            Op("FULLY_CONNECTED", [old[1], old[3], None], [product], options("FullyConnected")),
            Op("COS", [product], [new[1]]),
        ]
        settings = options("While", cond_subgraph_index=1, body_subgraph_index=2)
        results = body(*state)
        return [
            chain(Op("WHILE", state, results, settings), outputs=results[:2]),
            Graph([Op("LESS", [tested[0], tested[2]], [going])], tested, [going]),
            Graph(steps, old, [*new[:2], *old[2:]]),
        ]

    return generate


@pytest.mark.parametrize("limit", [np.int32(0), np.int32(300), np.float32(100)], ids=repr)
def test_a_loop_counts_to_an_input(device, limit):
    Case("WHILE", "float32", counting_to(limit)).check(device, 0)


@pytest.mark.parametrize(
    ("name", "seed"),
    [
        pytest.param(name, seed, marks=[] if (name, seed) == (INTEGER, 1) else [pytest.mark.slow])
        for name in SEQUENCES
        for seed in range(1, 5 if name == INTEGER else 3)
    ],
)
def test_a_long_sequence(device, monkeypatch, name, seed):
    monkeypatch.setattr(tflite_cases_recurrent, "STEPS", 3000 if name == INTEGER else 20)
    monkeypatch.setattr(tflite_cases_recurrent, "UNITS", 8 + seed % 2)
    SEQUENCES[name].check(device, seed)
