"""What users have tuned must keep working: the samples are never regenerated, only added to."""

import json
from pathlib import Path

import pytest
from support.candidates import Case
from support.environment import open_device
from support.steps import STEPS

from tilework.core.cache import open_cache
from tilework.runtime.choices import chosen

SAMPLES = json.loads((Path(__file__).parent / "samples" / "choices-1.json").read_text())


@pytest.mark.parametrize("name", SAMPLES)
def test_a_choice_stored_in_format_1_is_found(name, own_cache):
    device, stored = open_device("gles minimum"), SAMPLES[name]
    open_cache().store_choice(device.identity, stored["key"], stored["choice"])
    choice = chosen(device.identity, Case(device, *STEPS[name]).family)
    renamed = stored["choice"].replace('"team"', '"members"').replace('"turn"', '"unroll"')
    assert json.loads(renamed).items() <= choice._asdict().items()
