"""Linear attention against its recurrence in float64."""

from itertools import pairwise

import torch

from support.accuracy import assert_accurate
from support.tensors import BF16, F16, F32, INF


def by_tokens(query, key, value, log_decay, beta, state=None, boundaries=None, **options):
    heads, (batch, tokens) = value.shape[2], value.shape[:2]
    q, k = (x.double().repeat_interleave(heads // x.shape[2], 2) for x in (query, key))
    if options.get("normalise"):
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    decay = (log_decay if log_decay.ndim == 4 else log_decay[..., None]).double().exp()
    spans = [(b, 0, tokens) for b in range(batch)]
    if boundaries is not None:
        spans = [(0, *span) for span in pairwise(boundaries.tolist())]
    output, states = value.double() * 0, []
    for sequence, (b, start, end) in enumerate(spans):
        s = (
            q.new_zeros(heads, k.shape[3], value.shape[3])
            if state is None
            else state[sequence].double()
        )
        for t in range(start, end):
            s = decay[b, t, :, :, None] * s
            known = torch.einsum("hk,hkv->hv", k[b, t], s) * options.get("delta", True)
            s = s + k[b, t, :, :, None] * (beta[b, t, :, None] * (value[b, t] - known))[:, None]
            output[b, t] = torch.einsum("hk,hkv->hv", q[b, t], s)
        states.append(s)
    return output * options.get("scale", k.shape[3] ** -0.5), torch.stack(states)


def operands(tokens, dtype=F32, by_channel=False, lengths=None, widths=(24, 40), **options):
    """Among the gates are some that forget all, and some that forget nothing."""
    batch, (key_width, width) = 2 if lengths is None else 1, widths
    query, key = (torch.randn(2, batch, 2, tokens, key_width) / key_width**0.5).transpose(2, 3)
    log_decay = -torch.rand(batch, tokens, 4, *[key_width] * by_channel) / 4
    log_decay[:, 3::29, 0], log_decay[:, 5::7, 1], log_decay[:, :, 2] = -INF, -3000.0, 0
    given = {"query": query, "key": key, "value": torch.randn(batch, tokens, 4, width)}
    given["beta"] = torch.rand(batch, tokens, 4)
    given = {name: x.to(dtype) for name, x in given.items()} | {"log_decay": log_decay}
    given["state"] = torch.randn(len(lengths or [0] * batch), 4, width, key_width).mT
    if lengths is not None:
        given["boundaries"] = torch.tensor([0, *lengths]).cumsum(0).int()
    return given | options


CASES = {
    "gated_delta_rule": lambda: operands(75, BF16, normalise=True),
    "by_channel": lambda: operands(37, by_channel=True, normalise=True, widths=(136, 7)),
    "mamba": lambda: operands(70, F16, delta=False, scale=1.0, state=None),
    "one_token": lambda: operands(1),
    "no_tokens": lambda: operands(0),
    "packed": lambda: operands(85, lengths=[64, 0, 1, 20]),
}


def assert_follows_the_recurrence(function, given):
    for got, exact in zip(function(**given), by_tokens(**given), strict=True):
        assert_accurate(got, exact, slack=2)
