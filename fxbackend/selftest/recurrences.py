"""Linear attention."""

from typing import Any

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.selftest.sample import sample


@sample(
    keys=(2, 1, 20, 1, 40),
    value=(1, 20, 2, 36),
    gates=lambda: torch.linspace(0.05, 0.95, 1600).view(1, 20, 2, 40),
    log_decay=lambda: torch.linspace(-2, 0, 1600).view(1, 20, 2, 40),
    state=(1, 2, 40, 36),
)
def delta_rule(keys: Tensor, value: Tensor, gates: Tensor, log_decay: Tensor, state: Tensor) -> Any:
    beta = gates[..., 0]
    return ops.linear_attention(keys[0], keys[1], value, log_decay, beta, state, normalise=True)


def _falling() -> Tensor:
    return torch.linspace(-0.2, 0, 140).view(1, 70, 2)


@sample([torch.bfloat16], heads=(4, 1, 70, 2, 16), log_decay=_falling, state=(1, 2, 16, 16))
def delta_rule_in_chunks(heads: Tensor, log_decay: Tensor, state: Tensor) -> Any:
    given = heads[0], heads[1], heads[2], log_decay, heads[3, ..., 0], state
    output, _ = ops.linear_attention(*given, normalise=True)
    return output, ops.linear_attention_gradients(heads[3], state, *given, normalise=True)[1]


@sample(x=(2, 11, 24), weight=(24, 4), history=(2, 24, 3))
def short_convolutions(x: Tensor, weight: Tensor, history: Tensor) -> Any:
    many = ops.short_convolution(x, weight)
    return many, ops.convolution_step(history, x[:, 0], weight)


@sample(x=(2, 64), weight=(64, 4), history=(2, 64, 4), state=(2, 2, 16, 16), gates=(4, 2))
def one_token_of_the_delta_rule(
    x: Tensor, weight: Tensor, history: Tensor, state: Tensor, gates: Tensor
) -> Any:
    heads = ops.convolution_step(history, x, weight).view(2, 4, 16)
    given = heads[:, :1], heads[:, 1:2], heads[:, 2:], gates[:2], gates[2:], gates[0], gates[3]
    return ops.linear_attention_step(state, *given, normalise=True, sigmoid_beta=True)
