"""What the `max-autotune` modes add: a graph's first call tunes its problems before they run."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx

from fusedk.lowering.graph.nodes import graphs_in, tensors_in, value_of
from fusedk.lowering.graph.sites import Site
from fusedk.lowering.regions.tuning_sessions import tune_backward_pass, tuning
from fusedk.lowering.shapes import example_size
from fusedk.lowering.torch_internals import tree_leaves
from fusedk.lowering.tuning.sessions import compile_time_session
from fusedk.options import Mode

# With any of these, few GEMMs are left to Inductor. The portable GEMM may stand beside many.
_GEMM_KERNELS = ("hopper/gemm", "ampere/gemm", "portable/few_rows", "portable/few_columns")
_CONVOLUTION = re.compile(r"conv(\dd|_transpose|olution)")
# A CUDA graph copies each gradient that it is given. Work that returns so much keeps the GPU busy
# without one.
_MOST_GRADIENT_BYTES = 2**30


def mode_for_inductor(mode: Mode, module: fx.GraphModule, sites: Sequence[Site]) -> Mode:
    """What a tuning mode asks of Inductor, less the parts that would not pay."""
    if not mode.startswith("max-autotune"):
        return mode
    graphs = mode == "max-autotune" and _gradient_bytes(module) <= _MOST_GRADIENT_BYTES
    if _repays_search(module, sites):
        return "max-autotune" if graphs else "max-autotune-no-cudagraphs"
    return "reduce-overhead" if graphs else "default"


def _repays_search(module: fx.GraphModule, sites: Sequence[Site]) -> bool:
    """Inductor's search takes minutes, and beside fusedk's GEMMs only convolutions repay that."""
    if not any(site.kernel in _GEMM_KERNELS for site in sites):
        return True
    calls = (x for body in graphs_in(module) for x in body.graph.nodes if x.op == "call_function")
    return any(_CONVOLUTION.search(str(x.target)) for x in calls)


def _gradient_bytes(module: fx.GraphModule) -> int:
    outputs = tensors_in(value_of(module.graph.output_node().args))
    return sum((example_size(x.numel()) or 0) * x.itemsize for x in outputs if x.requires_grad)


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
