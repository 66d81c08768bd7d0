"""Top-k routing with a bias and a limit on groups of experts, as in DeepSeek's routers."""

import math
from collections.abc import Mapping
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.checks import expect, expect_dtype, expect_rows, expect_tensor
from fusedk.lowering.ops.definition import op
from fusedk.lowering.ops.routing import highest

MOST_GROUP_TERMS = 16


def _layout(shares: Tensor, k: int, bias: Tensor | None, **given: Any) -> tuple[Tensor, Tensor]:
    expect_rows("shares", shares)
    experts, groups, terms = shares.shape[-1], given["groups"], given["group_terms"]
    expect(0 < k <= experts, f"k is {k}, expected 1 to {experts}, the experts")
    expect_tensor("bias", bias, [experts])
    expect(groups > 0 and experts % groups == 0, f"{groups} groups do not divide {experts} experts")
    kept = given["kept_groups"]
    expect(0 < kept <= groups, f"kept_groups is {kept}, expected 1 to {groups}")
    most = min(experts // groups, MOST_GROUP_TERMS)
    expect(0 < terms <= most, f"group_terms is {terms}, expected 1 to {most}")
    expect_dtype("dtype", given["dtype"] or shares.dtype)
    shape = (*shares.shape[:-1], k)
    ids = shares.new_empty(shape, dtype=torch.int64)
    return shares.new_empty(shape, dtype=given["dtype"]), ids


def score_dtype(shares: Tensor, bias: Tensor | None) -> torch.dtype:
    """The dtype that scores are rounded to before they are compared."""
    return shares.dtype if bias is None else torch.promote_types(shares.dtype, bias.dtype)


def choice_numbers(arguments: Mapping[str, Any]) -> dict[str, float]:
    """The real numbers among the op's arguments, as its kernels take them."""
    given = {name: arguments[name] for name in ("excluded_score", "eps", "least_sum", "scale")}
    return {name: -math.inf if x is None else float(x) for name, x in given.items()}


@op(_layout)
def choose_experts(
    shares: Tensor,
    k: int,
    bias: Tensor | None = None,
    groups: int = 1,
    kept_groups: int = 1,
    group_terms: int = 1,
    excluded_score: float | None = None,
    normalise: bool = False,
    eps: float = 0.0,
    least_sum: float | None = None,
    scale: float = 1.0,
    dtype: torch.dtype | None = None,
    stable: bool = True,
) -> tuple[Tensor, Tensor]:
    """The weights and the ids of each row's `k` highest scores, which are `shares + bias`.

    A group's score is the sum of its `group_terms` highest. An expert outside the `kept_groups`
    best groups scores `excluded_score`, or -inf. The weights are the chosen shares times `scale`,
    and with `normalise` are first divided by `max(their sum + eps, least_sum)`.
    """
    scores = shares.detach() if bias is None else shares.detach() + bias.detach()
    if kept_groups < groups:
        grouped = torch.unflatten(scores, -1, (groups, -1))
        # Summing in a fixed order makes the choice the same on every device.
        terms = grouped.topk(group_terms).values.float().unbind(-1)
        _, best = highest(reduce(torch.add, terms).to(scores.dtype), kept_groups, stable)
        is_kept = (best[..., None] == torch.arange(groups, device=best.device)).any(-2)
        excluded = -math.inf if excluded_score is None else excluded_score
        scores = grouped.where(is_kept[..., None], excluded).flatten(-2)
    _, ids = highest(scores, k, stable)
    weights = shares.gather(-1, ids).float()
    if normalise:
        total = weights.sum(-1, keepdim=True) + eps
        weights = weights / (total if least_sum is None else total.clamp(min=least_sum))
    return (weights * scale).to(dtype or shares.dtype), ids
