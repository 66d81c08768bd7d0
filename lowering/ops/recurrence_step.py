"""One token of linear attention, on a state that is updated in place."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedk.lowering.checks import expect, expect_tensor, expect_writable
from fusedk.lowering.ops.definition import op
from fusedk.lowering.ops.recurrence import for_each_head, linear_attention


def _layout(state: Tensor, gate: Tensor, beta: Tensor | None, **given: Any) -> Tensor:
    expect_tensor("value", given["value"], ["batch", "heads", "width"])
    expect_tensor("beta", beta, given["value"].shape[:2])
    for name in ("log_rate", "gate_bias", "skip"):
        expect_tensor(name, given[name], given["value"].shape[1:2])
    has_time = given["log_rate"] is not None
    expect(gate.ndim == 2 or not has_time, "a gate with channels takes no log_rate")
    expect(has_time or beta is not None, "without log_rate, beta is needed")
    expect_writable("state", state)
    heads = [given[name][:, None] for name in ("query", "key", "value")]
    gates = gate[:, None], heads[2][..., 0]
    output, _ = linear_attention.layout(
        linear_attention.bind(*heads, *gates, state, dtype=given["dtype"])
    )
    return output.new_empty(given["value"].shape)  # type: ignore[no-any-return]


@op(_layout, writes=["state"])
def linear_attention_step(
    state: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    gate: Tensor,
    beta: Tensor | None = None,
    log_rate: Tensor | None = None,
    gate_bias: Tensor | None = None,
    skip: Tensor | None = None,
    scale: float | None = None,
    normalise: bool = False,
    delta: bool = True,
    sigmoid_beta: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`linear_attention` of one token, plus `skip * value`.

    `gate` is the decay's logarithm. With `log_rate` that is `-exp(log_rate) * time` instead, where
    `time = softplus(gate + gate_bias)`; and `beta` defaults to `time`.
    """
    q, k = (for_each_head(x[:, None], value.shape[1], normalise)[:, 0] for x in (query, key))
    log_decay = time = gate.float()
    if log_rate is not None:
        time = F.softplus(time if gate_bias is None else time + gate_bias.float())
        log_decay = -log_rate.float().exp() * time
    beta = time if beta is None else beta.float().sigmoid() if sigmoid_beta else beta.float()
    decayed = (
        state.float() * (log_decay if gate.ndim == 3 else log_decay[..., None]).exp()[..., None]
    )
    written = value.float() - (decayed * k[..., None]).sum(2) if delta else value.float()
    updated = decayed + k[..., None] * (written * beta[..., None])[:, :, None]
    output = (updated * q[..., None]).sum(2) * (query.shape[2] ** -0.5 if scale is None else scale)
    if skip is not None:
        output = output + skip.float()[:, None] * value.float()
    state.copy_(updated)
    return output.to(dtype or value.dtype)
