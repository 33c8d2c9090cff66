"""Each attribute and optional input that a schema lists changes the result, or is refused.

Every node of the table is run whole, and then with one parameter at a time left out or changed.
"""

import contextlib
import functools
import re
import warnings
from collections import defaultdict

import numpy as np
import pytest
from onnx import AttributeProto, TensorProto, defs, helper
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi._pybind_state import get_all_operator_schema
from support.onnx_models import assert_close, model_of, one_node, run, session
from support.onnx_parameters import Or, table

import tilework as tw
from tilework.importers.onnx import operators  # noqa: F401  (fills the registry)
from tilework.importers.onnx.functions import EXPANDED
from tilework.importers.onnx.registry import HANDLERS, ML, NEWEST_OPSET, OLDEST_OPSET, find_handler

#: These have tests of their own, in `test_estimators.py` and `test_experts.py`.
APART = {key for key in HANDLERS if key[0] == ML or key[1] in ("CDist", "MoE", "QMoE")}
#: And these in `test_decoder_layers.py`.
APART |= {key for key in HANDLERS if re.match("GatedDelta|Varlen|SparseAtt", key[1])}
OPERATORS = sorted({*HANDLERS, *(("", name) for name in EXPANDED)} - APART)

INERT = {
    r".*\.(saturate|round_mode)": "they concern only 8-bit floats: see test_narrow_floats.py",
    r".*\.(qk_norm_epsilon|[qk]_norm_weight)": "no oracle has them: see test_sequence_operators.py",
    r".*\.stash_type": "it asks for a least precision, which float32 statistics have",
    r"Dropout\.(ratio|seed)": "they matter only in training mode, which is refused",
    r".*\.accuracy_level|TopK\.sorted": "they permit a lesser answer, and do not ask for it",
    r"Optional\.type|SequenceEmpty\.dtype": "they are the types of nothing",
    r"LinearAttention\.chunk_size": "it is a hint for an implementation",
    r".*\.MatMulBnb4\.training_mode": "it only says that gradients will be taken",
    r".*\.mask_index_type": "it says whether the second output is wanted",
    r".*\.QEmbedLayerNormalization\.segment_embedding_zero_point": "its shift is normalised away",
    r".*\.QLinearSoftmax\.x_zero_point": "a softmax is the same for shifted inputs",
}
REFUSED = [
    r"Constant\.value_strings?",
    r"Dropout\.training_mode",
    r"com\.microsoft\.Q?Attention\.(do_rotary|rotary_embedding_dim|past_present_share_buffer)",
    r".*Attention\.(past_sequence_length|cache_indirection)",
    r".*\.GroupQueryAttention\.(causal|qk_output|sliding_window_cache)",
    r".*\.GroupQueryAttention\.([kv]_scale|[kv]_quant_type|kv_cache_bit_width)",
    r".*\.GroupQueryAttention\.(query_seqlens|[qk]_norm_epsilon)",
    r"com\.microsoft\.M?RotaryEmbedding\.(is_packed_batching|scale)",
    r".*\.MatMulNBits\.(g_idx|weight_prepacked)",
    r".*\.GatedAdd\.gate_weight",
    r".*\.MatMulBnb4\.transB",
]
#: What turns a result that may be no dense tensor into one.
READERS = {
    "Sequence.*|SplitToSequence": ("ConcatFromSequence", {"axis": 0}),
    "Optional": ("OptionalHasElement", {}),
    "Constant": ("Identity", {}),
}
UNUSUAL = {
    AttributeProto.INT: 2,
    AttributeProto.FLOAT: 2.0,
    AttributeProto.STRING: "other",
    AttributeProto.STRINGS: ["other"],
}


@functools.cache
def runtime_schemas():
    return {(s.domain, s.name, s.since_version): s for s in get_all_operator_schema()}


@functools.cache
def meanings(domain, name):
    """For each function that imports an operator, the schemas of the operator sets it serves."""
    found = defaultdict(dict)
    for opset in range(OLDEST_OPSET, NEWEST_OPSET + 1):
        if not domain and defs.has(name, opset):
            schema = defs.get_schema(name, opset)
        else:
            schema = runtime_schemas().get((domain, name, 1))
        if schema:
            # Each version of an expanded operator has a definition of its own.
            found[find_handler(domain, name, opset) or schema.since_version][opset] = schema
    return list(found.values())


def parameters(schema):
    optional = (formal.name for formal in schema.inputs if formal.option.name == "Optional")
    return {*schema.attributes, *optional}


def fits(row, schema):
    given = {f.name for f, x in zip(schema.inputs, row.operands, strict=False) if x is not None}
    return (
        set(row.attributes) <= set(schema.attributes)
        and all(key in row.attributes for key, item in schema.attributes.items() if item.required)
        and schema.min_input <= len(row.operands) <= schema.max_input
        and all(formal.name in given for formal in schema.inputs if formal.option.name == "Single")
        and row.outputs <= schema.max_output
    )


def placed(rows, schemas):
    """The rows that suit one of the schemas, each with the oldest operator set where it does."""
    for row in rows:
        if opsets := [n for n in schemas if n in row.opsets and fits(row, schemas[n])]:
            yield row, opsets[0], schemas[opsets[0]]


def variants(row, schema):
    for key, value in row.attributes.items():
        others = {name: item for name, item in row.attributes.items() if name != key}
        yield (
            key,
            row._replace(
                attributes=others | {key: value.second if isinstance(value, Or) else None}
            ),
        )
    for index, (formal, x) in enumerate(zip(schema.inputs, row.operands, strict=False)):
        if formal.option.name == "Optional" and x is not None:
            yield formal.name, with_operand(row, index, None)


def with_operand(row, index, operand):
    operands = [*row.operands, *[None] * (index + 1 - len(row.operands))]
    operands[index] = operand
    return row._replace(operands=tuple(operands))


def model_for(row, opset):
    """A model and its inputs. Sequences and optionals stay inside it."""
    nodes, inputs, constants, names = [], {}, {}, []
    for index, x in enumerate(row.operands):
        names.append("" if x is None else f"x{index}")
        if isinstance(x, TensorProto):
            constants[x.name] = x
        elif isinstance(x, tuple) and isinstance(x[0], np.ndarray):
            items = {f"x{index}_{k}": item for k, item in enumerate(x)}
            nodes.append(helper.make_node("SequenceConstruct", items, names[-1:]))
            inputs |= items
        elif x is not None:
            inputs[names[-1]] = np.array(x, order="C")
    attributes = {key: x.first if isinstance(x, Or) else x for key, x in row.attributes.items()}
    outputs = [f"y{index}" for index in range(row.outputs)]
    nodes.append(helper.make_node(row.name, names, outputs, domain=row.domain, **attributes))
    for pattern, (reader, options) in READERS.items():
        if re.fullmatch(pattern, row.name):
            nodes.append(helper.make_node(reader, outputs, ["z"], **options))
            outputs = ["z"]
    return model_of(nodes, inputs, outputs, constants, opset), inputs


def by_runtime(model, inputs):
    return session(model).run(None, inputs)


def by_evaluator(model, inputs):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return list(map(np.asarray, ReferenceEvaluator(model).run(None, inputs)))


def oracle_for(row, opset):
    """ONNX Runtime, unless it lacks the operator or the operator set."""
    if row.evaluated:
        return by_evaluator
    try:
        session(model_for(row, opset)[0])
    except Exception as error:
        if re.search("NOT_IMPLEMENTED|official support", str(error)):
            return by_evaluator
    return by_runtime


def answer(oracle, model, inputs):
    """None if the oracle takes the node for invalid."""
    try:
        return oracle(model, inputs)
    except Exception:
        return None


def check(row, got, want):
    if re.match("Random|Multinomial|Bernoulli", row.name):
        (ours,), (theirs,) = got, want
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        for moment in (np.mean, np.std):
            gap = moment(ours, dtype=float) - moment(theirs, dtype=float)
            assert abs(gap) < 15 / np.sqrt(ours.size)
    else:
        halves = want[0].dtype == np.float16 or "softmax_precision" in row.attributes
        assert_close(got, want, 2e-3 if halves else 1e-5, steps=int(row.name.startswith("Q")))


@contextlib.contextmanager
def noted(place):
    try:
        yield
    except Exception as error:
        error.add_note(place)
        raise


def effective(row, opset, schema):
    """The parameters whose change gives the row another answer, or has it refused."""
    oracle, whole = oracle_for(row, opset), model_for(row, opset)
    first = run(*whole)
    check(row, first, oracle(*whole))
    for key, variant in variants(row, schema):
        node = model_for(variant, opset)
        try:
            got = run(*node)
        except tw.Error:
            yield key
            continue
        if (want := answer(oracle, *node)) is not None:
            with noted(f"with another {key}"):
                check(variant, got, want)
        if any(
            a.dtype != b.dtype or not np.array_equal(a, b) for a, b in zip(first, got, strict=True)
        ):
            yield key


def assert_refused(row, opset, schema, key):
    if key in schema.attributes:
        value = UNUSUAL[int(schema.attributes[key].type)]
        row = row._replace(attributes=row.attributes | {key: value})
    else:
        row = with_operand(row, [formal.name for formal in schema.inputs].index(key), np.int32(1))
    with pytest.raises(tw.UnsupportedError):
        run(*model_for(row, opset))


@functools.cache
def rows_of(n, t):
    rows = defaultdict(list)
    for row in table(n, t):
        rows[row.domain, row.name].append(row)
    return rows


def label_of(operator):
    return ".".join(filter(None, operator))


def has_parameters(operator):
    return any(parameters(s) for schemas in meanings(*operator) for s in schemas.values())


@pytest.mark.parametrize("operator", list(filter(has_parameters, OPERATORS)), ids=label_of)
def test_each_parameter_changes_the_result_or_is_refused(operator):
    for schemas in meanings(*operator):
        rows = list(placed(rows_of(2, 3)[operator], schemas))
        listed = set().union(*map(parameters, schemas.values()))
        for key in listed - {key for entry in rows for key in effective(*entry)}:
            label = f"{label_of(operator)}.{key}"
            if re.fullmatch("|".join(REFUSED), label):
                opset = max(n for n in schemas if key in parameters(schemas[n]))
                assert_refused(rows[0][0], opset, schemas[opset], key)
            else:
                assert re.fullmatch("|".join(INERT), label), f"nothing shows that {label} is read"


def assert_all_match(rows, chosen):
    for operator in chosen:
        for schemas in meanings(*operator):
            for row, opset, _ in placed(rows[operator], schemas):
                node = model_for(row, opset)
                with noted(f"{row.name} of operator set {opset}"):
                    got = run(*node)
                    if (want := answer(oracle_for(row, opset), *node)) is not None:
                        check(row, got, want)


@pytest.mark.parametrize(
    "sizes", [(1, 1), *(pytest.param(s, marks=pytest.mark.slow) for s in [(1, 3), (3, 1)])], ids=str
)
def test_every_node_at_sizes_of_one(sizes):
    assert_all_match(rows_of(*sizes), OPERATORS)


@pytest.mark.parametrize("sizes", [(0, 3), (2, 0)], ids=str)
def test_composite_operators_at_sizes_of_zero(sizes):
    others = ("AffineGrid", "DeformConv", "GroupNormalization", "Reshape", "TensorScatter")
    assert_all_match(rows_of(*sizes), [("", name) for name in (*EXPANDED, *others)])


def test_an_open_size_beside_an_empty_batch():
    (y,) = run(*one_node("Reshape", np.zeros((0, 3, 4), np.float32), [0, -1, 2]))
    assert y.shape == (0, 6, 2)
