"""No choice, whoever makes it, hands a driver's compiler more code than the bound."""

import dataclasses

import numpy as np
import pytest
from support.candidates import Case
from support.environment import open_device
from support.pretend import PROFILES
from support.steps import F16, F32, I8, U8, attention, chain, conv, quantized_conv, weights, window

import tilework as tw
from tilework.core.kernel import KernelText
from tilework.core.spec import Form
from tilework.graph import build as g
from tilework.graph.fused import Fused
from tilework.graph.graph import Graph
from tilework.graph.passes import lower
from tilework.graph.value import placeholder
from tilework.kernels.bound import bounded, largest_kernel
from tilework.kernels.catalogue import family_of
from tilework.kernels.size import code_size
from tilework.runtime import routines
from tilework.runtime.choices import chosen, store_choice
from tilework.runtime.routines import Routine, RoutineCache

profiles = pytest.mark.parametrize("profile", ["processor", "desktop", "gles minimum"])


def repeated(function, count):
    def apply(x):
        for _ in range(count):
            x = g.elementwise(function, x)
        return x

    return apply


def gelu(x):
    return x * 0.5 * (g.elementwise("erf", x * 0.7071) + 1)


def dense(x):
    return g.matmul(x, weights((x.shape[-1], 768))) + weights((768,))


def followed_by(tail, side):
    """A step of each family, with `tail` before or after its loop."""
    image, matrix = ((1, side, side, 16), F32), ((2 * side, 4 * side), F32)
    depthwise = conv((16, 3, 3, 1), window(3, 1, 1), groups=16)
    return {
        "map": (lambda x: tail(g.transpose(x) + 1), matrix),
        "conv": (chain(conv((16, 3, 3, 16), window(3, 1, 1)), tail), image),
        "odd matmul": (lambda x: tail(g.matmul(x, weights((4 * side, 33))) / 16), matrix),
        "depthwise": (chain(depthwise, tail), image),
        "pair": (chain(chain(conv((16, 1, 1, 16), window(1)), tail), depthwise), image),
        "prologue": (lambda x: g.reduce("sum", tail(x), 0), matrix),
        "epilogue": (lambda x: tail(g.reduce("max", x, 0)), matrix),
        "rows": (lambda x: tail(g.softmax(x)), matrix),
        "attention": (lambda x: tail(attention(x, x, x)), image),
    }


HEAVY = followed_by(repeated("tan", 80), 64) | {
    "pieces": (
        lambda x: g.concat([g.slice_axis(x, 1, i, i + 1) for i in range(90, 0, -1)], 1),
        ((4096, 128), U8),
    )
}
ORDINARY = {
    "gelu": (chain(dense, gelu), ((512, 768), F32)),
    "halves": (lambda a: g.convert(gelu(g.matmul(a, a)), F16), ((4096, 4096), F16)),
    "bytes": (quantized_conv((256, 3, 3, 256), window(3, 1, 1)), ((32, 14, 14, 256), I8)),
    "photo": (conv((64, 7, 7, 3), window(7, 2, 3)), ((32, 224, 224, 3), F32)),
    "depthwise": (quantized_conv((96, 5, 5, 1), window(5), groups=96), ((8, 56, 56, 96), I8)),
    "attention": (lambda x: attention(x, x, x), ((8, 12, 384, 64), F32)),
    "argmax": (lambda x: g.reduce("argmax", x, 0), ((4096, 4096), F32)),
}


def families(profile, function, *operands):
    inputs = tuple(placeholder(Form(shape, np.dtype(dtype))) for shape, dtype in operands)
    nodes = lower(Graph(inputs, (function(*inputs),)), PROFILES[profile]).graph.nodes()
    return [family_of(x.op, PROFILES[profile]) for x in nodes if isinstance(x.op, Fused)]


def test_helpers_count_at_each_call_and_hinted_loops_at_each_iteration():
    def size(body):
        functions = "float twice(float x) {\nreturn x + x;\n}\n"
        functions += "float more(float x) {\nreturn twice(x) * twice(x);\n}\n#define slow pow"
        return code_size(KernelText("k", (), (), 1, functions, "", body))

    loop = "for (int i = 0; i < 10; i++) {\nif (x) {\nx = more(x);\n}\n}"
    assert size("x = more(x) - more(y);") == 7
    assert size(f"UNROLL\n{loop}") == 30 > size(loop)
    assert size("x = slow(x, y);") == size("x = pow(x, y);") > 100


@profiles
@pytest.mark.parametrize("name", HEAVY)
def test_the_most_unrolled_choice_of_a_long_step_is_bounded(profile, name):
    asked = []
    for family in families(profile, *HEAVY[name]):
        choice = max(family.space(), key=family.unrolled)
        asked.append(largest_kernel(family.build(choice)))
        assert largest_kernel(bounded(family, choice).launches) <= family.capabilities.max_code
    assert max(asked) > family.capabilities.max_code


@profiles
@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_layers_keep_their_best_and_their_most_unrolled_choices(profile, name):
    for family in families(profile, *ORDINARY[name]):
        for choice in (family.default(), max(family.choices(), key=family.unrolled)):
            assert bounded(family, choice).choice == choice


def limit_code(case, most):
    limited = dataclasses.replace(case.family.capabilities, max_code=most)
    case.family = type(case.family)(case.family.step, limited)


SMALL = followed_by(repeated("tanh", 16), 8)


@pytest.mark.parametrize("name", SMALL)
def test_a_step_in_parts_gives_the_same_answer(device, name):
    case = Case(device, *SMALL[name])
    least = min(case.family.choices(), key=case.family.unrolled)
    whole = Routine(case.step, case.family, least)
    limit_code(case, largest_kernel(case.family.build(least)) * 3 // 4)
    assert len(Routine(case.step, case.family, least).calls) > len(whole.calls)
    case.check([least])


def test_a_step_is_cut_only_where_a_buffer_is_free(device):
    tail = repeated("tanh", 4)
    case = Case(device, lambda x, y, z: tail(tail(x * y * z) + x + y + z), *[((64,), F32)] * 3)
    limit_code(case, largest_kernel(case.family.build_default()) * 3 // 4)
    least = min(case.family.choices(), key=case.family.unrolled)
    assert len(Routine(case.step, case.family, least).calls) > 1
    case.check([least])


def test_a_stored_choice_beyond_the_bound_is_not_used(own_cache):
    device = open_device("gles minimum")
    case = Case(device, chain(dense, repeated("erf", 40)), ((64, 16), F32))
    stored = max(case.family.choices(), key=case.family.unrolled)
    store_choice(device, case.step.op, stored)
    assert chosen(device.identity, case.family) == stored
    (routine,) = RoutineCache(device.capabilities, device.identity).routines([case.step])
    assert routine.choice != stored
    assert (
        max(code_size(call.kernel.text) for call in routine.calls)
        <= routine.family.capabilities.max_code
    )


def test_the_tuner_compiles_nothing_beyond_the_bound(device, own_cache, monkeypatch):
    sizes, source = [], routines.source_of
    monkeypatch.setattr(
        routines, "source_of", lambda x, y: sizes.append(code_size(y)) or source(x, y)
    )
    x = np.random.default_rng(0).normal(size=4096).astype(F32)
    family = Case(device, repeated("tanh", 2), (x.shape, F32)).family
    limit = largest_kernel(family.build(max(family.space(), key=family.unrolled))) // 3
    monkeypatch.setattr(
        device, "_capabilities", dataclasses.replace(device.capabilities, max_code=limit)
    )
    model = tw.compile(lambda x: tw.tanh(tw.tanh(x)), device=device)
    assert model.tune({"x": x}, mode="exhaustive").candidates
    assert limit // 2 < max(sizes) <= limit
    np.testing.assert_allclose(model(x), np.tanh(np.tanh(x)), 1e-5)
