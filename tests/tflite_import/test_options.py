"""Each option and each input of an operator changes its result as it does LiteRT's, or is refused.

The options come from LiteRT's own schema, which is newer than the one that Tilework reads with.
"""

import re

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers
from support.tflite_catalogue import CASES, RANDOM
from support.tflite_edits import NOTICED, Effect, Sample
from support.tflite_models import packed

import tilework as tw
from tilework.importers.tflite.registry import OPERATORS

SEEDS = 12

#: The fields that cannot matter. The test holds them to that.
IDLE = {
    "asymmetricQuantizeInputs": "the activations of dynamic-range layers stay float",
    "quantizedBiasType": "the bias's own type says it, if there is a bias",
    "indicesAreSorted|uniqueIndices": "they are promises about the indices",
    "depthMultiplier": "the weights' shape says it, and old converters wrote 0",
    "(in|out)DataType": "the tensors' types say it, and most converters leave it out",
    "validateIndices": "LiteRT ignores it, and their range is always checked",
    "diagonalRecurrentTensors": "LiteRT goes by the weights' rank",
    "name|version|compositeAttributes.*": "a composite's decomposition is all of its meaning",
}
#: The tables that are not named after their operator.
SHARED_TABLES = {
    "Pool2DOptions": "AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D",
    "ReducerOptions": "MEAN SUM REDUCE_PROD REDUCE_MAX REDUCE_MIN REDUCE_ANY REDUCE_ALL",
    "L2NormOptions": "L2_NORMALIZATION",
    "SequenceRNNOptions": "UNIDIRECTIONAL_SEQUENCE_RNN",
    "Conv3DOptions": "CONV_3D CONV_3D_TRANSPOSE",
    "RandomOptions": "RANDOM_UNIFORM RANDOM_STANDARD_NORMAL MULTINOMIAL",
}
UNIONS = {"builtinOptions": schema.BuiltinOptions, "builtinOptions2": schema.BuiltinOptions2}


def fields_of(table):
    return list(vars(getattr(schema, f"{table}T")()))


def operators_of(table):
    stem = table.removesuffix("Options").upper()
    named = [name for name in vars(schema.BuiltinOperator) if name.replace("_", "") == stem]
    return SHARED_TABLES.get(table, "").split() or named


TABLES = {
    table: union
    for union, kinds in UNIONS.items()
    for table in vars(kinds)
    if table.endswith("Options") and fields_of(table)
}
SUPPORTED = [
    (name, table)
    for table in TABLES
    for name in operators_of(table)
    if name in OPERATORS.keys() - RANDOM
]
FIELDS = [(name, table, field) for name, table in SUPPORTED for field in fields_of(table)]


def samples(operator):
    """Not dynamic-range layers, whose results are only close to LiteRT's."""
    cases = [case for case in CASES if case.op == operator and case.dtype != "hybrid"]
    kept = [case for case in cases if "ties" not in case.generate.__name__.split("_")]
    return (Sample(case, seed) for seed in range(SEEDS) for case in kept)


def other_values(field, value):
    if field == "fusedActivationFunction":
        return sorted(set(range(6)) - {value})
    if field.endswith("Type") and field != "kernelType":
        return sorted({schema.TensorType.INT32, schema.TensorType.INT64} - {value})
    if field.endswith("Mask"):
        return [value ^ 1]
    if field.endswith("SubgraphIndex"):
        return [value + 7]
    if field in ("num", "numSplits", "valuesCount"):
        return [value + 1]
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [value + 1, value - 1]
    if isinstance(value, float):
        return [value / 2 + 0.0625]
    if isinstance(value, bytes):
        return [value + b"2"]
    return [[1]] if value is None or not len(value) else [value[::-1], value[1:]]


def options_of(node, table):
    """The node's table, which is added if the file has none."""
    union = TABLES[table]
    if getattr(node, union) is None:
        setattr(node, union, getattr(schema, f"{table}T")())
        setattr(node, f"{union}Type", getattr(UNIONS[union], table))
    return getattr(node, union)


def litert_is_sound(sample, model):
    """The others are in docs/tflite.md, among the cases where Tilework differs on purpose."""
    operator, node = sample.case.op, sample.node(model)
    settings = node.builtinOptions
    if operator == "STRIDED_SLICE":
        x, begin = (model.subgraphs[0].tensors[at] for at in node.inputs[:2])
        named = begin.shape[0] - (settings.newAxisMask | settings.ellipsisMask).bit_count()
        return not settings.offset and not (settings.ellipsisMask and named == len(x.shape))
    if "LSTM" in operator and not settings.fusedActivationFunction:
        return False
    if not operator.startswith("BIDIRECTIONAL") or settings.timeMajor:
        return True
    if "LSTM" in operator:
        return not settings.mergeOutputs
    return node.inputs[9] < 0 or node.inputs[10] >= 0


def test_each_table_of_the_schema_has_its_operators():
    assert [table for table in TABLES if not operators_of(table)] == []


@pytest.mark.parametrize(("operator", "table", "field"), FIELDS)
def test_field(operator, table, field):
    is_idle, effects = re.fullmatch("|".join(IDLE), field), set()
    for sample in samples(operator):
        if sample.seed and (is_idle or Effect.CHANGED in effects or effects == {Effect.REFUSED}):
            break
        value = getattr(options_of(sample.node(sample.model()), table), field)
        for other in other_values(field, value):
            model = sample.model()
            setattr(options_of(sample.node(model), table), field, other)
            effects.add(sample.effect(model, litert_is_sound(sample, model)))
    if is_idle:
        assert effects and not effects & NOTICED
    else:
        assert effects & NOTICED
        assert Effect.CHANGED in effects or Effect.OVERLOOKED not in effects


@pytest.mark.parametrize(("operator", "table"), SUPPORTED)
def test_without_its_table(operator, table):
    """LiteRT then takes every field for 0, whatever the schema's default."""
    is_bidirectional = operator.startswith("BIDIRECTIONAL")
    sample = next(each for each in samples(operator) if len(each.results) > is_bidirectional)
    model = sample.model()
    setattr(sample.node(model), TABLES[table], None)
    setattr(sample.node(model), f"{TABLES[table]}Type", 0)
    zeroed = sample.model()
    settings = vars(options_of(sample.node(zeroed), table))
    settings |= {name: 0 if isinstance(x, int | float) else None for name, x in settings.items()}
    is_sound = litert_is_sound(sample, zeroed)
    absent, zero = (sample.effect(each, is_sound) for each in (model, zeroed))
    assert absent == zero or not {absent, zero} & NOTICED


@pytest.mark.parametrize("operator", ["TFLite_Detection_PostProcess", "AudioSpectrogram", "Mfcc"])
def test_settings_of_a_custom_operator(operator):
    """Only in Tilework, since LiteRT leaves rows of a detector unwritten."""
    unnoticed, noticed = set(), set()
    for sample in samples(operator):
        settings = flexbuffers.Loads(bytes(sample.node(sample.model()).customOptions))
        for name in settings.keys() - noticed:
            model, value = sample.model(), settings[name]
            other = not value if isinstance(value, bool) else type(value)(value * 0.75)
            sample.node(model).customOptions = list(flexbuffers.Dumps(settings | {name: other}))
            is_noticed = sample.effect(model, ask_litert=False) in NOTICED
            (noticed if is_noticed else unnoticed).add(name)
    assert noticed and unnoticed <= noticed


@pytest.mark.parametrize("operator", sorted(OPERATORS.keys() - {"READ_VARIABLE", *RANDOM}))
def test_inputs(operator):
    """Leaves out each input in turn, until the cases have had every optional one."""
    noticed, count = set(), 0
    for sample in samples(operator):
        if sample.seed > 1 and noticed == set(range(count)):
            break
        given = list(sample.node(sample.model()).inputs)
        count = max(count, len(given))
        for position in {at for at, tensor in enumerate(given) if tensor >= 0} - noticed:
            model = sample.model()
            sample.node(model).inputs = [*given[:position], -1, *given[position + 1 :]]
            if sample.effect(model, ask_litert=False) in NOTICED:
                noticed.add(position)
    assert noticed == set(range(count))


def test_a_field_of_a_later_schema_is_refused():
    class Later(schema.AddOptionsT):
        def Pack(self, builder):
            builder.StartObject(5)
            builder.PrependInt8Slot(4, 1, 0)
            return builder.EndObject()

    sample = next(samples("ADD"))
    model = sample.model()
    sample.node(model).builtinOptions = Later()
    with pytest.raises(tw.UnsupportedError, match="option number 4 of AddOptions"):
        sample.run(model)


def test_an_empty_quant_spec_is_none():
    sample = next(samples("FULLY_CONNECTED"))
    model = sample.model()
    sample.node(model).builtinOptions.quantSpec = []
    assert sample.effect(model) == Effect.HARMLESS


def test_custom_options_behind_the_flatbuffer():
    sample = next(samples("AudioSpectrogram"))
    model = sample.model()
    node = sample.node(model)
    settings, node.customOptions = bytes(node.customOptions), None
    node.largeCustomOptionsOffset, node.largeCustomOptionsSize = 2048, len(settings)
    loaded = tw.load(packed(model).ljust(2048, b"\0") + settings, device="reference")
    np.testing.assert_array_equal(loaded(*sample.inputs), sample.results[0])
