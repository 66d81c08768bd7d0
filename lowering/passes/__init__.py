"""Choosing how each op runs, and joining those that run on fusedk's kernels into launch lists."""

from collections.abc import Collection

from torch import fx

from fusedk.lowering.graph.nodes import graphs_in
from fusedk.lowering.graph.sites import Site
from fusedk.lowering.ops.policy import Policy
from fusedk.lowering.passes.bridges import POINTWISE, bridge_regions
from fusedk.lowering.passes.join import join
from fusedk.lowering.passes.lookups import share_lookups
from fusedk.lowering.passes.regions import find_regions
from fusedk.lowering.passes.residuals import claim_residual_adds
from fusedk.lowering.passes.select import select
from fusedk.lowering.passes.tables import pack_rotary_tables


def lower(
    module: fx.GraphModule,
    policy: Policy,
    disabled: Collection[str] = (),
    platform: str | None = None,
) -> list[Site]:
    """Make every op in the module runnable, and note in its sites what became of it.

    With a `platform`, choose as if the tensors were on such a device, which may be absent.
    Returns the sites that only lowering finds.
    """
    sites: list[Site] = []
    for body in graphs_in(module):
        claim_residual_adds(body.graph)
        share_lookups(body.graph, platform)
        select(body.graph, policy, platform)
        if body is module:  # The bodies of higher-order ops must stay free of writes.
            pack_rotary_tables(body.graph)
            regions = find_regions(body.graph)
            if POINTWISE not in disabled:
                sites = bridge_regions(body.graph, regions, policy)
            join(body.graph, find_regions(body.graph) if sites else regions, policy)
        body.recompile()
    return sites
