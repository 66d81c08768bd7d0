"""The entry point: `torch.compile(model, backend="fusedk")`."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import fx

from fusedk.autotune import mode_for_inductor, tuned_on_first_call
from fusedk.buckets import compile_in_buckets
from fusedk.exemptions import Exemption, exemption_of
from fusedk.libraries.unrolled import remark_on_unrolled_loops
from fusedk.lowering.graph.sites import Site, sites_in
from fusedk.lowering.ops.definition import define_overloads
from fusedk.lowering.passes import lower
from fusedk.lowering.passes.expression_calls import POINTWISE
from fusedk.lowering.passes.precompile import precompile
from fusedk.lowering.torch_internals import guard_forward_mode, is_compiling_ahead
from fusedk.options import Options, Strictness
from fusedk.patterns import rewrite
from fusedk.patterns.dropout import bypass_inactive_dropout
from fusedk.processors import devices_of
from fusedk.progress import show_tracing, shown_if_slow
from fusedk.registry import USER_RULES
from fusedk.repeats import expand_repeats
from fusedk.report.wording import printable, refusals
from fusedk.saved_functions import SavedFunction

log = logging.getLogger("fusedk")
show_tracing()  # `torch.compile` imports this module before it traces.


class StrictError(RuntimeError):
    """The option `strict` forbids what became of a site."""


def backend(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    chosen = Options.parse({"mode": mode or "default", **(options or {})})
    define_overloads(chosen.kernels)
    guard_forward_mode()
    show_tracing()
    with shown_if_slow(f"fusedk is fusing a graph of {len(module.graph.nodes)} nodes"):
        sites, exemption = find_sites(module, chosen)
        runs_eagerly = exemption is not None and not exemption.has_inductor
        if not runs_eagerly:
            sites += lower(module, chosen.kernels, chosen.disable)
    _tell(sites, exemption, chosen.strict)
    if chosen.remainder == "aten" or runs_eagerly:
        run = compiled = module.forward
    else:
        run = compiled = _compile_remainder(module, inputs, chosen, sites)
        if chosen.mode.startswith("max-autotune"):
            run = tuned_on_first_call(compiled)
    if is_compiling_ahead():
        return SavedFunction(run, compiled, devices_of(module), chosen.kernels)
    return run


def _compile_remainder(
    module: fx.GraphModule, inputs: Sequence[Any], options: Options, sites: Sequence[Site]
) -> Callable[..., Any]:
    precompile(module)
    from fusedk.handover import hand_over  # Importing Inductor takes seconds.
    from fusedk.handover.subclasses import compile_with_parts

    for_inductor = replace(options, mode=mode_for_inductor(options.mode, module, sites))
    with shown_if_slow("fusedk is compiling the rest of a graph with Inductor"):
        in_buckets = partial(compile_in_buckets, compiler=partial(hand_over, options=for_inductor))
        return compile_with_parts(module, inputs, in_buckets)


def find_sites(module: fx.GraphModule, options: Options) -> tuple[list[Site], Exemption | None]:
    """Rewrite the module. Lowering it then fills in the op and the kernel of each site."""
    expand_repeats(module)
    bypass_inactive_dropout(module)
    exemption = exemption_of(module)
    if exemption is None or exemption.has_rules:
        rewrite(module, options.disable, list(USER_RULES.values()), options.precision == "fp8")
    remark_on_unrolled_loops(module)
    log.debug("the graph after rewriting:\n%s", module.graph)
    return sites_in(module), exemption


def _tell(sites: Sequence[Site], exemption: Exemption | None, strict: Strictness) -> None:
    """Log what was refused, and raise if that is forbidden."""
    missed = [site for site in sites if site.op is None]
    native = sum(site.kernel is not None for site in sites)
    fused = len(sites) - len(missed)
    log.info("sites in a graph: %d fused, %d native, %d missed", fused, native, len(missed))
    misses, fallbacks = refusals(missed), refusals(site for site in sites if site.op)
    if exemption:
        why = exemption.to_dict()
        misses.append(printable("a graph is left as it is: {reason} ({source})".format_map(why)))
    for line in misses + fallbacks:
        log.info("%s", line)
    # Pointwise work is no pattern that a model could be held to: Inductor does it well.
    fallbacks = refusals(site for site in sites if site.op and site.pattern != POINTWISE)
    if strict and (forbidden := misses if strict == "misses" else misses + fallbacks):
        raise StrictError("\n  ".join([f"fusedk's option strict is {strict!r}, and:", *forbidden]))
