import pytest
import torch
import torch.nn.functional as F

from support.tensors import BF16, F32

FP8 = torch.float8_e4m3fn
N, K = 256, 384


def stored(t, dtype=FP8, shape=(N, K)):
    return t.randn(*shape, scale=30).clamp(-127, 127).to(dtype)


def scales(t, *shape, dtype=F32):
    return t.randn(*shape, scale=0.5).exp().div(600).to(dtype)


def repeated(s, rows=128, columns=128):
    return s.repeat_interleave(rows, 0).repeat_interleave(columns, 1)


def in_blocks(w, s):
    return (w.float().view(2, 128, 3, 128) * s[:, None, :, None]).view(N, K)


def expanded(s):
    return s[:, None, :, None].expand(-1, 128, -1, 128).reshape(N, K)


# The weight's dtype, the scales' shape, and the layer.
SPELLINGS = {
    "tensor": (FP8, (), lambda x, w, s: F.linear(x, w.to(x.dtype) * s)),
    "rows": (FP8, (N, 1), lambda x, w, s: F.linear(x, (w.float() * s).to(x.dtype))),
    "cast scales": (FP8, (N,), lambda x, w, s: x @ (s.to(x.dtype)[:, None] * w.to(x.dtype)).T),
    "promoted": (torch.int8, (N, 1), lambda x, w, s: F.linear(x, (w * s).to(x.dtype))),
    "groups": (
        torch.int8,
        (N, 12, 1),
        lambda x, w, s: F.linear(x, (w.view(N, -1, 32).float() * s).flatten(1).to(x.dtype)),
    ),
    "blocks": (FP8, (2, 3), lambda x, w, s: F.linear(x, in_blocks(w, s).to(x.dtype))),
    "repeated": (FP8, (2, 3), lambda x, w, s: F.linear(x, (w.float() * repeated(s)).to(x.dtype))),
    "expanded": (FP8, (2, 3), lambda x, w, s: F.linear(x, (w.float() * expanded(s)).to(x.dtype))),
    "ragged": (
        FP8,
        (2, 3),
        lambda x, w, s: x[..., :300] @ (w[:200, :300].float() * repeated(s)[:200, :300]).to(x).T,
    ),
    "columns": (FP8, (N,), lambda x, w, s: x @ (w.t().float() * s).to(x.dtype)),
    "after": (torch.int8, (N,), lambda x, w, s: F.linear(x, w.to(x.dtype)) * s.to(x.dtype)),
    "after, wide": (FP8, (N,), lambda x, w, s: (F.linear(x, w.to(x.dtype)) * s).to(x.dtype)),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(t, name):
    dtype, shape, layer = SPELLINGS[name]
    t.run(layer, t.randn(2, 3, K, dtype=BF16), stored(t, dtype), scales(t, *shape))
    assert (t.ops, t.others, t.missed) == (["scaled_linear"], [], [])
    assert t.fused == {"linear": 1, "dequantise": 1}


def layer(x, w, s, bias=None):
    return F.linear(x, w.to(x.dtype) * s, bias)


def test_bias_activation_and_residual_with_gradients(t):
    def model(x, w, s, bias, residual):
        return F.gelu(F.linear(x, w.to(x.dtype)) * s + bias) + residual

    x, bias, residual = t.randn(3, K, grad=True), t.randn(N, grad=True), t.randn(3, N)
    t.run(model, x, stored(t), scales(t, N).requires_grad_(), bias, residual)
    assert (t.ops, t.others) == (["scaled_linear"], ["gelu", "add"])  # These become an epilogue.
    t.run(model, x.detach(), stored(t), scales(t, N), bias.detach(), residual)
    assert (t.ops, t.others) == (["scaled_linear"], [])


def test_a_gated_pair_with_dynamic_shapes(t):
    def model(x, gate, up, s, bias):
        return F.silu(layer(x, gate, s[0], bias)) * layer(x, up, s[1])

    t.run(model, t.randn(3, K), stored(t), stored(t), scales(t, 2, N, 1), t.randn(N), dynamic=True)
    assert (t.ops, t.others, t.fused["gated_mlp"]) == (["scaled_linear"], [], 1)


@pytest.mark.parametrize(("rows", "step", "fuses"), [(128, 1, True), (1, 2, True), (128, 2, False)])
def test_a_packed_gated_pair(t, rows, step, fuses):
    def model(x, w, s):
        y = layer(x, w, repeated(s, rows))
        gate, up = y.chunk(2, -1) if step == 1 else (y[:, ::2], y[:, 1::2])
        return F.silu(gate) * up

    t.run(model, t.randn(3, K), stored(t), scales(t, N // rows, 3))
    assert t.ops == ["scaled_linear"] and ("gated_mlp" in t.fused) == fuses
    assert t.missed == [] if fuses else "share a block" in t.missed[0]


def test_a_weight_that_is_also_returned(t):
    def model(x, w, s):
        weight = w.float() * s
        return F.linear(x, weight), weight

    t.run(model, t.randn(3, K), stored(t), scales(t, N, 1))
    assert t.ops == ["scaled_linear"]


MISSES = {
    "no power of two": (FP8, (N, 8), lambda x, w, s: layer(x, w, repeated(s, 1, 48))),
    "not float8_e4m3fn or integers": (torch.float8_e5m2, (N, 1), layer),
    "do not stand for blocks": (
        FP8,
        (N, 1, 32),
        lambda x, w, s: F.linear(x, (w.view(N, -1, 32).float() * s).flatten(1)).relu(),
    ),
    "passes through float16": (FP8, (N, 1), lambda x, w, s: layer(x, w, s.half().float())),
    "passes through bfloat16": (
        FP8,
        (N, 1),
        lambda x, w, s: F.linear(x, (w.float() * s).bfloat16().float()),
    ),
}


@pytest.mark.parametrize("reason", MISSES)
def test_near_misses(t, reason):
    dtype, shape, model = MISSES[reason]
    t.run(model, t.randn(3, K), stored(t, dtype), scales(t, *shape))
    assert t.ops == ["linear"] and [reason in miss for miss in t.missed] == [True]


def test_a_scale_that_also_multiplies_the_bias_stays(t):
    def model(x, w, s, bias):
        return F.linear(x, w.float(), bias) * s

    t.run(model, t.randn(3, K), stored(t), scales(t, N), t.randn(N))
    assert t.ops == ["linear"]


def test_a_write_to_the_weight_after_decoding_is_respected(t):
    def model(x, w, s):
        weight = w * s
        w.add_(1)
        return F.linear(x, weight)

    t.run(model, t.randn(3, K), stored(t, torch.int8), scales(t, N, 1))
    assert t.ops == ["linear"]


def test_a_cpu_decodes_fp8_for_its_own_kernel(recorded):
    x, w, s = torch.randn(1, K), torch.randn(N, K).to(FP8), torch.rand(N, 1)
    got = torch.compile(layer, backend="fusedk", options={"remainder": "aten"})(x, w, s)
    torch.testing.assert_close(got, layer(x, w, s), atol=1e-4, rtol=1e-4)
    assert [step.op.name for launch in recorded for step in launch.steps] == ["linear"]


E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]


def stacked(table, blocks, exponents):
    nibbles = torch.stack((blocks & 15, blocks >> 4), -1).flatten(-2)
    return table[nibbles.long()] * torch.exp2(exponents[..., None] - 127.0)


def assigned(table, blocks, exponents):
    numbers = table.new_empty(N, K // 32, 32)
    numbers[..., 0::2] = table[(blocks & 0x0F).int()]
    numbers[..., 1::2] = table[(blocks >> 4).int()]
    return torch.ldexp(numbers, (exponents.int() - 127).unsqueeze(-1)).to(table.dtype)


def in_rows(table, blocks, exponents):
    words = blocks.flatten(1).long()
    numbers = torch.stack((table[words & 15], table[(words >> 4) & 15]), 2).flatten(1)
    return numbers * (2 ** (exponents.float() - 127)).repeat_interleave(32, 1)


def swapped(table, blocks, exponents):
    nibbles = torch.stack((blocks >> 4, blocks & 15), -1).flatten(-2)
    return table[nibbles.long()] * torch.exp2(exponents[..., None] - 127.0)


def wrapping(table, blocks, exponents):
    nibbles = torch.stack((blocks & 15, blocks >> 4), -1).flatten(-2)
    return table[nibbles.long()] * torch.exp2((exponents[..., None] - 127).float())


def run_mxfp4(t, decode, numbers=E2M1, least_exponent=120):
    def model(x, blocks, exponents):
        table = torch.tensor(numbers, dtype=x.dtype, device=x.device)
        return F.linear(x, decode(table, blocks, exponents).reshape(N, K).to(x.dtype)).relu()

    blocks, exponents = t.ints(256, N, K // 32, 16), least_exponent + t.ints(4, N, K // 32)
    t.run(model, t.randn(3, K, dtype=BF16), blocks.byte(), exponents.byte())


@pytest.mark.parametrize("decode", [stacked, assigned, in_rows])
def test_mxfp4(t, decode):
    run_mxfp4(t, decode)
    assert (t.ops, t.others, t.fused["dequantise"]) == (["scaled_linear"], [], 1)


@pytest.mark.parametrize("decode", [swapped, wrapping])
def test_other_decodings_of_nibbles_stay(t, decode):
    run_mxfp4(t, decode, least_exponent=127)
    assert t.ops == ["linear"]


def test_another_table_is_a_near_miss(t):
    run_mxfp4(t, stacked, list(range(-8, 8)))
    assert t.ops == ["linear"] and "16 numbers of MXFP4" in t.missed[0]
