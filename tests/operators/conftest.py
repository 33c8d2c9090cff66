"""Running a property on a device."""

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from support.environment import EXHAUSTIVE, open_device

_THOROUGH = 10
_MANY = _THOROUGH if EXHAUSTIVE else 3


@pytest.fixture(params=[1, pytest.param(_MANY, marks=pytest.mark.slow)], ids=["few", "many"])
def for_all(request, device):
    """`@for_all(examples)` checks the function `property(draw, device)` there and then.

    Each example costs a device some kernels, so the reference, which has none, gets many more.
    """

    def on(place, examples, property):
        @seed(request.node.name)
        @settings(max_examples=examples)
        @given(st.data())
        def run(data):
            property(data.draw, place)

        run()

    def decorator(examples):
        def check(property):
            on(open_device("reference"), examples * _THOROUGH, property)
            on(device, examples * request.param, property)

        return check

    return decorator
