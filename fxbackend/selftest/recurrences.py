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
