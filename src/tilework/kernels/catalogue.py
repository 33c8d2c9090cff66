"""Which family computes a step."""

from tilework.core.capabilities import Capabilities
from tilework.graph.fused import Fused
from tilework.graph.recurrence import Recurrence
from tilework.kernels.attention.family import AttentionFamily
from tilework.kernels.contract.block_family import BlockFamily
from tilework.kernels.contract.family import ContractFamily
from tilework.kernels.depthwise.family import DepthwiseFamily
from tilework.kernels.depthwise.paired import PairedFamily
from tilework.kernels.family import Family
from tilework.kernels.map.family import MapFamily
from tilework.kernels.map.overwrite import OverwriteFamily
from tilework.kernels.recurrent.family import RecurrentFamily
from tilework.kernels.reduce.family import ReduceFamily
from tilework.kernels.reduce.rows import RowsFamily
from tilework.ops.blocks import BlockMatMul
from tilework.ops.contraction import Attention, Conv
from tilework.ops.growth import Overwrite
from tilework.ops.reduction import Reduce


def family_of(step: Fused, capabilities: Capabilities) -> Family:
    if isinstance(step.root.op, Recurrence):
        return RecurrentFamily(step, capabilities)
    if isinstance(step.root.op, Overwrite):
        return OverwriteFamily(step, capabilities)
    if not step.anchors:
        return MapFamily(step, capabilities)
    anchor = step.anchors[0]
    if isinstance(anchor.op, Reduce):
        keeps_rows = step.root.size > anchor.size
        return (RowsFamily if keeps_rows else ReduceFamily)(step, capabilities)
    if isinstance(anchor.op, Attention):
        return AttentionFamily(step, capabilities)
    if isinstance(anchor.op, BlockMatMul):
        return BlockFamily(step, capabilities)
    if len(step.anchors) > 1 and isinstance(anchor.op, Conv):
        return PairedFamily(step, capabilities)
    if isinstance(anchor.op, Conv) and anchor.op.is_depthwise(anchor.inputs[1].form):
        return DepthwiseFamily(step, capabilities)
    return ContractFamily(step, capabilities)
