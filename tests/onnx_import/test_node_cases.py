"""ONNX's own node tests. Each case passes, is refused, or is listed here with its reason."""

import random
import re

import pytest
from support.onnx_node_cases import all_cases, counted_cases, outcome

DIFFERENT = {
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "it counts cells beyond the padding, which ONNX Runtime does not do either"
    ),
    "dft_inverse(_opset19)?": "it expects its own rounding noise, of 2e-7, where the answer is 0",
    "logsoftmax_small_log_probability_float(32|64)_.*_expanded.*": (
        "its own graph adds to 1 a term that rounds away, yet it allows no error in the logarithm"
    ),
    "bernoulli.*": "it expects the draws of NumPy's legacy generator",
}
DIFFERENT_ON_DEVICES = {
    "attention_4d_causal_fp16": "two results are two steps of a half away; its tolerance is less",
}

REFUSED = "dequantizepacked|image_decoder|not_.d|tfidfvectorizer|training_dropout"
SHARE_PASSED = {"opencl": 0.85, "gles": 0.83, "vulkan": 0.83}


def check(cases, device):
    """The names of the cases that pass."""
    listed = "|".join([*DIFFERENT, *(DIFFERENT_ON_DEVICES if device != "reference" else ())])
    outcomes = {name: outcome(case, device) for name, case in cases.items()}
    assert not {
        name: result
        for name, result in outcomes.items()
        if result not in ("passed", "refused") and not re.fullmatch(f"test_({listed})", name)
    }
    refused = (name for name in counted_cases() if outcomes.get(name) == "refused")
    assert not [name for name in refused if not re.match(f"test_({REFUSED})", name)]
    return [name for name, result in outcomes.items() if result == "passed"]


def test_every_case_on_the_reference():
    assert len(check(counted_cases(), "reference")) >= 0.95 * len(counted_cases())


@pytest.mark.slow
def test_expanded_cases_and_other_types_pass_or_are_refused():
    assert check({n: c for n, c in all_cases().items() if n not in counted_cases()}, "reference")


def test_a_sample_on_the_device(device):
    cases = counted_cases()
    assert check({name: cases[name] for name in random.Random(0).sample(sorted(cases), 25)}, device)


@pytest.mark.slow
def test_every_case_on_the_device(device):
    passed = check(counted_cases(), device)
    assert len(passed) >= SHARE_PASSED[device.backend] * len(counted_cases())
