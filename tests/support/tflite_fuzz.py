"""Seeded damage to generated TFLite files: to their bytes, and to the numbers in their tables."""

import math
from contextlib import suppress

import numpy as np
from ai_edge_litert import schema_py_generated as schema

import tilework as tw
from support.tflite_catalogue import CASES
from support.tflite_models import packed
from support.tflite_oracle import run

INTEGERS = [0, 1, 2, 3, 7, -1, -2, 64, 127, 5000, 2**16, 2**24, 2**30, 2**31 - 1, -(2**31)]
FLOATS = [0.0, -1.0, 1e-38, 1e-9, 1e9, 3e38, math.inf, math.nan]
#: A damaged file may be a valid one with huge tensors, which are not worth running.
LARGEST_RUN = 2**20


def damaged(seed):
    """A file, and the inputs that suited it before."""
    rng = np.random.default_rng(seed)
    data, inputs = CASES[rng.integers(len(CASES))].model(0)
    if rng.random() < 0.25:
        return _flipped(rng, data), inputs
    model = schema.ModelT.InitFromPackedBuf(data, 0)
    for _ in range(rng.integers(1, 3)):
        _pick(rng, _DAMAGES)(
            rng, model, _pick(rng, [x for x in model.subgraphs if x.operators] or model.subgraphs)
        )
    return packed(model), inputs


def survives(data, inputs, device):
    """Whether the file ran. It may be refused, but only with the errors that are promised."""
    with suppress(tw.ModelError, tw.UnsupportedError):
        model = tw.load(data, device=device)
        specs = [*model.inputs.values(), *model.outputs.values()]
        if all(math.prod(size or 1 for size in spec.shape) <= LARGEST_RUN for spec in specs):
            sources = [*inputs, *[np.ones(1)] * len(model.inputs)]
            arrays = list(map(_fitted, sources, model.inputs.values()))
            with model, suppress(tw.InputError):
                return bool(run(model, arrays))
    return False


def _fitted(array, spec):
    shape = [1 if size is None else size for size in spec.shape]
    with np.errstate(all="ignore"):
        return np.resize(array, shape).astype(spec.dtype)


def _pick(rng, choices):
    return choices[rng.integers(len(choices))]


def _flipped(rng, data):
    bits = np.unpackbits(np.frombuffer(data, np.uint8))
    bits[rng.integers(bits.size, size=rng.integers(1, 5))] ^= 1
    return np.packbits(bits).tobytes()


def _changed(rng, numbers, choices):
    """With one number replaced, dropped or added."""
    listed = [] if numbers is None else list(map(int, numbers))
    at = rng.integers(len(listed) or 1)
    listed[at : at + _pick(rng, [1, 1, 1, 0])] = [_pick(rng, choices)] * _pick(rng, [1, 1, 1, 0])
    return listed


def _shape(rng, model, graph):
    tensor = _pick(rng, graph.tensors)
    tensor.shape = _changed(rng, tensor.shape, INTEGERS)
    if rng.random() < 0.2:
        tensor.shapeSignature = _changed(rng, tensor.shape, [-1, -1, -2, 0])


def _type(rng, model, graph):
    _pick(rng, graph.tensors).type = int(rng.integers(21))


def _quantization(rng, model, graph):
    count = _pick(rng, [1, 1, 1, 0, 3])
    _pick(rng, graph.tensors).quantization = schema.QuantizationParametersT(
        scale=[_pick(rng, FLOATS)] * count,
        zeroPoint=[_pick(rng, [0, 0, 0, *INTEGERS])] * _pick(rng, [count, count, 0, 2]),
        quantizedDimension=_pick(rng, [0, 0, *INTEGERS]),
    )


def _wiring(rng, model, graph):
    owner, side = _pick(rng, [graph, *graph.operators * 3]), _pick(rng, ["inputs", "outputs"])
    setattr(owner, side, _changed(rng, getattr(owner, side), range(-1, len(graph.tensors) + 1)))


def _operator(rng, model, graph):
    code = _pick(rng, model.operatorCodes)
    code.builtinCode, code.deprecatedBuiltinCode = int(rng.integers(165)), 0
    if rng.random() < 0.5:
        _pick(rng, graph.operators).builtinOptions = None


def _option(rng, model, graph):
    node = _pick(rng, graph.operators)
    if node.customOptions is not None and len(node.customOptions):
        node.customOptions = list(_flipped(rng, bytes(node.customOptions)))
    fields = vars(node.builtinOptions) if node.builtinOptions else {}
    if names := [name for name, value in fields.items() if isinstance(value, int | float)]:
        name = _pick(rng, names)
        before = fields[name]
        fields[name] = _pick(rng, FLOATS if isinstance(before, float) else INTEGERS)
        try:
            packed(model)
        except TypeError:  # The field is only a byte wide.
            fields[name] = 1 - before if before in (0, 1) else 5


def _content(rng, model, graph):
    buffer = _pick(rng, model.buffers)
    if buffer.data is not None and len(buffer.data) % 4 == 0:
        words = np.frombuffer(bytes(buffer.data), np.int32)
        buffer.data = np.array(_changed(rng, words, INTEGERS), np.int32).view(np.uint8)


_DAMAGES = [_shape, _shape, _type, _quantization, _wiring, _operator, *[_option, _content] * 2]
