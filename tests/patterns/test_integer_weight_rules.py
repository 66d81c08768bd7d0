import pytest
import torch
import torch.nn.functional as F

from support.tables import each
from support.tensors import BF16, F32

N, K, GROUP = 48, 128, 32


def operands(t, stored, dtype=BF16):
    """Rows, a weight of this dtype and width, scales and zeros."""
    kind, width = stored
    weight = (t.ints(2**32, N, width) - 2**31).to(kind)
    scales = t.randn(N, K // GROUP, 1, scale=0.3).exp().div(300).to(dtype)
    return t.randn(2, 3, K, dtype=dtype), weight, scales, t.ints(16, N, K // GROUP, 1).byte()


def grouped(x):
    return x.reshape(N, -1, GROUP)


def low_first(w):
    return grouped(torch.stack((w & 15, w >> 4), -1))


def shifted(w, bits):
    shifts = torch.arange(0, 8 * w.itemsize, bits, device=w.device)
    return grouped((w.unsqueeze(-1) >> shifts) & (2**bits - 1))


def assigned(w, dtype):
    numbers = torch.empty(N, K, dtype=dtype, device=w.device)
    numbers[:, 0::2], numbers[:, 1::2] = (w >> 4) & 15, w & 15
    return grouped(numbers)


def layer_of(dequantise):
    return lambda x, *weight: F.linear(x, dequantise(*weight).reshape(N, K).to(x.dtype))


BYTES, NIBBLES = (torch.uint8, K), (torch.uint8, K // 2)


@each(
    int8_less_zeros=((torch.int8, K), lambda w, s, z: (grouped(w).float() - z.float()) * s),
    bytes_in_int16=(BYTES, lambda w, s, z: (grouped(w).short() - z.short()) * s),
    one_zero=(BYTES, lambda w, s, z: (grouped(w).to(s.dtype) - z[0, 0, 0]) * s),
    bytes_in_words=((torch.int32, K // 4), lambda w, s, z: (shifted(w, 8) - 128).to(s.dtype) * s),
    nibbles=(NIBBLES, lambda w, s, z: (low_first(w).to(s.dtype) - z) * s),
    nibbles_in_int8=(NIBBLES, lambda w, s, z: (low_first(w).to(torch.int8) - 8) * s),
    nibbles_in_words=((torch.int32, K // 8), lambda w, s, z: s * (shifted(w, 4) - z.int())),
    high_first=(NIBBLES, lambda w, s, z: (assigned(w, s.dtype) - 8) * s),
    offsets=(NIBBLES, lambda w, s, z: (shifted(w, 4).float() - 8) * s + s.flip(0)),
)
def test_spellings(t, row):
    stored, dequantise = row
    t.run(layer_of(dequantise), *operands(t, stored))
    assert (t.ops, t.fused, t.missed) == (["scaled_linear"], {"linear": 1, "dequantise": 1}, [])
    assert set(t.others) <= {"flip"}


@each(
    less_zeros=(NIBBLES, lambda w, s, z: (low_first(w) - z) * s),
    less_a_constant=(BYTES, lambda w, s, z: (grouped(w) - 128) * s),
    truncated=((torch.int32, K // 4), lambda w, s, z: shifted(w, 8).to(torch.int8) * s),
)
def test_steps_that_wrap_around_stay(t, row):
    stored, dequantise = row
    t.run(layer_of(dequantise), *operands(t, stored))
    assert t.others and t.arguments[0]["weight"].shape == (N, K)


@each(
    fraction=("no whole number", NIBBLES, lambda w, s, z: (low_first(w).float() - 7.5) * s),
    other_blocks=("different blocks", BYTES, lambda w, s, z: (grouped(w).float() - z[:, :1]) * s),
)
def test_near_misses(t, row):
    reason, stored, dequantise = row
    t.run(layer_of(dequantise), *operands(t, stored))
    assert t.ops == ["linear"] and [reason in miss for miss in t.missed] == [True]


def test_shifts_in_another_order_stay(t):
    def dequantise(w, s, z):
        shifts = torch.tensor([0, 16, 4, 20, 8, 24, 12, 28], device=w.device)
        return grouped((w[..., None] >> shifts) & 15) * s

    t.run(layer_of(dequantise), *operands(t, (torch.int32, K // 8)))
    assert t.ops == ["linear"]


@pytest.mark.inductor
def test_a_packed_gated_pair_with_few_rows_and_many(t, recorded):
    layer = layer_of(lambda w, s, z: (low_first(w).float() - z) * s)

    def model(*given):
        gate, up = layer(*given).chunk(2, -1)
        return F.silu(gate) * up

    x, *weight = operands(t, NIBBLES, F32)
    for rows in (x[0], x[1], x.repeat(1, 9, 1)[0]):
        t.run(model, rows, *weight)
    assert (t.ops, t.fused["gated_mlp"]) == (["scaled_linear"], 1)
    assert [step.op.name for step in recorded[0].steps] == ["scaled_linear"]


@pytest.mark.parametrize("casts_all", [False, True])
def test_experts_in_int8(t, casts_all):
    def layer(equation, x, ids, weight, scales):
        picked = weight.to(x.dtype)[ids] if casts_all else weight[ids].to(x.dtype)
        return torch.einsum(equation, x, picked) * scales[ids].to(x.dtype)

    def model(x, ids, weights, tables, scales):
        gate, up = (layer("nc,nkhc->nkh", x, ids, tables[i], scales[i]) for i in (0, 1))
        y = layer("nkh,nkch->nkc", F.silu(gate) * up, ids, tables[2], scales[2])
        return torch.bmm(weights[:, None], y)

    tables, scales = (t.ints(256, 3, 4, 32, 32) - 128).to(torch.int8), t.randn(3, 4, 32) / 400
    t.run(model, t.randn(5, 32, grad=True), t.ints(4, 5, 2), t.randn(5, 2), tables, scales)
    assert (t.ops, t.others, t.fused["dequantise"]) == (["experts"], [], 3)
