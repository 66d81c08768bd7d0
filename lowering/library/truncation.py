"""Top-k and top-p: the scores that sampling may not choose become -inf. Neither sorts."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedk.lowering.checks import expect, expect_tensor
from fusedk.lowering.codegen.source import Constant
from fusedk.lowering.kernels.copies import dense
from fusedk.lowering.kernels.layouts import power_of_two_above
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.table import Kernel, enter
from fusedk.lowering.ops.definition import op
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.shapes import ceil_div

_DIGIT_BITS, _KEY_BITS = 10, 30  # A float32 from 0 to 1 is ordered as its 30 low bits are.
_BUCKETS = 1 << _DIGIT_BITS
_UNIT_MASS = 2.0**40  # Masses are integers, whose sums do not depend on the order of atomics.
_MOST_CLASSES = 2**22  # The kernel tells equal scores apart by two digits of their indices.


def _top_layout(scores: Tensor, count: int) -> Tensor:
    expect_tensor("scores", scores, ["rows", "classes"], [torch.float32])
    expect(0 < count <= scores.shape[1], f"count is {count}, expected 1 to {scores.shape[1]}")
    return scores.new_empty(scores.shape)


@op(_top_layout)
def keep_top(scores: Tensor, count: int) -> Tensor:
    """Top-k: keep each row's `count` highest scores and any ties. A row with a NaN stays whole."""
    least = scores.topk(count, sorted=False).values.amin(-1, keepdim=True)
    return scores.masked_fill(scores < least, -math.inf)


def _nucleus_layout(scores: Tensor, share: Tensor) -> Tensor:
    expect_tensor("share", share, [], [torch.float32])
    return _top_layout(scores, 1)


@op(_nucleus_layout)
def keep_nucleus(scores: Tensor, share: Tensor) -> Tensor:
    """Top-p: drop each row's least likely tokens, up to a total probability of `1 - share`.

    Of equal scores, the first are dropped first. A row that has no softmax stays whole.
    """
    peaks = scores.amax(-1, keepdim=True)
    weights = (scores - peaks).exp().to(torch.float32).nan_to_num(1.0)
    keys, masses = weights.view(torch.int32), (weights * _UNIT_MASS).long()
    total = masses.sum(-1, keepdim=True)
    budget = (total * (1 - share)).long().minimum(total - 1)  # One token always stays.
    least, below = _least_kept(keys, masses, budget)
    ties = keys == least
    is_spare = ties & (below + _running_counts(ties) * masses <= budget)
    return scores.masked_fill(((keys < least) | is_spare) & peaks.isfinite(), -math.inf)


def _running_counts(flags: Tensor) -> Tensor:
    """`cumsum`, in blocks. On a GPU, Inductor fails to fuse one long scan with its neighbours."""
    size = flags.shape[1]
    blocks = F.pad(flags, (0, -size % _BUCKETS)).unflatten(1, (-1, _BUCKETS))
    totals = blocks.sum(-1, keepdim=True)
    counts: Tensor = blocks.cumsum(-1) + totals.cumsum(1) - totals
    return counts.flatten(1)[:, :size]


def _least_kept(keys: Tensor, masses: Tensor, budget: Tensor) -> tuple[Tensor, Tensor]:
    """Radix-select the key at which the ascending sum passes the budget, and the sum below it."""
    # Tokens that are out of the running spread their zeros, so no atomics queue at one bucket.
    anywhere = torch.arange(keys.shape[-1], device=keys.device) % _BUCKETS
    prefix, below = torch.zeros_like(budget), torch.zeros_like(budget)
    for shift in range(_KEY_BITS - _DIGIT_BITS, -1, -_DIGIT_BITS):
        running = (keys >> (shift + _DIGIT_BITS) == prefix) & (masses > 0)
        digits = torch.where(running, (keys >> shift) & (_BUCKETS - 1), anywhere)
        buckets = masses.new_zeros(keys.shape[0], _BUCKETS).scatter_add(1, digits, masses * running)
        dropped = below + buckets.cumsum(-1) <= budget
        prefix = prefix * _BUCKETS + dropped.sum(-1, keepdim=True)
        below = below + (buckets * dropped).sum(-1, keepdim=True)
    return prefix, below


def _plan(step: Step, device: Device) -> list[Launch]:
    launches: list[Launch] = []
    scores = step["scores"]
    rows, classes = scores.shape
    supported(classes <= _MOST_CLASSES, "there are too many classes")
    if not scores.is_contiguous() or scores.storage_offset() % 4:
        scores = dense(scores, launches)
    threads = min(max(power_of_two_above(ceil_div(classes, 16)), 64), 1024)
    constants: dict[str, Constant] = {
        "T": scores.dtype,
        "VECTOR": 4,
        "THREADS": threads,
        "BY_PROBABILITY": step.op is keep_nucleus,
    }
    params = {
        "scores": scores,
        "kept": step.result,
        "share": step.arguments.get("share"),
        "classes": classes,
        "count": step.arguments.get("count", 0),
    }
    launch = Launch("portable/keep_likeliest", constants, params, rows, threads)
    return [*launches, launch] if rows else []


enter([keep_top, keep_nucleus], Kernel(_plan, anchors=True))
