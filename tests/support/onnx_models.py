"""Small ONNX models for tests, and ONNX Runtime's answers to them."""

import numpy as np
import onnxruntime
from onnx import ModelProto, TensorProto, helper, numpy_helper, parser

import tilework as tw
from support.tflite_oracle import relative_error

MICROSOFT = "com.microsoft"

# Where an operator's signed weights and their zero point are among its inputs.
_WEIGHTS = {"QLinearConv": (3, 5), "QLinearMatMul": (3, 5), "MatMulInteger": (1, 3)}


def declared(name, array):
    code = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_value_info(name, code, array.shape)


def graph_of(nodes, inputs, outputs, constants=None):
    """`inputs` and `constants` map names to arrays; `outputs` are names."""
    return helper.make_graph(
        nodes,
        "test",
        [declared(name, array) for name, array in inputs.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [
            tensor if isinstance(tensor, TensorProto) else numpy_helper.from_array(tensor, name)
            for name, tensor in (constants or {}).items()
        ],
    )


def model_of(nodes, inputs, outputs=("y",), constants=None, version=21, functions=()):
    domains = {
        "": version,
        MICROSOFT: 1,
        "ai.onnx.ml": 3,
        **{function.domain: 1 for function in functions},
    }
    return helper.make_model(
        graph_of(nodes, inputs, outputs, constants),
        opset_imports=[helper.make_opsetid(*pair) for pair in domains.items()],
        functions=functions,
        ir_version=10,
    )


def parsed(text, version=21, ir=10, **weights):
    """From ONNX's text syntax, without its header. Functions may be in the domain `my`."""
    header = f'<ir_version: {ir}, opset_import: ["": {version}, "my": 1]>'
    model = parser.parse_model(f"{header} {text}")
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def one_node(operator, *operands, fed=1, outputs=1, version=21, **attributes):
    """A model and its inputs. The first `fed` operands are inputs; `None` is an absent one."""
    names = ["" if operand is None else f"x{index}" for index, operand in enumerate(operands)]
    given = [(name, operand) for name, operand in zip(names, operands, strict=True) if name]
    inputs = {name: np.asarray(operand) for name, operand in given[:fed]}
    constants = {name: np.asarray(operand) for name, operand in given[fed:]}
    results = [f"y{index}" for index in range(outputs)]
    domain, _, name = operator.rpartition(".")
    node = helper.make_node(name, names, results, domain=domain, **attributes)
    return model_of([node], inputs, results, constants, version), inputs


def session(model):
    """ONNX Runtime with its optimisations off, for a model or a path."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    source = model if isinstance(model, ModelProto) else ModelProto.FromString(model.read_bytes())
    return onnxruntime.InferenceSession(_unsigned_weights(source).SerializeToString(), options)


def _unsigned_weights(model):
    """Without VNNI, ONNX Runtime's u8 x s8 products saturate in 16 bits. Its u8 x u8 are exact."""
    model = ModelProto.FromString(model.SerializeToString())
    signed = {t.name: t for t in model.graph.initializer if t.data_type == TensorProto.INT8}
    shifted = set()
    for node in model.graph.node:
        places = _WEIGHTS.get(node.op_type, ())
        if all(place < len(node.input) and node.input[place] in signed for place in places):
            for place in places:
                shifted.add(node.input[place])
                node.input[place] += " + 128"
    for name in shifted:
        codes = numpy_helper.to_array(signed[name]).view(np.uint8) ^ np.uint8(128)
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(codes), f"{name} + 128"))
    return model


def assert_close(got, want, tolerance=1e-5, steps=0):
    """Floats within a relative `tolerance`, integers within `steps`, and the same NaNs."""
    for position, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), f"output {position}"
        if theirs.dtype.kind != "f":
            assert np.abs(ours.astype(np.int64) - theirs).max(initial=0) <= steps
            continue
        finite = np.isfinite(theirs)
        np.testing.assert_array_equal(ours[~finite], theirs[~finite])
        assert relative_error(ours[finite], theirs[finite]) <= tolerance, f"output {position}"


def run(model, inputs, device="reference", precision="fp32"):
    with tw.load(model.SerializeToString(), device=device, precision=precision) as loaded:
        return list(loaded.run(inputs).values())


def assert_matches_runtime(model, inputs, device="reference", tolerance=1e-5, steps=0):
    assert_close(run(model, inputs, device), session(model).run(None, inputs), tolerance, steps)
