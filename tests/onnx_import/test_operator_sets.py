"""Every version of every operator, against ONNX's schemas and against ONNX Runtime."""

import inspect
import re

import numpy as np
import pytest
from onnx import AttributeProto, checker, defs, helper, shape_inference
from support.onnx_draws import Draw
from support.onnx_models import (
    MICROSOFT,
    assert_close,
    assert_matches_runtime,
    model_of,
    one_node,
    run,
    session,
)
from support.onnx_node_cases import as_array, counted_cases

from tilework.importers.onnx import operators  # noqa: F401  (fills the registry)
from tilework.importers.onnx.registry import HANDLERS, NEWEST_OPSET, OLDEST_OPSET, find_handler
from tilework.importers.onnx.tensors import tensor_type

REFUSED_ATTRIBUTES = {"value_string", "value_strings"}
SAME_DEFAULTS = [("bilinear", "linear"), ((b"Tanh", b"Tanh"), ())]
OTHERWISE_IN_ONNX_RUNTIME = {
    "averagepool_1d_dilations_same_.*": "it leaves the dilation out of SAME padding",
    "bernoulli.*": "it draws other numbers",
    "mvn_zero_variance-.*": "it leaves out the epsilon",
    "onehot_(negative|out_of_range)_indices-9": "it wraps negative indices before set 11 too",
    "scatter.*_mean.*": "it takes a reduction that it does not know for none",
    "training_dropout.*": "it trains",
}


def versions(name):
    """The first operator set, from the oldest that is supported, of each of its schemas."""
    opsets = (n for n in range(NEWEST_OPSET, OLDEST_OPSET - 1, -1) if defs.has(name, n))
    return sorted({defs.get_schema(name, n).since_version: n for n in opsets}.values())


def handled_schemas():
    names = sorted(name for domain, name in HANDLERS if not domain)
    for name in names:
        for opset in versions(name):
            yield f"{name}-{opset}", defs.get_schema(name, opset), find_handler("", name, opset)


def is_same_default(attribute, ours):
    theirs = helper.get_attribute_value(attribute)
    if isinstance(theirs, float):
        return np.float32(ours) == theirs
    if isinstance(ours, np.dtype):
        return ours == tensor_type(theirs)
    theirs = theirs.decode() if isinstance(theirs, bytes) else theirs
    theirs = tuple(theirs) if isinstance(theirs, list) else theirs
    # A type of 0 is one that is not given.
    return (theirs, ours) in [(ours, ours), (0, None), *SAME_DEFAULTS]


def test_every_attribute_is_taken_with_its_default():
    for label, schema, handler in handled_schemas():
        assert set(schema.attributes) - REFUSED_ATTRIBUTES <= set(handler.keywords), label
        for name in set(schema.attributes) - REFUSED_ATTRIBUTES:
            attribute, default = schema.attributes[name], handler.keywords[name].default
            if attribute.default_value.type:
                assert is_same_default(attribute.default_value, default), (label, name)
            assert attribute.required or default is not inspect.Parameter.empty, (label, name)


def test_every_input_is_taken_and_an_optional_one_may_be_absent():
    for label, schema, handler in handled_schemas():
        ours = [p for p in handler.signature.parameters.values() if p.kind is not p.KEYWORD_ONLY]
        if not any(p.kind is p.VAR_POSITIONAL for p in ours):
            assert len(ours) >= schema.max_input, label
        for formal, parameter in zip(schema.inputs, ours, strict=False):
            if formal.option.name == "Optional":
                assert re.search("None|Any", str(parameter.annotation)), (label, formal.name)


def rewritten(case, opset):
    """A node test for another operator set, in which some of its inputs may be attributes."""
    (node,), (arrays, _) = case.model.graph.node, case.data_sets[0]
    given = dict(zip((x.name for x in case.model.graph.input), map(as_array, arrays), strict=True))
    formals = defs.get_schema(node.op_type, case.model.opset_import[0].version).inputs
    older = defs.get_schema(node.op_type, opset).attributes
    names, moved = list(node.input), {}
    for formal, name in zip(formals, node.input, strict=False):
        key = {"K": "k", "constant_value": "value"}.get(formal.name, formal.name)
        if key in older:
            names.remove(name)
            if name and given[name].size:
                is_list = older[key].type in (AttributeProto.INTS, AttributeProto.FLOATS)
                moved[key] = given[name].tolist() if is_list else given[name].item()
    new = helper.make_node(node.op_type, names, node.output, **moved)
    new.attribute.extend(node.attribute)
    inputs = {name: given[name] for name in names if name}
    return model_of([new], inputs, list(filter(None, node.output)), version=opset), inputs


def oracle(model, inputs):
    """ONNX Runtime's answer, or none if the node is not valid in this operator set."""
    try:
        context = checker.C.CheckerContext()
        context.ir_version, context.opset_imports = 10, {"": model.opset_import[0].version}
        checker.check_node(model.graph.node[0], context)
        shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
        return session(model).run(None, inputs)
    except Exception:
        return None


@pytest.mark.slow
def test_the_node_tests_in_every_operator_set_match_onnx_runtime():
    compared, differing = 0, {}
    for name, case in counted_cases().items():
        operator = case.model.graph.node[0].op_type
        if len(case.model.graph.node) > 1 or ("", operator) not in HANDLERS:
            continue
        for opset in versions(operator):
            model, inputs = rewritten(case, opset)
            if (want := oracle(model, inputs)) is not None:
                compared += 1
                tolerance = 2e-3 if want[0].dtype == np.float16 else 1e-4
                try:
                    assert_close(run(model, inputs), want, tolerance)
                except Exception as error:
                    differing[f"{name}-{opset}"] = error
    assert compared > 2000
    listed = f"test_({'|'.join(OTHERWISE_IN_ONNX_RUNTIME)})"
    assert not {name: error for name, error in differing.items() if not re.fullmatch(listed, name)}


@pytest.mark.parametrize(
    ("name", "operands", "attributes"),
    [
        ("Affine", (), {"alpha": 2.0, "beta": -3.0}),
        ("Scale", (), {"scale": 0.3}),
        ("ImageScaler", (), {"scale": 0.3, "bias": [1.0, 2.0, -3.0]}),
        ("ScaledTanh", (), {"alpha": 2.0, "beta": -0.5}),
        ("ParametricSoftplus", (), {"alpha": 2.0, "beta": -0.5}),
        ("Crop", (), {"border": [1, 2, 3, 0]}),
        ("Crop", (), {"border": [1, 2, 0, 0], "scale": [2, 4]}),
        ("DynamicSlice", ([1, -4], [9, -1], [1, 3]), {}),
        *(
            ("MeanVarianceNormalization", (), {"across_channels": a, "normalize_variance": n})
            for a in (0, 1)
            for n in (0, 1)
        ),
    ],
)
def test_experimental_operators_of_old_sets(name, operands, attributes):
    x = Draw(0).floats(2, 3, 5, 6) + 1
    assert_matches_runtime(*one_node(name, x, *operands, version=8, **attributes))


def test_operators_that_began_in_microsoft_s_domain():
    x, grid = Draw(0).floats(2, 3, 5, 6), Draw(1).floats(2, 4, 4, 2)
    assert_matches_runtime(*one_node(f"{MICROSOFT}.GridSample", x, grid, mode="bicubic"))
    assert_matches_runtime(*one_node(f"{MICROSOFT}.Trilu", x, 1, upper=0))
    assert_matches_runtime(*one_node(f"{MICROSOFT}.TransposeMatMul", x, x, transB=1, alpha=0.5))
