"""Launch lists in a forward or a backward graph, once autograd has written it out.

Before that, an op that needs a gradient stands alone. Afterwards its formula's ops need none, and
are joined as in inference, with epilogues grown over autograd's own pointwise work.
"""

import math
from functools import partial

import torch
from torch import fx

from fusedk.lowering import ops
from fusedk.lowering.graph.nodes import base_of, is_stored, named_arguments, value_of
from fusedk.lowering.ops.definition import OPS
from fusedk.lowering.ops.policy import Policy
from fusedk.lowering.passes.casts import claim_weight_casts
from fusedk.lowering.passes.concatenations import claim_cats, stack_in_final_order
from fusedk.lowering.passes.epilogues import Epilogues
from fusedk.lowering.passes.expression_calls import CASTS
from fusedk.lowering.passes.footprint import headroom_in
from fusedk.lowering.passes.join import join_all
from fusedk.lowering.passes.low_rank import merge_low_rank_products
from fusedk.lowering.passes.op_nodes import device_of, is_joinable
from fusedk.lowering.passes.regions import Region, find_regions
from fusedk.lowering.passes.select import accept_like, leave_out_if_refused
from fusedk.lowering.regions.epilogues import ROW_PASSES

_ATTENTIONS = ops.attention_for_backward, ops.attention_gradients
_EARLY_LAYERS = 1, 4
_TOGETHER = 4  # The gradients of a layer's input, weight and bias, with their epilogues.


def may_join(graph: fx.Graph) -> bool:
    """Whether there are ops to join. One that writes is left where Inductor has put it."""
    nodes = [node for node in graph.nodes if node.target in OPS]
    return bool(nodes) and not any(OPS[node.target].writes for node in nodes)


def join_differentiated(graph: fx.Graph, policy: Policy, takes_pointwise: bool) -> None:
    for node in graph.nodes:
        if node.target in OPS:
            leave_out_if_refused(node, policy)
    if takes_pointwise:
        merge_low_rank_products(graph, policy)
        _widen_sums(graph, policy)
        stack_in_final_order(graph)
        Epilogues(graph, policy).grow()
        claim_cats(graph, policy)
        claim_weight_casts(graph, policy)
    spare = partial(_spare_bytes, headroom_in(graph))
    join_all(graph, find_regions(graph, spare, _early_cuts(graph)), policy)


def _early_cuts(graph: fx.Graph) -> list[fx.Node]:
    """The first lists are short, so that a GPU starts before all that a pass keeps is allocated.

    They end before an attention, which shares its launch with nothing.
    """
    attentions = [node for node in graph.nodes if OPS.get(node.target) in _ATTENTIONS]
    on_gpu = [node for node in attentions if device_of(node).architecture.is_gpu]
    return [on_gpu[layers] for layers in _EARLY_LAYERS if 2 * layers < len(on_gpu)]


def _spare_bytes(headroom: dict[fx.Node, int], region: Region, node: fx.Node) -> float:
    """No list ends among the ops that read one gradient, which may share a launch."""
    recent = region.ops[-_TOGETHER:]
    near = {base_of(x) for op in recent for x in op.all_input_nodes}
    near |= {
        op
        for op in recent
        if OPS[op.target] is ops.map_expression and OPS[node.target] in ROW_PASSES
    }
    if any(base_of(x) in near and not is_stored(x) for x in node.all_input_nodes):
        return math.inf
    return min(headroom[op] for op in (*region.ops, node))


def _widen_sums(graph: fx.Graph, policy: Policy) -> None:
    """Under autocast a bias's gradient is only widened again, so its sum is never rounded."""
    for total in [node for node in graph.nodes if OPS.get(node.target) is ops.reduce_expression]:
        cast, *others = total.users or [total]
        is_widened = cast.target in CASTS and value_of(cast).dtype == torch.float32
        if is_widened and not others and is_joinable(total):
            cast.target, cast.kwargs = total.target, {}
            cast.args = tuple((named_arguments(total) | {"dtype": torch.float32}).values())
            accept_like(cast, total, policy)
            total.prepend(cast)
            graph.erase_node(total)
