"""Suites of single_kernels.py for the indexer of sparse attention, and for the pre-norm product."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import product

import torch
from timing import Case, compiled
from torch import Tensor

from fusedk import ops

HEADS, WIDTH = 64, 128
FP8 = torch.float8_e4m3fn


def _random(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, device="cuda").to(dtype)


def _written_out(
    dtype: torch.dtype, q: Tensor, k: Tensor, scales: Tensor, weights: Tensor, ends: Tensor | None
) -> Tensor:
    scores = torch.einsum("shd,td->sht", q.to(dtype), k.to(dtype))
    logits = (scores.relu() * weights[..., None]).sum(1) * scales
    if ends is None:
        return logits
    return logits.masked_fill(torch.arange(len(k), device=k.device) >= ends[:, None], -math.inf)


def indexer() -> Iterator[Case]:
    """Both compile the same function. It multiplies in bfloat16, the form that suits Inductor."""
    shapes = [(4096, 4096, True), (2048, 16384, True), (2048, 8192, False)]
    for dtype, (queries, keys, causal) in product((FP8, torch.bfloat16), shapes):
        ends = torch.arange(keys - queries + 1, keys + 1, dtype=torch.int32, device="cuda")
        operands = _random(queries, HEADS, WIDTH, dtype=dtype), _random(keys, WIDTH, dtype=dtype)
        inputs = *operands, _random(keys).abs(), _random(queries, HEADS), ends if causal else None
        runs = {
            name: compiled(_written_out, torch.bfloat16, *inputs, backend=name)
            for name in ("fusedk", "inductor")
        }
        pairs = int(ends.sum()) if causal else queries * keys
        name = f"{queries} x {keys}, {dtype}{', causal' * causal}".replace("torch.", "")
        yield Case(name, 2 * pairs * HEADS * WIDTH, runs)


def paged() -> Iterator[Case]:
    """Work is the keys and scales read. The peer is Inductor on the op's reference."""
    for batch, queries, context in [(64, 1, 32768), (64, 2, 32768), (128, 1, 8192), (1, 1, 131072)]:
        pages = batch * context // 64
        parts = _random(pages, 64 * WIDTH, dtype=FP8), _random(pages, 64).abs()
        cache = torch.cat([x.view(torch.uint8) for x in parts], 1).view(pages, 64, 1, -1)
        table = torch.randperm(pages, dtype=torch.int32, device="cuda").view(batch, -1)
        lengths = torch.randint(context // 2, context, [batch], dtype=torch.int32, device="cuda")
        query = _random(batch, queries, HEADS, WIDTH, dtype=FP8)
        inputs = query, cache, _random(batch * queries, HEADS), lengths, table, context
        schedule = ops.indexer_schedule(lengths, ops.get_num_sms())
        runs = {
            "fusedk": partial(ops.paged_indexer_logits, *inputs, schedule, clean=False),
            "inductor": compiled(ops.paged_indexer_logits.reference, *inputs),
        }
        yield Case(f"{batch} x {queries} x {context}", int(lengths.sum()) * (WIDTH + 4), runs)


def prenorm() -> Iterator[Case]:
    """Work is the bytes of the operands. The third contender only reads `a`."""

    def written_out(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        return a.float() @ b.T, a.float().square().sum(-1)

    for m, k in [(8192, 28672), (4096, 28672), (4096, 16384), (8192, 7168), (16, 28672)]:
        a, b = _random(m, k, dtype=torch.bfloat16), _random(24, k)
        runs = {name: compiled(written_out, a, b, backend=name) for name in ("fusedk", "inductor")}
        contenders = {**runs, "read": a.view(torch.float32).sum}
        yield Case(f"{m} x 24 x {k}", a.nbytes + b.nbytes, contenders)
