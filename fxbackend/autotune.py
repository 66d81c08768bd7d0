"""What the `max-autotune` modes add: a graph's first call tunes its problems before they run."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from fusedk.lowering.graph.nodes import graphs_in
from fusedk.lowering.graph.sites import Site
from fusedk.lowering.tuning.sessions import compile_time_session, tune_backward_pass, tuning

_WITHOUT_SEARCH = {"max-autotune": "reduce-overhead", "max-autotune-no-cudagraphs": "default"}
_PRODUCT_KERNELS = ("hopper/gemm", "portable/few_rows")
_CONVOLUTION = re.compile(r"conv(\dd|_transpose|olution)")


def mode_for_inductor(mode: str, module: fx.GraphModule, sites: Sequence[Site]) -> str:
    """Its own search takes minutes, and beside fusedk's products only convolutions repay that."""
    if mode not in _WITHOUT_SEARCH or not any(site.kernel in _PRODUCT_KERNELS for site in sites):
        return mode
    calls = (x for body in graphs_in(module) for x in body.graph.nodes if x.op == "call_function")
    return mode if any(_CONVOLUTION.search(str(x.target)) for x in calls) else _WITHOUT_SEARCH[mode]


def tuned_on_first_call(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Only then are there real masks, positions and routings to time the kernels with."""
    pending = [compile_time_session()]

    def call(*args: Any) -> Any:
        if not pending:
            return compiled(*args)
        with tuning(pending.pop()) as session:
            outputs = compiled(*args)
        for node in {
            x.grad_fn for x in tree_leaves(outputs) if isinstance(x, Tensor) and x.grad_fn
        }:
            node.register_prehook(lambda _: tune_backward_pass(session))
        return outputs

    return call
