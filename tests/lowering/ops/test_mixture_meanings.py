"""The references of a mixture's ops, beside loops that follow their definitions."""

import math

import pytest
import torch

from fusedk.lowering import ops
from fusedk.lowering.ops import mxfp4
from support.mixtures import clamped

GATE = {"gate": "interleaved", "activation": "gelu_sigmoid", "limit": 1.0, "up_offset": 1.0}


def test_routing_step_by_step_and_in_one_op(t):
    x, scores, up, down = t.randn(5, 8), t.randn(5, 4), t.randn(4, 12, 8), t.randn(4, 8, 6)
    wanted = x.clone()
    for token, row in enumerate(scores.tolist()):
        chosen = sorted(range(4), key=row.__getitem__)[-2:]
        total = sum(math.exp(row[e]) for e in chosen)
        for e in chosen:
            wanted[token] += math.exp(row[e]) / total * (down[e] @ clamped(up[e] @ x[token]))

    weights, ids = ops.top_k_routing(scores, 2)
    whole = ops.experts(x, ids, weights, up, down, **GATE, residual=x)
    offsets, rank = ops.routing_metadata(ids, 4)
    h = ops.expert_linear(ops.scatter_tokens(x, ids, offsets, rank), offsets, up, **GATE)
    ops.combine_experts(x, ops.expert_linear(h, offsets, down), weights, ids, offsets, rank)
    torch.testing.assert_close([whole, x], [wanted, wanted])


def test_assignments_are_numbered_in_token_order(t):
    offsets, rank = ops.routing_metadata(t.tensor([[3, 0], [0, 3], [1, 3]]), 5)
    assert (offsets.tolist(), rank.tolist()) == ([0, 2, 3, 3, 6, 6], [0, 0, 1, 1, 0, 2])


def test_mxfp4_has_the_even_number_in_the_low_half():
    blocks = torch.tensor([[0x21, 0xF8, 0x76] + [0] * 13], dtype=torch.uint8)
    numbers = mxfp4.dequantise(blocks, torch.tensor([129], dtype=torch.uint8), torch.float32)
    assert numbers[:6].tolist() == [2, 4, 0, -24, 16, 24]


def test_grouped_products_are_one_product_a_group(t):
    a, b, ends = t.randn(256, 8), t.randn(2, 6, 8), t.tensor([100, 130], torch.int32)
    by_ids, by_ends, by_counts = t.randns(3, 256, 6)
    ops.grouped_gemm(a, b, by_ids, t.tensor([0] * 128 + [1] * 2 + [-1] * 126, torch.int32))
    ops.prefix_grouped_gemm(a, b.mT, by_ends, ends, "nn")
    ops.masked_grouped_gemm(a.view(2, 128, 8), b, by_counts.view(2, 128, 6), ends % 128)
    for out in (by_ids, by_ends, by_counts):
        torch.testing.assert_close(
            [out[:100], out[128:130]], [a[:100] @ b[0].T, a[128:130] @ b[1].T]
        )

    sums = torch.ones(2, 8, 8, device=t.device)
    ops.k_grouped_gemm(a, a, sums, t.tensor([0, 128], torch.int32), sums)
    torch.testing.assert_close(sums, 1 + torch.stack([0 * sums[0], a[:128].T @ a[:128]]))


@pytest.mark.parametrize("stray", [-1, 3])
def test_an_id_out_of_range_raises_eagers_error(stray):
    """On the CPU. A failed check on a GPU ends the process's context, as it does in eager."""
    ids, x, weight = torch.tensor([[0], [stray]]), torch.ones(2, 4), torch.ones(3, 4, 4)
    for call in (
        lambda: ops.embedding(ids, weight[:, 0]),
        lambda: ops.routing_metadata(ids, 3),
        lambda: ops.experts(x, ids, x[:, :1], weight, weight),
    ):
        with pytest.raises(IndexError):
            call()
