"""`Model.stats` counts a model's own work."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple

import numpy as np

import tilework as tw

X = np.ones((3, 5), "float32")


def test_totals_since_loading(device):
    def rare(x):
        return tw.sum(tw.exp(tw.floor(tw.tanh(x))), axis=0)

    model, twin = (tw.compile(rare, device=device) for _ in range(2))
    assert astuple(model.stats()) == (0, 0, 0, 0)
    model(X)
    first = model.stats()
    launches = sum(len(row.kernel.split("+")) for row in twin.profile({"x": X}))
    assert astuple(first) == (1, launches, launches, 1)
    assert twin.stats().compiles == 0
    model(X)
    assert astuple(model.stats()) == (1, launches, 2 * launches, 2)
    model(tw.tensor(X, device=device)).numpy()
    assert astuple(model.stats()) == (1, launches, 3 * launches, 2)
    model.close()
    model(X)
    assert astuple(model.stats()) == (2, launches, 4 * launches, 3)


def test_threads_and_other_models_are_told_apart(device):
    models = [tw.compile(lambda x: x + 1, device=device) for _ in range(2)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda i: models[i % 3 == 0](X), range(60)))
    totals = [model.stats() for model in models]
    assert [(x.plans, x.launches, x.waits) for x in totals] == [(1, 40, 40), (1, 20, 20)]
