"""The tuner notices faults that only NaNs or equal values bring out."""

import dataclasses
import re

import numpy as np
import pytest

import tilework as tw
from tilework.graph.value import at_run_time
from tilework.kernels.reduce.family import ReduceFamily
from tilework.kernels.reduce.walk import ReduceChoice
from tilework.runtime.tuning.bench import Bench

DEFAULT, PLANTED = (ReduceChoice(True, 1, 1, unroll, 1, 1, 1) for unroll in (1, 2))
OTHER_AT_TIES = {"is_less": "is_at_most", "is_at_most": "is_less"}


@pytest.mark.parametrize(
    ("operator", "old", "new", "discarded"),
    [
        (tw.max, "float_maximum", "float_maximum", 0),
        (tw.max, r"float_maximum\((\w+), (\w+)\)", r"(\1 < \2 ? \2 : \1)", 1),
        (tw.argmax, r"is_nan\(\w+\)", "0", 1),
        (tw.argmax, "is_less|is_at_most", lambda found: OTHER_AT_TIES[found[0]], 1),
    ],
    ids=["right", "max skips NaN", "argmax skips NaN", "last of equals"],
)
def test_a_planted_extremum(device, monkeypatch, tmp_path, operator, old, new, discarded):
    build = ReduceFamily.build

    def spoiling(family, choice):
        launch = build(family, choice)
        body, count = re.subn(old, new, launch.op.text.body)
        assert count
        text = dataclasses.replace(launch.op.text, body=body, name="planted")
        spoiled = at_run_time(dataclasses.replace(launch.op, text=text), *launch.inputs)
        return spoiled if choice == PLANTED else launch

    def planted_first(bench, plans, inputs, result):
        bench.run(plans[0], inputs, result)
        return [0.5 if plan.plan.steps[0].name == "planted" else 1.0 for plan in plans]

    monkeypatch.setenv("TILEWORK_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(ReduceFamily, "space", lambda _: iter([DEFAULT, PLANTED]))
    monkeypatch.setattr(ReduceFamily, "cost", lambda _, choice: choice.unroll)
    monkeypatch.setattr(ReduceFamily, "build", spoiling)
    monkeypatch.setattr(Bench, "seconds", planted_first)
    model = tw.compile(lambda x: operator(x, 1), device=device)
    assert model.tune({"x": np.zeros((20, 30), "float32")}).discarded == discarded
