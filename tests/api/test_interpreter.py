"""`tw.Interpreter` beside LiteRT's, and signatures."""

import pickle

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from support.operators import leaves
from support.tflite_models import (
    Graph,
    Op,
    Tensor,
    chain,
    file_of,
    given,
    options,
    packed,
    result,
    unpacked,
)

import tilework as tw

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, "float32")


def both(data, device="reference", **more):
    more |= {"model_content": data, "experimental_op_resolver_type": OpResolverType.BUILTIN_REF}
    return tw.Interpreter(**more, num_threads=2, device=device), Interpreter(**more)


def assert_same(got, want):
    for ours, theirs in leaves(got, want):
        if isinstance(theirs, np.ndarray) and theirs.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, strict=True)
        else:
            np.testing.assert_array_equal(ours, theirs, strict=True)


def invoked(interpreter, x):
    (detail,) = interpreter.get_input_details()
    interpreter.resize_tensor_input(detail["index"], x.shape)
    interpreter.allocate_tensors()
    details = interpreter.get_input_details(), interpreter.get_output_details()
    interpreter.set_tensor(detail["index"], x)
    interpreter.invoke()
    return details, [interpreter.get_tensor(each["index"]) for each in details[1]]


def dense(inputs=4, outputs=3):
    operands = [given(normal(1, inputs)), normal(outputs, inputs), None]
    inner = result(shape=(1, outputs))
    product = Op("FULLY_CONNECTED", operands, [inner], options("FullyConnected"))
    return chain(product, Op("RELU", [inner], [result(shape=(1, outputs))]))


def with_signatures(graphs, places):
    model = unpacked(*graphs)
    model.signatureDefs = []
    for key, index in places.items():
        made, subgraph = schema.SignatureDefT(), model.subgraphs[index]
        made.signatureKey, made.subgraphIndex, made.inputs, made.outputs = key, index, [], []
        for side, name in (("inputs", "given"), ("outputs", "made")):
            for tensor in getattr(subgraph, side):
                entry = schema.TensorMapT()
                entry.name, entry.tensorIndex = name, tensor
                getattr(made, side).append(entry)
        model.signatureDefs.append(made)
    return packed(model)


@pytest.mark.parametrize("name", ["kws_dscnn_int8", "mobilenet_v1_025_128_uint8"])
def test_a_published_model_has_litert_s_details_and_bits(shared, name):
    data = (shared / "models" / "tflite" / f"{name}.tflite").read_bytes()
    ours, theirs = both(data)
    assert_same(ours.get_tensor_details(), theirs.get_tensor_details())
    assert_same(ours.get_signature_list(), theirs.get_signature_list())
    (detail,) = ours.get_input_details()
    x = RNG.integers(0, 127, detail["shape"], detail["dtype"])
    assert_same(invoked(ours, x), invoked(theirs, x))


def test_metadata_is_the_file_s_text(shared):
    model = tw.load(shared / "models" / "tflite" / "kws_dscnn_int8.tflite", device="reference")
    assert model.metadata["min_runtime_version"] == "1.5.0"


def test_a_fixed_input_is_resized(device):
    ours, theirs = both(file_of(dense()), device)
    for x in (normal(1, 4), normal(5, 4), normal(2, 3, 4), normal(1, 4)):
        assert_same(invoked(ours, x), invoked(theirs, x))


def test_an_output_is_resized_with_its_input():
    x, seen = normal(5, 4), []
    for interpreter in both(file_of(dense())):
        interpreter.resize_tensor_input(interpreter.get_output_details()[0]["index"], [5, 3])
        seen.append(invoked(interpreter, x))
    assert_same(*seen)


def test_views_constants_and_inner_tensors():
    x, seen = normal(1, 4), []
    for interpreter in both(file_of(dense()), experimental_preserve_all_tensors=True):
        interpreter.allocate_tensors()
        view = interpreter.tensor(interpreter.get_output_details()[0]["index"])
        interpreter.tensor(0)()[:] = x
        interpreter.invoke()
        interpreter.get_tensor(0)[:] = 0
        seen.append([view().copy(), *map(interpreter.get_tensor, range(4))])
    assert_same(*seen)


def test_mistakes_raise_what_litert_raises():
    for each in both(file_of(dense())):
        with pytest.raises(RuntimeError):
            each.invoke()
        each.allocate_tensors()
        with pytest.raises(RuntimeError):
            each.resize_tensor_input(0, [2, 4], strict=True)
        for index, x in ((0, np.ones((1, 4))), (0, normal(2, 4)), (99, normal(1, 4))):
            with pytest.raises(ValueError):
                each.set_tensor(index, x)
        with pytest.raises(ValueError):
            each.get_signature_runner()
        each.resize_tensor_input(0, [2, 4])
        with pytest.raises(RuntimeError):
            each.invoke()
    with pytest.raises(tw.ModelError, match=r"tw\.Interpreter"):
        tw.InferenceSession(file_of(dense()))
    with pytest.raises(tw.InputError, match="model_path"):
        tw.Interpreter()


def test_bad_files_and_sizes_raise_what_litert_raises(tmp_path):
    for kind in (tw.Interpreter, Interpreter):
        for source in ({"model_path": str(tmp_path / "none")}, {"model_content": b"no model" * 4}):
            with pytest.raises(ValueError):
                kind(**source)
    data = file_of(chain(Op("ADD", [given(normal(4)), normal(4)], [result()], options("Add"))))
    for step in ("get_output_details", "invoke"):
        for each in both(data):
            each.resize_tensor_input(0, [5])
            with pytest.raises(RuntimeError):
                each.allocate_tensors()
                getattr(each, step)()


def test_a_tensor_with_no_axis_is_a_number():
    x = np.array(-2, "float32")
    data = with_signatures([chain(Op("ABS", [given(x)], [result(shape=())]))], {"only": 0})
    assert_same(*[(invoked(y, x)[1], y.get_signature_runner()(given=x)) for y in both(data)])


def test_signatures(one_device):
    data = with_signatures([dense(4, 3), dense(3, 5)], {"encode": 0, "decode": 1})
    ours, theirs = both(data, one_device)
    assert_same(ours.get_signature_list(), theirs.get_signature_list())
    assert ours._get_full_signature_list() == theirs._get_full_signature_list()
    for key, x in (("decode", normal(1, 3)), ("encode", normal(2, 4)), ("decode", normal(4, 3))):
        runners = [each.get_signature_runner(key) for each in (ours, theirs)]
        assert_same(*[(r(given=x), r.get_input_details(), r.get_output_details()) for r in runners])
    model, x = tw.load(data, device=one_device, signature="decode"), normal(1, 3)
    assert model.signatures == theirs.get_signature_list()
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert_same(each.run({"given": x}), theirs.get_signature_runner("decode")(given=x))
    assert list(tw.load(data, device=one_device).inputs) == ["t0"]
    with pytest.raises(tw.InputError, match="'encode', 'decode'"):
        tw.load(data, device=one_device, signature="serve")


def test_a_layer_s_state_carries_over_until_a_reset(one_device):
    state = Tensor("float32", (1, 3), fields={"isVariable": True})
    operands = [given(normal(1, 2, 4)), normal(3, 4), normal(3, 3) / 3, normal(3), state]
    made = [result(shape=(1, 2, 3))]
    layer = Op("UNIDIRECTIONAL_SEQUENCE_RNN", operands, made, options("SequenceRNN"))
    pair = both(file_of(chain(layer)), one_device)
    for step, length in enumerate((2, 2, 2, 2, 5, 5, 2)):
        x = normal(1, length, 4)
        assert_same(*(invoked(each, x)[1] for each in pair))
        for each in pair if step == 2 else ():
            each.reset_all_variables()


def test_signatures_share_resource_variables(one_device):
    def opening():
        handle = Tensor("resource")
        return handle, Op("VAR_HANDLE", [], [handle], options("VarHandle", shared_name="total"))

    def adder(writes):
        (handle, opened), x = opening(), given(normal(2))
        old, new = result(shape=(2,)), result(shape=(2,))
        once = Op("CALL_ONCE", [], [], options("CallOnce", init_subgraph_index=2))
        ops = [once, opened, Op("READ_VARIABLE", [handle], [old])]
        ops += [Op("ADD", [old, x], [new], options("Add"))]
        return Graph(ops + [Op("ASSIGN_VARIABLE", [handle, new], [])] * writes, [x], [new])

    handle, opened = opening()
    setup = Graph([opened, Op("ASSIGN_VARIABLE", [handle, np.float32([5, 7])], [])], [], [])
    pair = both(with_signatures([adder(1), adder(0), setup], {"add": 0, "peek": 1}), one_device)
    for key in ("peek", "add", "add", "peek"):
        x = normal(2)
        assert_same(*(each.get_signature_runner(key)(given=x) for each in pair))
        for each in pair:
            each.reset_all_variables()
    assert_same(*(invoked(each, x) for each in pair))
    with pytest.raises(tw.UnsupportedError, match=r"Run it with tw\.Interpreter"):
        tw.load(file_of(adder(1), adder(0), setup), device="reference")


def test_a_type_at_the_boundary_is_refused_under_the_files_own_names():
    x, y = (result("uint64", name=name, shape=(2,)) for name in "xy")
    content = file_of(Graph([Op("ABS", [x], [y])], [x], [y]))
    with pytest.raises(tw.UnsupportedError, match="uint64 as the model's input") as raised:
        tw.Interpreter(model_content=content)
    assert "READ_VARIABLE" not in str(raised.value)
