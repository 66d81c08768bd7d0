"""The entry point: `torch.compile(model, backend="fusedk")`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from fusedk.lowering.graph.nodes import graphs_in
from fusedk.lowering.graph.sites import Site, fused_sites, missed_sites
from fusedk.lowering.passes import lower
from fusedk.options import Options
from fusedk.patterns import rewrite


def backend(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    chosen = Options.parse({"mode": mode or "default", **(options or {})})
    return compile_graph(module, inputs, chosen)[0]


def compile_graph(
    module: fx.GraphModule, inputs: Sequence[Any], options: Options
) -> tuple[Callable[..., Any], list[Site]]:
    """The compiled graph, and what became of each site in it."""
    rewrite(module)
    nodes = [node for body in graphs_in(module) for node in body.graph.nodes]
    sites = [site for node in nodes for site in (*fused_sites(node), *missed_sites(node).values())]
    lower(module, options.kernels)
    if options.remainder == "aten":
        return module.forward, sites
    from fusedk.handover import hand_over  # Importing Inductor takes seconds.

    return hand_over(module, inputs, options), sites
