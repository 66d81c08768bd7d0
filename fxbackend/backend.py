"""The entry point: `torch.compile(model, backend="fusedk")`."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from fusedk.lowering.graph.sites import Site, sites_in
from fusedk.lowering.passes import lower
from fusedk.options import Options, Strictness
from fusedk.patterns import rewrite
from fusedk.registry import USER_RULES
from fusedk.report.wording import refusals

log = logging.getLogger("fusedk")


class StrictError(RuntimeError):
    """The option `strict` forbids what became of a site."""


def backend(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    chosen = Options.parse({"mode": mode or "default", **(options or {})})
    sites = find_sites(module, chosen)
    lower(module, chosen.kernels)
    _log_outcome(sites)
    _enforce(sites, chosen.strict)
    if chosen.remainder == "aten":
        return module.forward
    from fusedk.handover import hand_over  # Importing Inductor takes seconds.

    return hand_over(module, inputs, chosen)


def find_sites(module: fx.GraphModule, options: Options) -> list[Site]:
    """Rewrite the module. Lowering it then fills in the op and the kernel of each site."""
    rewrite(module, options.disable, list(USER_RULES.values()))
    log.debug("the graph after rewriting:\n%s", module.graph)
    return sites_in(module)


def _log_outcome(sites: Sequence[Site]) -> None:
    if log.isEnabledFor(logging.INFO):
        fused = sum(site.op is not None for site in sites)
        native = sum(site.kernel is not None for site in sites)
        log.info(
            "sites in a graph: %d fused, %d native, %d missed", fused, native, len(sites) - fused
        )
        for line in refusals(sites):
            log.info("%s", line)


def _enforce(sites: Sequence[Site], strict: Strictness) -> None:
    judged = [site for site in sites if strict != "misses" or site.op is None]
    if strict and (lines := refusals(judged)):
        raise StrictError("\n  ".join([f"fusedk's option strict is {strict!r}, and:", *lines]))
