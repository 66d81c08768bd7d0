"""Finding fusedk's ops in a Dynamo graph. Nothing here knows of kernels or devices."""

from collections.abc import Collection, Sequence

from torch import fx

from fusedk.lowering.graph.nodes import graphs_in
from fusedk.patterns.direct_calls import note_direct_calls
from fusedk.patterns.layout import drop_invisible_copies
from fusedk.patterns.matcher import Rule, apply_rules
from fusedk.patterns.normalise import normalise
from fusedk.patterns.quantised_tensors import respell_quantised_layers
from fusedk.patterns.respell import respell
from fusedk.patterns.rules import PHASES, precision, quantising
from fusedk.patterns.rules.cache import absorb_slot_counters
from fusedk.patterns.rules.grouped_products import note_missed_products
from fusedk.patterns.rules.prenorm import join_products_and_squares
from fusedk.patterns.shards import respell_sharded_layers
from fusedk.patterns.sharing import share_equal_work


def rewrite(
    module: fx.GraphModule,
    disabled: Collection[str] = (),
    user_rules: Sequence[Rule] = (),
    fp8: bool = False,
) -> None:
    """Replace every pattern not `disabled` in the module, and in its bodies, with a fusedk op.

    With `fp8`, large layers are then quantised.
    """
    for graph in (body.graph for body in graphs_in(module)):
        if "linear" not in disabled:
            respell_sharded_layers(graph)
        if {"linear", "dequantise"}.isdisjoint(disabled):
            respell_quantised_layers(graph)
        respell(graph)
        normalise(graph)
        note_direct_calls(graph)
        for rules in (*PHASES, user_rules, precision.IN_FP8 if fp8 else (), quantising.ABSORB):
            apply_rules(graph, [rule for rule in rules if rule.site not in disabled])
            share_equal_work(graph)
        note_missed_products(graph, disabled)
        if "kv_write" not in disabled:
            absorb_slot_counters(graph)
        if "prenorm" not in disabled:
            join_products_and_squares(graph)
        drop_invisible_copies(graph)
