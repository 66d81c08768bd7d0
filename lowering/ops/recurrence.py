"""Linear attention: the gated delta rule, Kimi's gate for each channel, and Mamba-2's scan."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedk.lowering.checks import INDICES, expect, expect_dtype, expect_tensor
from fusedk.lowering.ops.definition import op
from fusedk.lowering.ops.indices import segment_ids
from fusedk.lowering.ops.state_scan import scan_states
from fusedk.lowering.shapes import ceil_div
from fusedk.lowering.torch_internals import assert_on_device

NORM_EPS = 1e-6
# A decay for each channel takes a tensor of chunk x chunk x channels.
_CHUNK, _CHUNK_BY_CHANNEL = 64, 16
_LOWEST_LOG = -128.0  # Its exponential is 0 in float32.


def _layout(query: Tensor, key: Tensor, value: Tensor, **given: Any) -> tuple[Tensor, Tensor]:
    expect_tensor("query", query, ["batch", "tokens", "heads", "width"])
    expect_tensor("key", key, query.shape, [query.dtype])
    batch, tokens, key_heads, key_width = query.shape
    expect(key_width > 0, "query has no channels")
    expect_tensor("value", value, [batch, tokens, "heads", "width"], [query.dtype])
    heads, width = value.shape[2:]
    divides = key_heads > 0 and heads % key_heads == 0
    expect(divides, f"key has {key_heads} heads, which does not divide the {heads} of value")
    channels = [key_width] if given["log_decay"].ndim == 4 else []
    expect_tensor("log_decay", given["log_decay"], [batch, tokens, heads, *channels])
    expect_tensor("beta", given["beta"], [batch, tokens, heads])
    sequences = batch
    if (boundaries := given["boundaries"]) is not None:
        expect_tensor("boundaries", boundaries, ["sequences + 1"], INDICES)
        expect(batch == 1, f"with boundaries the batch must be 1, not {batch}")
        expect(boundaries.shape[0] > 1, "boundaries has no sequence")
        sequences = boundaries.shape[0] - 1
    shape = [sequences, heads, key_width, width]
    expect_tensor("state", given["state"], shape)
    expect_dtype("dtype", given["dtype"] or value.dtype)
    state = value.new_empty(shape, dtype=torch.float32)
    return value.new_empty(value.shape, dtype=given["dtype"]), state


@op(_layout)
def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    scale: float | None = None,
    normalise: bool = False,
    delta: bool = True,
    boundaries: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """The gated delta rule or Mamba-2. Returns each token's output and each sequence's last state.

    Each head has a float32 state `S`, which starts as `state` or as zeros. For each token:

        S = exp(log_decay) * S
        S = S + outer(key, beta * (value - key @ S))
        output = scale * query @ S

    On NVIDIA's GPUs, both passes run in chunks on tensor cores if the heads are bfloat16, their
    widths are multiples of 8, and keys are up to 128 wide. The state is then rounded for each GEMM.
    Other heads take one token at a time, and stock ops give their gradients.

    - `query`, `key`, `value`: `[batch, tokens, heads, width]`. Consecutive heads of `value` may
      share a head of the other two.
    - `log_decay`: at most 0. It is `[batch, tokens, heads]`, or has a last axis for the key's
      channels, as in Kimi Linear.
    - `beta`: `[batch, tokens, heads]`.
    - `state`: `[sequences, heads, key width, value width]`.
    - `scale`: by default `1 / sqrt(key width)`.
    - `normalise`: queries and keys are first divided by `sqrt(sum of squares + 1e-6)`.
    - `delta`: without it `key @ S` is left out, which gives Mamba-2.
    - `boundaries`: with a batch of one, where each packed sequence starts, and then the number of
      tokens. No state passes between sequences.
    - `dtype`: that of the output, by default that of `value`.
    """
    heads, tokens = value.shape[2], value.shape[1]
    q, k = (for_each_head(x, heads, normalise) for x in (query, key))
    q = q * (query.shape[3] ** -0.5 if scale is None else scale)
    size = _CHUNK if log_decay.ndim == 3 else _CHUNK_BY_CHANNEL
    logs = log_decay.float() if log_decay.ndim == 4 else log_decay.float()[..., None]
    operands = (q, k, value.float(), logs, beta.float()[..., None])
    sequences = value.shape[0] if boundaries is None else boundaries.shape[0] - 1
    first = (
        q.new_zeros(sequences, heads, q.shape[3], value.shape[3])
        if state is None
        else state.float()
    )
    if boundaries is None:
        padded = (
            F.pad(x, (0, 0, 0, 0, 0, ceil_div(tokens, size) * size - tokens)) for x in operands
        )
        output, states = _by_chunks(*(_in_chunks(x, size) for x in padded), first, delta)  # type: ignore[call-arg, arg-type]
        return output[:, :tokens].to(dtype or value.dtype), states[-1].clone()
    packing = _Packing.of(boundaries, tokens, size)
    chunks = (_in_chunks(packing.spread(x), size) for x in operands)
    output, states = _by_chunks(*chunks, first, delta, packing.last_chunks)  # type: ignore[call-arg, arg-type]
    return output[:, packing.places].to(dtype or value.dtype), states[packing.last_chunks, 0]


def for_each_head(x: Tensor, heads: int, normalise: bool) -> Tensor:
    """Queries or keys in float32, repeated for the heads that share them."""
    x = x.float()
    if normalise:
        x = x * torch.rsqrt(x.square().sum(-1, keepdim=True) + NORM_EPS)
    return x[:, :, :, None].expand(-1, -1, -1, heads // x.shape[2], -1).flatten(2, 3)


def _in_chunks(x: Tensor, size: int) -> Tensor:
    """Reshape to [chunk, batch, head, token, channel]. Zero padding does not change a state."""
    return torch.unflatten(x, 1, (x.shape[1] // size, size)).permute(1, 0, 3, 2, 4)


@dataclass(frozen=True)
class _Packing:
    """Packed sequences, each moved to the start of a chunk and followed by an empty chunk."""

    places: Tensor  # The row to which each token moves.
    last_chunks: Tensor  # The index of the empty chunk after each sequence.
    rows: int

    @staticmethod
    def of(boundaries: Tensor, tokens: int, size: int) -> "_Packing":
        boundaries = boundaries.long()
        lengths = boundaries.diff()
        covers = (boundaries[0] == 0) & (boundaries[-1] == tokens) & (lengths >= 0).all()
        assert_on_device(covers, "boundaries do not rise from 0 to the number of tokens")
        counts = ceil_div(lengths, size) + 1
        ends = counts.cumsum(0)
        shifts = (ends - counts) * size - boundaries[:-1]
        sequence = segment_ids(boundaries[1:], tokens)
        places = shifts[sequence] + torch.arange(tokens, device=ends.device)
        return _Packing(places, ends - 1, (tokens // size + 2 * lengths.shape[0]) * size)

    def spread(self, x: Tensor) -> Tensor:
        return x.new_zeros(1, self.rows, *x.shape[2:]).index_copy(1, self.places, x)


def _decays(logs: Tensor) -> tuple[Tensor, Tensor]:
    """The decay from the chunk's start to each token, and from each token to each later one."""
    logs = logs.clamp(min=_LOWEST_LOG)
    # Sums of sixteenths are exact, so one strong decay costs the others no precision.
    coarse = (logs.detach() * 16).round() / 16
    sums = coarse.cumsum(-2), (logs - coarse).cumsum(-2)
    spans = [x[..., :, None, :] - x[..., None, :, :] for x in sums]
    is_causal = logs.new_ones(logs.shape[-2], logs.shape[-2], dtype=torch.bool).tril()[..., None]
    return (sums[0] + sums[1]).exp(), (spans[0] + spans[1]).where(is_causal, -torch.inf).exp()


def _scores(rows: Tensor, key: Tensor, decays: Tensor) -> Tensor:
    if decays.shape[-1] == 1:
        return (rows @ key.mT * decays[..., 0]).tril()
    return (rows[..., :, None, :] * key[..., None, :, :] * decays).sum(-1).tril()


def _by_chunks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    logs: Tensor,
    beta: Tensor,
    first: Tensor,
    delta: bool,
    last_chunks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute the outputs and the states between chunks. Only the states are computed serially."""
    from_start, between = _decays(logs)
    late_keys = k * between[..., -1, :, :]
    writes, reads = beta * v, None
    if delta:
        # Each write is corrected by the chunk's earlier ones, which is a triangular system.
        both = torch.cat((writes, -beta * k * from_start), -1)
        system = beta * _scores(k, k, between)
        both = torch.linalg.solve_triangular(system, both, upper=False, unitriangular=True)
        writes, reads = both.split([v.shape[-1], k.shape[-1]], -1)
    addends, carries = late_keys.mT @ writes, None
    if last_chunks is not None:  # After each of these, the next sequence's state takes over.
        addends = addends.index_copy(0, last_chunks[:-1], first[1:, None])
        carries = q.new_ones(q.shape[0], 1, 1, 1, 1, dtype=torch.bool).index_fill(
            0, last_chunks, False
        )
        first = first[:1]
    factors = (late_keys, reads) if delta else (None, None)
    states = scan_states(first, from_start[..., -1, :, None], addends, *factors, carries)
    if reads is not None:
        writes = writes + reads @ states[:-1]
    output = (q * from_start) @ states[:-1] + _scores(q, k, between) @ writes
    return output.permute(1, 0, 3, 2, 4).flatten(1, 2), states
