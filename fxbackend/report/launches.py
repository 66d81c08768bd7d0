"""Counting the launch lists, and fusedk's launches, in one run of a lowered graph."""

from collections.abc import Iterable

from torch import fx

from fusedk.lowering import ops
from fusedk.lowering.graph.nodes import graphs_in, value_of
from fusedk.lowering.graph.sites import fused_sites
from fusedk.lowering.kernels.records import Launch, StockCall
from fusedk.lowering.ops.definition import OPS
from fusedk.lowering.ops.losses import chunk_rows
from fusedk.lowering.ops.policy import Policy
from fusedk.lowering.passes.losses import chunked_launches
from fusedk.lowering.passes.op_nodes import device_of, in_example, step_of
from fusedk.lowering.passes.precompile import noted_launches
from fusedk.lowering.regions.dispatch import RUN
from fusedk.lowering.regions.planner import plan
from fusedk.lowering.runtime.platform import Unsupported
from fusedk.lowering.training import FORMULAS


def count_lists(module: fx.GraphModule) -> int:
    return len(module.graph.find_nodes(op="call_function", target=RUN))


def count_launches(module: fx.GraphModule, policy: Policy) -> int:
    nodes = (node for body in graphs_in(module) for node in body.graph.nodes)
    return sum(_launches_of(node, policy) for node in nodes)


def _launches_of(node: fx.Node, policy: Policy) -> int:
    if node.target is FORMULAS[ops.linear_cross_entropy].with_policy[policy]:
        in_loop = _chunks_of(node) if any(site.kernel for site in fused_sites(node)) else 0
        return len(chunked_launches(node, policy)) or in_loop
    if node.target not in OPS:
        return _own(noted_launches(node))
    try:  # An op outside any list is planned alone when it runs.
        step = step_of(node)
        return _own(plan([step], step.results, device_of(node), policy))
    except Unsupported:  # A size depends on the data.
        return 0


def _own(launches: Iterable[Launch]) -> int:
    return sum(not isinstance(launch, StockCall) for launch in launches)


def _chunks_of(loss: fx.Node) -> int:
    """In a loop each chunk has one launch, since the GEMMs are the vendor's."""
    x, weight = (in_example(value_of(operand)) for operand in loss.args[:2])
    return len(range(0, len(x), chunk_rows(x, len(weight))))
