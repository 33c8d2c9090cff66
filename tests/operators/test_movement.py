import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices
from support.operators import assert_equal, generators, random_array, real_values, together

import tilework as tw

TYPES = st.sampled_from(["uint8", "float16", "float32", "int64", "bool"])
PAIR, COLUMN = np.array([1, -1]), np.array([[0], [2], [1]], "uint8")

MOVES = {
    "transpose": lambda m, x: m.transpose(x, (2, 0, -2)),
    "reverse axes": lambda m, x: x.T.reshape(-1, 6).transpose(1, 0),
    "broadcast_to": lambda m, x: m.broadcast_to(m.expand_dims(x, (0, 2)), (2, 3, 2, 4, 5)),
    "squeeze": lambda m, x: m.squeeze(x[:1, :, :1], 0),
    "concatenate": lambda m, x: m.concatenate([x, x[:, :1], x[:, :0], x[:, ::-1]], 1),
    "concatenate flat": lambda m, x: m.concatenate([x, x[0]], None),
    "stack": lambda m, x: m.stack(m.split(x, 5, -1)[::-1], -1),
    "split": lambda m, x: m.split(x, [1, -1], 1)[1],
    "pad": lambda m, x: m.pad(x, ((0, 0), (1, 2), (3, 0)), constant_values=255),
    "reflect": lambda m, x: m.pad(x, (1, 6), "reflect"),
    "edge": lambda m, x: m.pad(x, 1, mode="edge"),
    "take": lambda m, x: m.take(x, COLUMN, axis=1),
    "take flat": lambda m, x: m.take(x, [59, -60]),
    "take_along_axis": lambda m, x: m.take_along_axis(x, COLUMN[..., None], 1),
}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_movement_is_numpys(device, move):
    x = random_array(np.random.default_rng(0), (3, 4, 5), "uint8")
    assert_equal(together(device, lambda x: move(tw, x), x)[0], move(np, x))


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_movement_keeps_the_meaning_of_codes(move):
    codes, quant = random_array(np.random.default_rng(1), (3, 4, 5), "int8"), tw.Quant(4.25, -3)
    got = move(tw, tw.tensor(codes, device="reference", quant=quant))
    assert got.quant == quant
    assert_equal(real_values(got.numpy(), quant), move(np, real_values(codes, quant)))


def test_basic_indexing(for_all):
    @for_all(12)
    def _(draw, device):
        shape = draw(array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=7))
        x, index = (
            random_array(draw(generators), shape, draw(TYPES)),
            draw(basic_indices(shape, allow_newaxis=True)),
        )
        assert_equal(tw.tensor(x, device=device)[index], x[index])


def test_indexing_by_arrays(for_all):
    items = st.sampled_from([PAIR, COLUMN, [2, 0], 1, slice(None), slice(3, 0, -2), None, ...])

    @for_all(8)
    def _(draw, device):
        x = random_array(draw(generators), (3, 4, 5, 3), draw(TYPES))
        several = st.lists(items, min_size=1, max_size=4)
        index = tuple(draw(several.filter(lambda listed: sum(i is ... for i in listed) < 2)))
        assert_equal(tw.tensor(x, device=device)[index], x[index])


def test_indexing_by_masks(device):
    x = random_array(np.random.default_rng(3), (3, 4, 5), "float32")
    resident = tw.tensor(x, device=device)
    assert_equal(resident[resident > 1], x[x > 1])
    assert_equal(resident[..., x[0] > 0], x[..., x[0] > 0])
    assert_equal(resident[[False] * 3], x[:0])


@pytest.mark.parametrize("bad", [5, -6, 2**31 - 1, 2**32 + 1])
def test_an_index_out_of_range_is_refused(device, bad):
    table = np.arange(10, dtype="float32").reshape(5, 2)
    embed = tw.compile(lambda ids: tw.take(table, ids, 0), device=device)
    with pytest.raises(tw.InputError):
        embed(np.array([0, bad]))
    with pytest.raises(tw.InputError):
        tw.tensor(table, device=device)[[bad]]
    assert_equal(embed(np.array([4, -5])), table[[4, 0]])


@pytest.mark.parametrize(
    "move",
    [
        lambda x: x.transpose(1, 2, 0),
        lambda x: x.reshape(3, 1, 4, 5),
        lambda x: x[1, None, ::-2],
        lambda x: x[:, 2],
        lambda x: x[PAIR, :, PAIR],
    ],
)
def test_scales_follow_their_channels(move):
    codes = random_array(np.random.default_rng(2), (3, 4, 5), "int8")
    quant = tw.Quant([1, 2, 3, 4], [0, 1, 2, 3], axis=-2)
    got = move(tw.tensor(codes, device="reference", quant=quant))
    assert_equal(real_values(got.numpy(), got.quant), move(real_values(codes, quant)))


def test_joining_different_codes_gives_real_values():
    a, b = (tw.tensor(np.int8([4]), device="reference", quant=tw.Quant(s)) for s in (1, 2))
    assert_equal(tw.concatenate([a, b]), [4, 8], "float32")
