"""Suites for single_kernels.py: linear attention beside fla, and attention to a latent cache."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from timing import Case, random
from torch import Tensor

from fusedk.lowering import ops

_TOKENS, _KEY_HEADS, _HEADS, _WIDTH = 8192, 16, 32, 128


def _ours(*operands: Tensor) -> Any:
    return ops.linear_attention(*operands, normalise=True)[0]


def _fla(*operands: Tensor) -> Any:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return chunk_gated_delta_rule(*operands, use_qk_l2norm_in_kernel=True)[0]


def _delta_rule(run: Callable[..., Any], learned: bool) -> Iterator[Case]:
    query, key, value = (random(1, _TOKENS, n, _WIDTH) for n in (_KEY_HEADS, _KEY_HEADS, _HEADS))
    gates = random(2, 1, _TOKENS, _HEADS)
    given = query, key, value, F.logsigmoid(gates[0].float()) / 16, gates[1].sigmoid()
    operands = [x.requires_grad_(learned) for x in given]
    contenders = {"fusedk": partial(run, _ours, operands), "fla": partial(run, _fla, operands)}
    yield Case(f"{_TOKENS} tokens, {_HEADS} heads", 1e6 * _TOKENS, contenders)


def forward() -> Iterator[Case]:
    return _delta_rule(lambda rule, operands: rule(*operands), learned=False)


def both_passes() -> Iterator[Case]:
    def run(rule: Callable[..., Tensor], operands: list[Tensor]) -> Any:
        return torch.autograd.grad(rule(*operands), operands, operands[2].detach())

    return _delta_rule(run, learned=True)


def latent() -> Iterator[Case]:
    """The time includes both sides' weights. The peer only reads the cache."""
    for batch, heads, keys in ((128, 16, 8192), (16, 16, 32768), (64, 128, 4096)):
        cache = random(batch, 1, keys, 576)
        queries = random(batch, heads, 1, 192).split([128, 64], -1)
        weights = random(2, heads, 128, 512) / 16
        given = *queries, *cache.split([512, 64], -1), *weights, 0.07
        contenders = {"fusedk": partial(ops.latent_attention, *given), "sum": cache.sum}
        yield Case(f"{batch} x {keys} keys, {heads} heads", cache.nbytes, contenders)
