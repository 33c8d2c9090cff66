"""From a traced graph to one of steps. Each pass is a pure function from graph to graph."""

from functools import partial
from typing import NamedTuple

from tilework.core.capabilities import Capabilities
from tilework.graph.graph import Graph
from tilework.graph.passes.appends import spell_out_appends
from tilework.graph.passes.attention import fuse_attention
from tilework.graph.passes.blocks import pair_gates, widen_block_products
from tilework.graph.passes.broadcasts import drop_broadcasts
from tilework.graph.passes.centring import centre_products, dequantize_scores
from tilework.graph.passes.checks import hoist_checks
from tilework.graph.passes.decoding import carry_appends
from tilework.graph.passes.doubles import place_doubles
from tilework.graph.passes.folding import fold_into_contractions, share_common
from tilework.graph.passes.fusion import fuse, split_wide_concats
from tilework.graph.passes.gains import fold_gains
from tilework.graph.passes.gates import join_squeezes, spread_gates
from tilework.graph.passes.group_norms import split_group_norms
from tilework.graph.passes.halves import store_halves
from tilework.graph.passes.layout import sink_transposes
from tilework.graph.passes.pairing import pair_convolutions
from tilework.graph.passes.products import shape_products
from tilework.graph.passes.projections import merge_projections
from tilework.graph.passes.recurrences import split_recurrences
from tilework.graph.passes.reordering import reorder_rows
from tilework.graph.passes.rounding import keep_roundings
from tilework.graph.passes.row_norms import absorb_norms
from tilework.graph.passes.sizes import pass_sizes
from tilework.graph.passes.tables import tabulate_requantizing
from tilework.graph.passes.unfolding import unfold_inputs


class Lowered(NamedTuple):
    """`graph` holds `Fused` and `Host` steps, and the reshapes between them.

    Its last outputs are conditions, one for each of the `refusals` that a false one raises.
    """

    graph: Graph
    refusals: tuple[str, ...] = ()


def lower(
    graph: Graph,
    capabilities: Capabilities,
    precision: str = "fp32",
    wide: frozenset[str] = frozenset(),
    carries: bool = True,
) -> Lowered:
    """Under fp16, the results of the `wide` layers stay in float32.

    Unless attention `carries` them, appends to caches are steps of their own.
    """
    graph, refusals = hoist_checks(pass_sizes(spell_out_appends(graph)))
    for transform in (
        partial(place_doubles, capabilities=capabilities),
        dequantize_scores,
        partial(centre_products, capabilities=capabilities),
        drop_broadcasts,
        sink_transposes,
        share_common,
        tabulate_requantizing,
        fold_into_contractions,
        merge_projections,
        partial(fold_gains, capabilities=capabilities, precision=precision),
        partial(widen_block_products, capabilities=capabilities),
        partial(fuse_attention, capabilities=capabilities, precision=precision),
        partial(spread_gates, capabilities=capabilities),
        partial(join_squeezes, capabilities=capabilities),
        partial(shape_products, capabilities=capabilities),
        sink_transposes,
        partial(unfold_inputs, capabilities=capabilities, precision=precision),
        partial(split_group_norms, capabilities=capabilities),
        reorder_rows,
        partial(split_recurrences, capabilities=capabilities),
        partial(split_wide_concats, most_sources=capabilities.max_buffers - 1),
        partial(fuse, most_sources=capabilities.max_buffers - 1),
    ):
        graph = transform(graph)
    if carries:
        graph = carry_appends(graph, capabilities.max_buffers - 1)
    graph = keep_roundings(graph, capabilities)
    if precision == "fp16":
        graph = absorb_norms(store_halves(graph, wide), capabilities)
    return Lowered(pair_convolutions(pair_gates(graph), capabilities), refusals)
