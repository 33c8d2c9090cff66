"""No field of an operator's options is ignored, unless LiteRT's answer does not depend on it."""

import re
from collections import defaultdict

from support.tflite_catalogue import CASES

import tilework as tw
from tilework.importers.tflite import reader
from tilework.importers.tflite.model import Options

UNREAD = {
    "asymmetric_quantize_inputs": "activations of dynamic-range layers stay float",
    "quantized_bias_type|pot_scale_int16": "they concern int16 activations, which are refused",
    "depth_multiplier|num_splits|num|values_count": "the tensors' shapes and counts say the same",
    "(in|out)_data_type|(output|out|idx_out)_type": "the tensors' types say the same",
    "validate_indices": "indices are always checked",
    "diagonal_recurrent_tensors": "LiteRT goes by the weights' rank",
    "proj_clip": "it is read where there is a projection",
    "name|version|composite_attributes.*": "a composite's definition is all of its meaning",
    ".*_subgraph_index": "bodies are linked before they are traced",
}


def test_every_field_is_read(monkeypatch):
    fields, read, owners = defaultdict(set), defaultdict(set), {}
    make_node, read_field = reader._Reader._node, Options.__getattr__

    def noting_node(*arguments):
        node = make_node(*arguments)
        owners[id(node.options)] = node.operator
        fields[node.operator].update(node.options.fields or ())
        return node

    def noting_field(options, name):
        read[owners[id(options)]].add(name)
        return read_field(options, name)

    monkeypatch.setattr(reader._Reader, "_node", noting_node)
    monkeypatch.setattr(Options, "__getattr__", noting_field)
    for case in CASES:
        tw.load(case.model(0)[0], device="reference")
    unread = [f"{name}.{field}" for name in fields for field in fields[name] - read[name]]
    assert sum(map(len, read.values())) > 100
    assert not [label for label in unread if not re.search(rf"\.({'|'.join(UNREAD)})$", label)]
