"""Operators of `com.microsoft` that the standard has since adopted, and defines for us."""

from onnx import NodeProto, helper

from tilework.core.errors import UnsupportedError

ADOPTED_IN = 29
#: The attributes that the standard lacks, each with the value that asks for nothing.
ADOPTED = {
    "LinearAttention": {"state_window": 0},
    "CausalConvWithState": {
        "channels_last": 0,
        "input_channel_offset": 0,
        "input_channels": 0,
        "ndim": 1,
        "state_channels_last": -1,
        "state_length": 0,
        "state_update_capacity": 0,
        "state_window": 0,
    },
}


def as_standard(node: NodeProto) -> NodeProto:
    idle = ADOPTED[node.op_type]
    for attribute in node.attribute:
        if idle.get(attribute.name, attribute.i) != attribute.i:
            raise UnsupportedError(f"{attribute.name}={attribute.i}")
    kept = {x.name: x for x in node.attribute if x.name not in idle}
    queries, values = (kept[x].i if x in kept else 0 for x in ("q_num_heads", "kv_num_heads"))
    if values > queries:
        # Several value heads share a query and a key, which the standard says in another way.
        heads = {"kv_num_heads": queries, "v_num_heads": values}
        kept |= {name: helper.make_attribute(name, count) for name, count in heads.items()}
    return NodeProto(
        op_type=node.op_type, input=node.input, output=node.output, attribute=kept.values()
    )
