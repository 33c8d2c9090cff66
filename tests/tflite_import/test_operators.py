"""Every operator against LiteRT: integers bit for bit, floats within 1e-5."""

import random

import pytest
from support.tflite_catalogue import CASES, RANDOM

from tilework.importers.tflite.registry import OPERATORS

SEEDS = 4
#: These depend most on how a device rounds, shifts and divides.
ALWAYS_ON_DEVICES = (
    "CONV_2D-int16-short_layers",
    "FULLY_CONNECTED-int16-short_sums_next_to_ties",
    "DIV-int8-quotients",
    "DIV-int8-floats_between_codes",
    "FULLY_CONNECTED-int8-accumulators_next_to_ties",
    "WHILE-int8-floats_between_codes_across_a_body",
    "LOG_SOFTMAX-int8-normalisations",
    "RESIZE_BILINEAR-uint8-resizes",
    "RESIZE_BILINEAR-int8-resizes",
    "TFLite_Detection_PostProcess-uint8-best_classes",
    "UNIDIRECTIONAL_SEQUENCE_LSTM-float32-lstms",
)
BY_NAME = {str(case): case for case in CASES}
SAMPLE = dict.fromkeys([*ALWAYS_ON_DEVICES, *random.Random(0).sample(sorted(BY_NAME), 24)])


def test_every_operator_has_a_case():
    assert {case.op for case in CASES} == set(OPERATORS) - RANDOM


@pytest.mark.parametrize("name", BY_NAME)
def test_on_the_reference(name):
    for seed in range(SEEDS):
        BY_NAME[name].check("reference", seed)


@pytest.mark.slow
@pytest.mark.parametrize("name", BY_NAME)
def test_many_more_on_the_reference(name):
    for seed in range(SEEDS, 40):
        BY_NAME[name].check("reference", seed)


@pytest.mark.parametrize(
    "name",
    [name if name in SAMPLE else pytest.param(name, marks=pytest.mark.slow) for name in BY_NAME],
)
def test_on_devices(device, name):
    BY_NAME[name].check(device, 0)
