"""Plans: their memory, their weights and their reports."""

import itertools
import weakref

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from support.drivers import held
from support.operators import assert_close, random_array

import tilework as tw
from tilework.runtime.arena import Life, lay_out
from tilework.runtime.resident import Pool
from tilework.runtime.routines import Routine

lives = st.builds(lambda first, span: Life(first, first + span), *[st.integers(0, 70)] * 2)
sizes = st.lists(st.integers(1, 10), min_size=30, max_size=30)


@settings(max_examples=200)
@given(st.lists(lives, max_size=30), sizes, sizes, st.sampled_from([10, 25, 1000]))
def test_tensors_alive_together_never_overlap_at_any_size(listed, planned, other, limit):
    layout = lay_out(dict(enumerate(listed)), planned)
    for nbytes in (planned, other):
        places, blocks = layout.places(nbytes, limit)
        assert max(blocks, default=0) <= limit
        assert sum(blocks) >= layout.largest_live_set(nbytes)
        for (i, a), (j, b) in itertools.combinations(enumerate(listed), 2):
            (block, start), (other_block, other_start) = places[i], places[j]
            if block == other_block and a.first <= b.last and b.first <= a.last:
                assert start + nbytes[i] <= other_start or other_start + nbytes[j] <= start


def deep_network(layers):
    rng = np.random.default_rng(0)
    filters = [rng.normal(0, 0.1, (16, 3, 3, 16)).astype("float32") for _ in range(layers)]
    biases = [random_array(rng, 16, "float32") for _ in range(layers)]

    def network(x):
        for w, b in zip(filters, biases, strict=True):
            x = tw.conv2d(x, w, b, padding="same", activation="relu")
        return x

    return network, sum(x.nbytes for x in filters + biases)


def test_like_layers_keep_their_own_weights_and_share_memory(device):
    network, weight_bytes = deep_network(6)
    model = tw.compile(network, device=device)
    for size in (8, 11):
        x = random_array(np.random.default_rng(size), (1, size, size, 16), "float32")
        assert_close(model(x), tw.compile(network, device="reference")(x))
        use = model.memory({"x": x})
        assert use.planned == use.largest_live_set <= 2 * (x.nbytes + 256) + use.scratch
        assert weight_bytes <= use.weights <= 1.05 * weight_bytes


def test_a_large_table_is_held_once_for_all_lengths(device):
    table = random_array(np.random.default_rng(0), (2048, 32), "float32")

    def embed(ids):
        return tw.take(table, ids, axis=0) + table[: ids.shape[0]]

    model = tw.compile(embed, device=device)
    for length in (5, 6, 7):
        ids = np.arange(length, dtype="int32") * 300
        assert_close(model(ids), table[ids] + table[:length])
    assert model.memory({"ids": ids}).weights < 1.1 * table.nbytes


def test_a_plan_still_runs_after_a_larger_one_took_its_memory(device):
    model = tw.compile(lambda x: tw.softmax(x, axis=0), device=device)
    small, large = (random_array(np.random.default_rng(0), (n, 8), "float32") for n in (9, 900))
    first = model(small)
    model(large)
    np.testing.assert_array_equal(model(small), first)


def test_profile_and_verify_cover_every_step(device):
    model = tw.compile(deep_network(2)[0], device=device)
    inputs = {"x": random_array(np.random.default_rng(0), (1, 8, 8, 16), "float32")}
    rows, verdict = model.profile(inputs), model.verify(inputs)
    assert [(row.device, row.operations) for row in rows] == [(device.id, 2 * 64 * 16 * 144)] * 2
    assert all(row.seconds > 0 and row.kernel.startswith("conv_f32") for row in rows)
    assert verdict.ok and [step.layers for step in verdict.steps] == [row.layers for row in rows]


def test_spare_buffers_do_not_pile_up_as_shapes_change(device):
    pool, buffers = Pool(device), weakref.WeakSet()
    with held(device):
        for extra in range(40):
            buffers.add(pool.allocate((4 << 20) + 256 * extra).region.buffer)
        assert sum(buffer.nbytes for buffer in buffers) < 25 << 20
        assert pool.allocate((4 << 20) + 256 * extra).region.buffer in buffers


def test_results_that_a_loop_holds_together_are_reused_beyond_the_limit(device):
    pool, buffers = Pool(device), weakref.WeakSet()
    pool._limit = 3 << 20
    with held(device):
        first = {x.region.buffer for x in [pool.allocate(1 << 20) for _ in range(10)]}
        for _ in range(20):
            assert {x.region.buffer for x in [pool.allocate(1 << 20) for _ in range(10)]} == first
        buffers.update(first)
        del first
        for _ in range(100):
            pool.allocate(1 << 20)
        assert len(buffers) <= 4


def test_freed_tensors_give_way_to_a_models_weights(device, monkeypatch):
    freed = weakref.ref(tw.tensor(np.ones(12345), device=device)._data.region.buffer)
    allocate, w = device.allocate, np.eye(300, dtype="float32") * 3

    def short_of_memory(nbytes):
        if freed() and nbytes >= w.nbytes:
            raise tw.DeviceError("out of memory")
        return allocate(nbytes)

    assert freed()
    monkeypatch.setattr(device, "allocate", short_of_memory)
    np.testing.assert_array_equal(tw.compile(lambda x: x @ w, device=device)(w[:2]), 3 * w[:2])


def test_a_new_shape_generates_only_the_steps_that_it_changes(device, monkeypatch):
    built, original = [], Routine.__init__
    monkeypatch.setattr(Routine, "__init__", lambda *x: built.append(x) or original(*x))
    w = np.eye(8, dtype="float32")
    model = tw.compile(lambda x, past: (x @ (2 * w), -past), device=device)
    for length in (3, 4, 5):
        doubled, _ = model(w[:2], np.ones(length, "float32"))
        np.testing.assert_array_equal(doubled, 2 * w[:2])
    assert len(built) == 2 + 1


def test_a_plan_lets_go_of_the_buffers_that_the_pool_drops(device):
    model = tw.compile(lambda x: x + 1, device=device)
    x = tw.tensor(np.arange(12_345, dtype=np.int32), device=device)
    result = model(x)
    assert result.numpy()[-1] == 12_345
    buffer = weakref.ref(result._data.region.buffer)
    del result
    for size in range(3):
        others = [tw.tensor(np.zeros(64 * size + 1, np.int32), device=device) for _ in range(70)]
    del others
    assert buffer() is None
    assert model(x).numpy()[0] == 1
