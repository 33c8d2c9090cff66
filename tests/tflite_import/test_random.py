"""Random operators draw from LiteRT's distributions, anew in each call."""

import numpy as np
import pytest
from support.tflite_catalogue import RANDOM
from support.tflite_models import Op, chain, file_of, given, options, result
from support.tflite_oracle import litert, run

import tilework as tw

COUNT = 20_000


def model_of(name, seed):
    inputs, output = [given(np.int32([2, COUNT]))], result()
    if name == "MULTINOMIAL":
        inputs, output = [given(np.float32([[0, 1, 2], [5, 3, 3]])), COUNT], result("int64")
    node = Op(name, inputs, [output], options("Random", seed=seed, seed2=seed))
    return file_of(chain(node)), [inputs[0].data]


@pytest.mark.parametrize("name", sorted(RANDOM))
def test_the_distribution_is_that_of_litert(name):
    data, inputs = model_of(name, 1)
    (got,), (want,) = run(tw.load(data, device="reference"), inputs), litert(data, inputs)
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    for bound in (-1, 0.1, 0.5, 0.9, 1.5):
        np.testing.assert_allclose((got < bound).mean(1), (want < bound).mean(1), atol=0.025)


@pytest.mark.parametrize("seed", [0, 7])
def test_only_a_seed_repeats_a_load(seed):
    data, inputs = model_of("MULTINOMIAL", seed)
    model = tw.load(data, device="reference")
    first, second = run(model, inputs), run(model, inputs)
    assert not np.array_equal(first, second)
    assert np.array_equal(first, run(tw.load(data, device="reference"), inputs)) == bool(seed)
