"""What the `max-autotune` modes add: a graph's first call tunes its problems before they run."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from fusedk.lowering.tuning.sessions import compile_time_session, tune_backward_pass, tuning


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
