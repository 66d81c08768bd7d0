"""Choosing experts for tokens, and moving the tokens to their experts and back."""

import torch
from torch import Tensor

from fusedk.lowering.checks import (
    INDICES,
    expect,
    expect_dtype,
    expect_rows,
    expect_tensor,
    expect_writable,
)
from fusedk.lowering.ops.definition import op
from fusedk.lowering.ops.indices import bounds_checked

# What becomes of an id outside the experts. Beyond what `wrap` brings back, it is an error.
OUT_OF_RANGE = ("error", "wrap", "skip")
MOST_EXPERTS = 1024  # The rules and the kernels take no more.


def in_range(ids: Tensor, count: int, out_of_range: str) -> Tensor:
    """The ids as int64. Those that are skipped become `count`."""
    if out_of_range == "skip":
        return ids.long().where(ids >= 0, count).clamp(max=count)
    return bounds_checked(ids, count, out_of_range == "wrap")


def highest(scores: Tensor, count: int, stable: bool) -> tuple[Tensor, Tensor]:
    """Each row's `count` highest scores and their places. If `stable`, the first of equals wins."""
    top, places = scores.sort(descending=True, stable=True) if stable else scores.topk(count)
    return top[..., :count], places[..., :count]


def _top_k_layout(
    scores: Tensor, k: int, dtype: torch.dtype | None, index_dtype: torch.dtype | None, **_: bool
) -> tuple[Tensor, Tensor]:
    expect_rows("scores", scores)
    expect(0 < k <= scores.shape[-1], f"k is {k}, expected 1 to {scores.shape[-1]}, the experts")
    expect_dtype("dtype", dtype or scores.dtype)
    expect_dtype("index_dtype", index_dtype or torch.int32, INDICES)
    shape = (*scores.shape[:-1], k)
    ids = scores.new_empty(shape, dtype=index_dtype or torch.int32)
    return scores.new_empty(shape, dtype=dtype), ids


@op(_top_k_layout)
def top_k_routing(
    scores: Tensor,
    k: int,
    normalise: bool = True,
    dtype: torch.dtype | None = None,
    index_dtype: torch.dtype | None = None,
    stable: bool = True,
) -> tuple[Tensor, Tensor]:
    """The weights and the ids of each row's `k` highest scores, from the highest down.

    NaN counts as the highest score.

    - `normalise`: the weights are the softmax of the `k` scores. Without it, they are those scores'
      entries in the softmax of the whole row.
    - `index_dtype`: that of the ids, by default int32.
    - `stable`: of equal scores, the first wins. Without it, any may.
    """
    top, ids = highest(scores, k, stable)
    weights = top.float().softmax(-1) if normalise else scores.float().softmax(-1).gather(-1, ids)
    return weights.to(dtype or scores.dtype), ids.to(index_dtype or torch.int32)


def _metadata_layout(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    expect_dtype("ids", ids.dtype, INDICES)
    expect(experts > 0, f"experts is {experts}, expected 1 or more")
    offsets, rank = (ids.new_empty(n, dtype=torch.int32) for n in (experts + 1, ids.numel()))
    return offsets, rank


def sort_by_expert(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sort the ids. Return each expert's first row, the sorting permutation and its inverse."""
    ordered, order = ids.flatten().sort(stable=True)
    offsets = torch.searchsorted(ordered, torch.arange(experts + 1, device=ids.device))
    rows = torch.empty_like(order).scatter(0, order, torch.arange(ids.numel(), device=ids.device))
    return offsets.int(), order, rows


@op(_metadata_layout)
def routing_metadata(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The `offsets` and the `rank` that sort tokens by expert: the first step of `experts`.

    Expert `e` has the rows from `offsets[e]` to `offsets[e + 1]`, and `rank` numbers each expert's
    assignments in token order. So the `j`th of token `t`'s `k` choices is in row
    `offsets[ids[t, j]] + rank[t * k + j]`.
    """
    ids = bounds_checked(ids, experts).flatten()
    offsets, _, rows = sort_by_expert(ids, experts)
    return offsets, (rows - offsets[ids]).int()


def _check_routes(tokens: Tensor, name: str, ids: Tensor, offsets: Tensor, rank: Tensor) -> None:
    expect_tensor(name, tokens, ["tokens", "channels"])
    expect_tensor("ids", ids, [tokens.shape[0], "k"], INDICES)
    expect_tensor("offsets", offsets, ["experts + 1"], [torch.int32])
    expect(offsets.shape[0] > 1, "offsets has no experts")
    expect_tensor("rank", rank, [ids.numel()], [torch.int32])


def _rows(ids: Tensor, offsets: Tensor, rank: Tensor) -> Tensor:
    first = offsets[bounds_checked(ids, offsets.shape[0] - 1)]
    return bounds_checked(first + rank.view(ids.shape), ids.numel())


def _scatter_layout(x: Tensor, ids: Tensor, offsets: Tensor, rank: Tensor) -> Tensor:
    _check_routes(x, "x", ids, offsets, rank)
    return x.new_empty(ids.numel(), x.shape[1])


@op(_scatter_layout)
def scatter_tokens(x: Tensor, ids: Tensor, offsets: Tensor, rank: Tensor) -> Tensor:
    """Copy each token into the row that `routing_metadata` gives it for each of its experts."""
    rows = _rows(ids, offsets, rank)
    return x.new_zeros(ids.numel(), x.shape[1]).index_put((rows,), x[:, None])


def _check_combine(
    y: Tensor, z: Tensor, weights: Tensor, ids: Tensor, offsets: Tensor, rank: Tensor
) -> None:
    _check_routes(y, "y", ids, offsets, rank)
    expect_tensor("z", z, [ids.numel(), y.shape[1]])
    expect_tensor("weights", weights, ids.shape)
    expect_writable("y", y)


def weighted_sum(z: Tensor, weights: Tensor) -> Tensor:
    """Sum each token's expert outputs times their weights, in float32."""
    return (z.float() * weights.float()[..., None]).sum(-2)


@op(_check_combine, writes=["y"])
def combine_experts(
    y: Tensor, z: Tensor, weights: Tensor, ids: Tensor, offsets: Tensor, rank: Tensor
) -> None:
    """Add to each token of `y`, in place, its experts' rows of `z` times their `weights`."""
    y.copy_(y + weighted_sum(z[_rows(ids, offsets, rank)], weights))
