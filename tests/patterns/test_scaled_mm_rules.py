"""Torch's fp8 products, and the quantising that models write before them."""

import pytest
import torch
import torch.nn.functional as F

import fusedk
from fusedk.lowering import ops
from fusedk.lowering.kernels import table
from support.accuracy import distance
from support.tensors import BF16, F32

FP8 = torch.float8_e4m3fn
M, N, K = 32, 256, 512


def numbers(t, *shape):
    return t.randn(*shape, scale=30).to(FP8)


def scales(t, *shape):
    return t.randn(*shape, scale=0.5).exp() / 100


def product(x, x_scales, w, s, **options):
    return torch._scaled_mm(x, w.t(), x_scales, s.t(), **{"out_dtype": BF16} | options)


def with_recipes(x, x_scales, w, s, bias):
    rows = F.ScalingType.RowWise
    return F.scaled_mm(x, w.t(), x_scales, rows, s.t(), rows, bias=bias)


def need_row_scales(t):
    if t.device == "cpu" and torch.__version__ < "2.13":
        pytest.skip("this torch takes no scales for each row on a CPU")


@pytest.fixture(params=["ours", "torch's"])
def kernel(request, monkeypatch):
    """A GPU would otherwise never take the way back to torch's product."""
    if request.param == "torch's":
        for op in (ops.scaled_linear, ops.scaled_expert_linear):
            monkeypatch.setitem(table._ENTRIES, op, [])


@pytest.mark.parametrize(
    ("layer", "x_shape", "w_shape"),
    [(product, (), ()), (product, (M, 1), (N, 1)), (with_recipes, (M, 1), (N, 1))],
)
def test_a_product_absorbs_what_follows(t, kernel, layer, x_shape, w_shape):
    def model(x, x_scales, w, s, bias, residual):
        return F.gelu(layer(x, x_scales, w, s, bias=bias).view(2, -1, N)) + residual

    if layer is with_recipes and torch.__version__ < "2.13":
        pytest.skip("this torch cannot trace F.scaled_mm")
    if x_shape:
        need_row_scales(t)
    operands = numbers(t, M, K), scales(t, *x_shape), numbers(t, N, K), scales(t, *w_shape)
    args = *operands, t.randn(N, dtype=BF16), t.randn(2, M // 2, N, dtype=BF16)
    got = t.call(model, *args)
    assert (t.ops, t.others, t.fused) == (["scaled_linear"], [], {"linear": 1})
    assert distance(got, model(*args)) < 2e-5


@pytest.mark.parametrize("rows", [1, 128])
def test_blocks(t, kernel, rows):
    def values(x, s, rows):
        return x.float() * s.repeat_interleave(rows, 0).repeat_interleave(128, 1)

    x, w = numbers(t, M, K), numbers(t, N, K)
    x_scales = scales(t, 4, M).t()
    s = scales(t, 4, N).t() if rows == 1 else scales(t, 2, 4)
    got = t.call(product, x, x_scales, w, s)
    assert t.ops == ["scaled_linear"]
    assert distance(got, values(x, x_scales, 1) @ values(w, s, rows).T) < 2e-5


@pytest.mark.parametrize("kernel", ["torch's"], indirect=True)
def test_without_our_kernel_it_is_torchs_own_product(t, kernel):
    def model(*args):
        return product(*args, use_fast_accum=True)

    args = numbers(t, M, K), scales(t), numbers(t, N, K), scales(t)
    assert torch.equal(t.call(model, *args), model(*args))
    assert t.arguments[0]["torch_summing"] == "fast"
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        t.call(model, *args)
    assert "aten::_scaled_mm" in {event.name for event in profile.events()}


def test_grouped(t, kernel):
    def model(x, x_scales, w, s, ends):
        return torch._scaled_grouped_mm(x, w.mT, x_scales, s, ends, out_dtype=BF16)

    x, x_scales, w, s = numbers(t, 48, K), scales(t, 48), numbers(t, 3, N, K), scales(t, 3, N)
    got = t.call(model, x, x_scales, w, s, t.tensor([16, 16, 48], torch.int32))
    assert t.ops == ["scaled_expert_linear"]
    weights = (w.float() * s[..., None])[[0] * 16 + [2] * 32]
    wanted = torch.einsum("mk,mnk->mn", x.float() * x_scales[:, None], weights)
    assert distance(got, wanted) < 2e-5


@pytest.mark.parametrize(
    ("reason", "dtype", "out"),
    [("not both float8_e4m3fn", torch.float8_e5m2, BF16), ("result is quantised", FP8, FP8)],
)
def test_other_products_are_near_misses(t, reason, dtype, out):
    def model(*args):
        return product(*args, out_dtype=out)

    t.run(model, numbers(t, M, K).to(dtype), scales(t), numbers(t, N, K), scales(t))
    assert t.ops == [] and reason in t.missed[0]


def by_rows(x):
    s = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-6) / 448
    return (x / s).clamp(-448, 448).to(FP8), s


def bounded_scale(x):
    x = x.float()
    s = (x.abs().max(dim=1)[0] / 448).clamp_min(1e-8)
    return (x * (1.0 / s[:, None])).to(FP8), s.view(-1, 1)


def by_multiplier(x):
    multiplier = 448 / torch.clamp(x.abs().amax(1, True).float(), min=1e-12)
    return (x.float() * multiplier).clamp(-448, 448).to(FP8), multiplier.reciprocal()


def by_blocks(x):
    blocks = x.view(len(x), -1, 128)
    peaks = blocks.abs().float().amax(dim=2).clamp(1e-4)
    return (blocks * (448.0 / peaks.unsqueeze(2))).to(FP8).view(x.shape), peaks / 448.0


def assert_quantised_alike(got, wanted):
    """Dividing by a scale and multiplying by its inverse may break a tie differently."""
    torch.testing.assert_close(got[1], wanted[1], rtol=1e-6, atol=0)
    steps = (got[0].view(torch.uint8).int() - wanted[0].view(torch.uint8).int()).abs()
    assert steps.max() <= 1 and steps.float().mean() < 0.02


@pytest.mark.parametrize("quantise", [by_rows, bounded_scale, by_multiplier, by_blocks])
def test_written_out_quantising(t, quantise):
    x = t.randn(M, K, dtype=BF16)
    x[3] = 0
    assert_quantised_alike(t.call(quantise, x), quantise(x))
    assert (t.ops, t.others, t.fused) == (["quantise_rows"], [], {"quantise": 1})


def test_peaks_that_are_used_elsewhere_and_scales_that_are_overwritten(t):
    def model(x):
        peaks = x.abs().amax(-1, keepdim=True).clamp(min=1e-4)
        s, other = peaks / 448, peaks / 448
        y = (x / s).to(FP8)
        other[0] = 1
        return y, s, peaks, other

    x = t.randn(M, K)
    got, wanted = t.call(model, x, dynamic=True), model(x)
    assert t.ops == ["quantise_rows"]
    assert_quantised_alike(got, wanted)
    torch.testing.assert_close(got[2:], wanted[2:])


def test_two_results_that_are_returned_share_no_memory(t):
    got = t.call(lambda x: (*by_multiplier(x), *by_multiplier(x)), t.randn(M, K))
    assert t.fused == {"quantise": 2} and len({y.data_ptr() for y in got}) == 4


def test_a_given_scale_saturates(t):
    def model(x, s):
        return (x.float() / s).clamp(-448, 448).to(FP8), s

    args = t.randn(2, M, K, dtype=BF16), t.tensor(0.003)
    assert_quantised_alike(t.call(model, *args), model(*args))
    assert (t.ops, t.others) == (["quantise_rows"], [])


def peaks_of(x, axis=-1):
    return x.abs().amax(axis, keepdim=True)


@pytest.mark.parametrize(
    ("reason", "model"),
    [
        ("does not become 448", lambda x: (x / (peaks_of(x).float() / 240)).to(FP8)),
        ("not computed in float32", lambda x: (x / (peaks_of(x) / 448).float()).to(FP8)),
        (None, lambda x: (x / (peaks_of(x, 0).float() / 448)).to(FP8)),
        (None, lambda x: (x / (peaks_of(x * 2).float() / 448)).to(FP8)),
        (None, lambda x: (x / (x.abs().amax(-1).float() / 448)).clamp(-448, 448).to(FP8)),
        (None, lambda x: (x / x.float().std()).to(FP8)),
    ],
)
def test_other_quantising_stays(t, reason, model):
    t.run(model, t.randn(M, M, dtype=BF16))
    assert t.ops == [] and [reason in miss for miss in t.missed] == ([True] if reason else [])


def fp8_linear(x, w, s):
    return product(*by_rows(x.flatten(0, -2)), w, s).view(*x.shape[:-1], -1)


def mlp(x, weights, s):
    rows = F.rms_norm(x, [N])
    hidden = F.silu(fp8_linear(rows, weights[0], s)) * fp8_linear(rows, weights[1], s)
    return x + fp8_linear(hidden, weights[2], s)


def mlp_inputs(t):
    return t.randn(2, M, N, dtype=BF16), numbers(t, 3, N, N), scales(t, N, 1) / 4


def test_a_gated_pair_shares_its_quantiser(t, kernel):
    need_row_scales(t)
    args = mlp_inputs(t)
    got = t.call(mlp, *args)
    assert t.ops == ["rms_norm", *["quantise_rows", "scaled_linear"] * 2] and t.others == []
    assert distance(got, mlp(*args)) < 1e-3


def test_the_norm_quantises_in_its_own_pass(t, launches):
    need_row_scales(t)
    args = mlp_inputs(t)
    if args[0].device != torch.empty(0).device:
        pytest.skip("the kernels run on another device")
    assert distance(t.call(mlp, *args), mlp(*args)) < 1e-3
    assert [launch.entry for launch in launches] == ["norm_rows", "gemm", "quantise_rows", "gemm"]


def test_a_gate_goes_into_the_quantiser(t):
    def model(x):
        gate, up = x.chunk(2, -1)
        return by_rows((F.silu(gate) * up).flatten(0, 1))

    x = t.randn(2, M, K, dtype=F32)
    assert_quantised_alike(t.call(model, x), model(x))
    assert (t.ops, t.others) == (["quantise_rows"], [])


def test_verifying_judges_each_site(t):
    need_row_scales(t)
    data = fusedk.explain_with(verify=True)(mlp, *mlp_inputs(t)).to_dict()
    assert data["patterns"]["quantise"]["fused"] == 2
    assert (data["verification"]["skipped"], data["verification"]["first_difference"]) == (0, None)
