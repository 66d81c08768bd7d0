"""Choosing how each op runs, and joining those that run on fusedk's kernels into launch lists."""

from collections.abc import Collection

from torch import fx

from fusedk.lowering.graph.nodes import graphs_in
from fusedk.lowering.graph.sites import Site
from fusedk.lowering.ops.policy import Policy
from fusedk.lowering.passes.biases import compute_biases
from fusedk.lowering.passes.casts import claim_weight_casts, share_casts
from fusedk.lowering.passes.concatenations import claim_cats, simplify_cats
from fusedk.lowering.passes.epilogues import Epilogues
from fusedk.lowering.passes.expression_calls import POINTWISE
from fusedk.lowering.passes.glue import glue_regions, spell_copying_reshapes
from fusedk.lowering.passes.join import join
from fusedk.lowering.passes.masks import narrow_masks
from fusedk.lowering.passes.regions import find_regions
from fusedk.lowering.passes.rotary_tables import pack_rotary_tables, share_lookups
from fusedk.lowering.passes.select import select

DROPOUT = "dropout"  # Disabled, attention's masks come from torch's own kernels.


def lower(
    module: fx.GraphModule,
    policy: Policy,
    disabled: Collection[str] = (),
    platform: str | None = None,
) -> list[Site]:
    """Make every op in the module runnable, and note in its sites what became of it.

    With a `platform`, or the name of a GPU, choose as if the tensors were on such a device.
    Returns the sites that only lowering finds.
    """
    sites: list[Site] = []
    for body in graphs_in(module):
        share_lookups(body.graph, platform)
        narrow_masks(body.graph)
        select(body.graph, policy, platform, DROPOUT not in disabled)
        if body is module:  # The bodies of higher-order ops must stay free of writes.
            sites = _form_lists(body.graph, policy, POINTWISE not in disabled)
        body.recompile()
    return sites


def _form_lists(graph: fx.Graph, policy: Policy, takes_pointwise: bool) -> list[Site]:
    pack_rotary_tables(graph)
    if not takes_pointwise:
        join(graph, find_regions(graph), policy)
        return []
    simplify_cats(graph, policy)
    share_casts(graph)
    biases = compute_biases(graph, policy)
    epilogues = Epilogues(graph, policy)
    sites = epilogues.grow()
    claim_cats(graph, policy)
    claim_weight_casts(graph, policy)
    spell_copying_reshapes(graph)
    regions = find_regions(graph)
    if glued := glue_regions(graph, regions, policy):
        regions = find_regions(graph)
    sites += [*biases, *glued, *epilogues.refused()]
    join(graph, regions, policy)
    return sites
