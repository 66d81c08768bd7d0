"""The backward pass of linear attention. Only its gradient formula uses it."""

from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.checks import expect_tensor
from fusedk.lowering.ops.definition import op
from fusedk.lowering.ops.recurrence import for_each_head, linear_attention
from fusedk.lowering.torch_internals import with_autograd


def _layout(incoming: Tensor, of_last_state: Tensor, **given: Any) -> tuple[Tensor, ...]:
    output, state = linear_attention.layout(given | {"dtype": None})
    expect_tensor("incoming", incoming, output.shape, [output.dtype])
    expect_tensor("of_last_state", of_last_state, state.shape)
    of_heads = (
        output.new_empty(*output.shape[:3], given[name].shape[3]) for name in ("query", "key")
    )
    of_gates = (state.new_empty(given[name].shape) for name in ("log_decay", "beta"))
    return *of_heads, output, *of_gates, state


@op(_layout)
def linear_attention_gradients(
    incoming: Tensor,
    of_last_state: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    scale: float | None = None,
    normalise: bool = False,
    delta: bool = True,
    boundaries: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The gradients of `linear_attention` for its six tensors from `query` to `state`.

    The last three are float32. Those of query and key are given for each head of `value`, and not
    summed over a group.
    """
    heads = [for_each_head(x, value.shape[2], normalise=False) for x in (query, key)]
    first = torch.zeros_like(of_last_state) if state is None else state
    with with_autograd():
        leaves = [
            x.detach().float().requires_grad_() for x in (*heads, value, log_decay, beta, first)
        ]
        given = linear_attention.bind(*leaves, scale, normalise, delta, boundaries)
        seeds = incoming.float(), of_last_state.float()
        found = torch.autograd.grad(linear_attention.reference(**given), leaves, seeds)
    return *(x.to(value.dtype) for x in found[:3]), *found[3:]  # type: ignore[return-value]
