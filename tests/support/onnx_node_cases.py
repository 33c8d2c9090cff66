"""ONNX's own node tests, and how a device is held to them."""

import functools
import warnings

import numpy as np
from onnx import TensorProto, numpy_helper
from onnx.backend.test.loader import load_model_tests

import tilework as tw

TYPES = {
    getattr(TensorProto, name)
    for name in [
        "FLOAT",
        "FLOAT16",
        "DOUBLE",
        "BOOL",
        "INT8",
        "UINT8",
        "INT16",
        "UINT16",
        "INT32",
        "UINT32",
        "INT64",
    ]
}


@functools.cache
def all_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        return {case.name: case for case in load_model_tests(kind="node")}


@functools.cache
def counted_cases():
    """Those not expanded, in the default domain, with tensors of Tilework's types at both ends."""
    return {
        name: case
        for name, case in all_cases().items()
        if "_expanded" not in name
        and all(node.domain in ("", "ai.onnx") for node in case.model.graph.node)
        and all(
            value.type.tensor_type.elem_type in TYPES
            for value in (*case.model.graph.input, *case.model.graph.output)
        )
    }


def outcome(case, device):
    """`"passed"`, `"refused"`, or what went wrong. Every input is fed at run time."""
    try:
        prepared = tw.onnx_backend.prepare(case.model, device)
        for inputs, outputs in case.data_sets:
            results = prepared.run(list(map(as_array, inputs)))
            for got, want in zip(results, map(as_array, outputs), strict=True):
                assert (got.shape, got.dtype) == (want.shape, want.dtype)
                np.testing.assert_allclose(got, want, case.rtol, case.atol)
    except tw.UnsupportedError:
        return "refused"
    except (tw.Error, AssertionError) as error:
        return f"{type(error).__name__}: {error}"
    return "passed"


def as_array(item):
    return numpy_helper.to_array(item) if isinstance(item, TensorProto) else np.asarray(item)
