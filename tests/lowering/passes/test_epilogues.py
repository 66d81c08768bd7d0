"""Pointwise work beside a GEMM or a norm is its epilogue, whatever it computes."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import fusedk
from fusedk import ops
from support.expressions import random_function
from support.tensors import BF16, F16, F32

pytestmark = pytest.mark.usefixtures("many_rows")
WIDTH = 48
# The tokens of each of two sequences, and the kernel of their layers. 70 rows end inside a tile.
SIZES = [(3, "few_rows"), (35, "gemm")]
both_kernels = pytest.mark.parametrize(("tokens", "kernel"), SIZES, ids=["gemv", "gemm"])


def rows(tokens, dtype=BF16):
    return torch.randn(2, tokens, WIDTH).to(dtype)


def weights(count, dtype=BF16, outputs=WIDTH):
    return [(torch.randn(outputs, WIDTH) / WIDTH**0.5).to(dtype) for _ in range(count)]


def norm(x):
    return F.layer_norm(x, [WIDTH])


def norm_before(kernel):
    """The launches of a norm and the layer that reads it."""
    return [kernel] if kernel == "few_rows" else ["norm_rows", kernel]


@both_kernels
def test_an_adaln_block_at_batch_2_is_one_list(lists, tokens, kernel):
    def block(x, condition, modulation, up, down):
        shift, scale, gate = F.linear(F.silu(condition), modulation).chunk(3, -1)
        h = norm(x) * (1 + scale)[:, None] + shift[:, None]
        x = x + gate.tanh().unsqueeze(1) * F.linear(F.gelu(F.linear(h, up)), down)
        return norm(x) * (1 + scale[:, None]) + shift[:, None], x

    given = rows(tokens), rows(1)[:, 0], *weights(1, outputs=3 * WIDTH), *weights(2)
    assert lists(block, *given) == [["few_rows", *norm_before(kernel), kernel, "norm_rows"]]


@both_kernels
def test_modulation_in_float32(lists, tokens, kernel):
    def block(x, table, weight):
        shift, scale, gate = table.chunk(3, 1)
        h = (norm(x.float()) * (1 + scale) + shift).type_as(x)
        return (x.float() + F.linear(h, weight) * gate).type_as(x)

    assert lists(block, rows(tokens), rows(3, F32), *weights(1)) == [norm_before(kernel)]


def by_each_axis(x, first, second):
    scalar, column, row = x[0, 0, 0], x[0, 0], x[..., :1]
    y = (F.linear(x, first) * column + row) * scalar - x[:, :1] + x[0]
    return F.linear(y.where(x > -1, 0.5), second)


def highway(x, first, second, third):
    carry = F.linear(x, first).sigmoid()
    return F.linear(carry * F.elu(F.linear(x.flip(0), second)) + (1 - carry) * x, third)


def through_views(x, first, second):
    heads = F.linear(x, first).view(*x.shape[:2], 3, -1).transpose(1, 2)
    scaled = (heads * x[0, 0].view(3, 1, -1)).transpose(1, 2).flatten(2)
    return F.linear(F.softplus(scaled), second)


def flattened(x, first, second):
    y = F.linear(x.flatten(0, 1), first).mul(0.5).view(x.shape) * x[:, :1]
    return F.linear(y, second)


def used_twice(x, first, second):
    y = F.linear(x, first)
    return F.linear(F.mish(y), second) * y


def of_three_layers(x, first, second, third):
    a, b, c = F.linear(x, first), F.linear(x.flip(0), second), F.linear(x.flip(1), third)
    return a * b.cos() + c


def masked(x, first, second):
    places, ends = (torch.arange(*span, device=x.device) for span in [x.shape[1:2], (2, 4)])
    lengths = places[:, None] < ends[:, None, None]
    return F.linear(F.linear(x, first).masked_fill(lengths, 0) * lengths.long().cumsum(1), second)


@both_kernels
@pytest.mark.parametrize(
    "model", [by_each_axis, highway, through_views, flattened, used_twice, of_three_layers, masked]
)
def test_work_between_layers_has_no_launch_of_its_own(lists, tokens, kernel, model):
    layers = model.__code__.co_argcount - 1
    assert lists(model, rows(tokens), *weights(layers)) == [[kernel] * layers]


@pytest.mark.parametrize(
    "work",
    [
        lambda y, c: F.prelu(y, c[:1]),
        lambda y, c: torch.ones_like(y) - torch.maximum(F.tanhshrink(y), torch.zeros_like(y)),
        lambda y, c: torch.multiply(y, c).negative().true_divide(3),
        lambda y, c: y + (y.clamp(-1, 1) - y).detach(),
        lambda y, c: y.mul_(c).add_(1).relu_(),
        lambda y, c: y + (c.exp() * y).sin() ** 2 / c.exp(),
    ],
)
def test_other_spellings_of_pointwise_work(lists, work):
    def model(x, weight, by_column):
        return F.linear(work(F.linear(x, weight), by_column), weight)

    assert lists(model, rows(3, F32), *weights(1, F32), torch.randn(WIDTH)) == [["few_rows"] * 2]


def two_layers(x, weight):
    first, second = weight.chunk(2)
    return F.mish(F.linear(x, first)) * F.linear(x, second).tanh() * x[0, 0]


def halves(x, weight):
    a, b = F.linear(x, weight, weight[:, 0]).chunk(2, -1)
    return torch.maximum(a, b.sin()) + x


def interleaved(x, weight):
    y = F.linear(x, weight)
    return y[..., 1::2] - y[..., ::2].abs()


@both_kernels
@pytest.mark.parametrize("model", [two_layers, halves, interleaved])
def test_any_gate_is_an_expression_of_two_accumulators(lists, tokens, kernel, model):
    assert lists(model, rows(tokens), *weights(1, outputs=2 * WIDTH)) == [[kernel]]


def test_a_random_expression_joins_each_kind_of_core(lists, launches, expression_seed, own):
    dtype = (BF16, F16, F32)[expression_seed % 3]
    tokens, kernel = SIZES[expression_seed % 4 > 0]
    after_layer, after_norm = (random_function(expression_seed + i, 3) for i in (0, 1000))

    def model(x, first, second, by_column, by_batch, by_row):
        y = after_layer(F.linear(x, first), by_batch, x)
        return F.linear(after_norm(norm(y), by_column, by_row), second)

    x = rows(tokens, dtype)
    small = (torch.randn(shape).to(dtype) for shape in [WIDTH, (2, 1, WIDTH), (2, tokens, 1)])
    assert lists(model, x, *weights(2, dtype), *small) == [[kernel, *norm_before(kernel)]]


@both_kernels
def test_a_widened_result_is_first_rounded_as_in_eager(lists, tokens, kernel):
    def model(x, first, second):
        return F.linear(x, first).float(), F.linear(x, second).float(), norm(x).float()

    x, (first, second) = rows(tokens, F16), weights(2, F16)
    x[0, 0], first[0] = 99, 99  # Their product is too large for float16.
    compiled = torch.compile(model, backend="fusedk", options={"remainder": "aten"})
    results = compiled(x, first, second)
    assert results[0][0, 0, 0].isinf() and all(y.equal(y.half().float()) for y in results)
    assert lists(model, x / 99, first, second) == [[kernel, kernel, "norm_rows"]]


def test_a_large_transposed_tensor_is_left_to_inductor():
    def model(x, weight, other):
        return F.linear(x, weight) * other.T

    given = torch.empty(3, 1024, 1024, dtype=BF16, device="meta")
    *_, site = fusedk.explain_with(device="cuda")(model, *given).to_dict()["sites"]
    assert (site["kernel"], site["reason"]) == (None, "a large tensor is transposed or strided")


def test_a_split_sum_and_an_unaligned_result_take_the_epilogue_too(lists, own):
    def model(x, weight, scale):
        return F.linear(x, weight).mul(scale).float().exp() + scale[:, :1]

    x, weight = torch.randn(2, 20, 2048).half(), (torch.randn(13, 2048) / 99).half()
    assert lists(model, x, weight, torch.randn(20, 13).half()) == [["gemm", "sum_splits"]]


@pytest.mark.parametrize(("count", "kernel"), [(4, "few_rows"), (70, "gemm")])
def test_a_grouped_gemm_takes_an_epilogue(lists, count, kernel):
    def model(x, offsets, weight, shares, layer=ops.expert_linear):
        return layer(x, offsets, weight).tanh() * shares + x

    x, shares = rows(count // 2).flatten(0, 1), torch.rand(count, 1).to(BF16)
    offsets = torch.tensor([0, 1, 1, count], dtype=torch.int32)
    (ran,) = lists(
        model,
        x,
        offsets,
        torch.stack(weights(3)),
        shares,
        reference=partial(model, layer=ops.expert_linear.reference),
    )
    assert [name for name in ran if name != "schedule_groups"] == [kernel]


def test_an_einsum_takes_an_epilogue(lists, own):
    def model(a, b, scale):
        return torch.einsum("bik,bjk->bji", a, b).mul(scale).tanh()

    assert lists(model, rows(24), rows(40), rows(1)[..., :1]) == [["gemm"]]


def test_a_wider_residual_is_added_in_the_pass_of_its_norm(lists, launches):
    def model(x, stream, first, second):
        stream = norm(stream + F.linear(x, first))
        return F.linear(stream.to(x.dtype), second), stream

    assert lists(model, rows(35), rows(35, F32), *weights(2)) == [["gemm", "norm_rows", "gemm"]]
    assert [len(launch.steps) for launch in launches] == [1, 3, 1]


@pytest.mark.parametrize("remainder", ["aten", "inductor"])
def test_one_graph_serves_the_gemv_and_the_gemm(lists, remainder):
    def model(x, gate, first, second):
        return F.linear(norm(x + gate * F.linear(x, first)) * gate, second)

    for tokens, kernel in SIZES:
        x = rows(tokens)
        torch._dynamo.mark_dynamic(x, 1)
        ran = lists(model, x, rows(1), *weights(2), remainder=remainder)
        assert ran == [[kernel, *norm_before(kernel)]]


def overwritten(x, weight):
    scale = x[0, 0].clone()
    y = F.linear(x, weight) * scale
    scale.neg_()
    return y + scale


@pytest.mark.parametrize(
    "model",
    [
        lambda x, weight: F.linear(x, weight).float().cumsum(-1),  # Inductor casts for nothing.
        lambda x, weight: (y := F.linear(x, weight)) / y.amax(-1, keepdim=True),
        lambda x, weight: F.linear(x, weight).double() * 2,
        overwritten,
    ],
)
def test_other_work_stays_with_inductor(lists, launches, model):
    assert lists(model, rows(35), *weights(1)) == [["gemm"]]
    assert len(launches[0].steps) == 1


def test_what_a_kernel_cannot_hold_is_split_and_the_report_says_why(lists):
    def model(x, weight, *terms):
        y = F.linear(x, weight)
        for term in terms:
            y = y.tanh() * term
        return y

    given = rows(35), *weights(1), *torch.randn(10, WIDTH).to(BF16)
    assert lists(model, *given, strict=True) == [["gemm"]]
    with torch.no_grad():
        sites = fusedk.explain(model, *given).to_dict()["sites"]
    taken, left = (site for site in sites if site["pattern"] == "pointwise")
    assert taken["kernel"].endswith("gemm") and taken["expression"].count("*") == 8
    assert (left["kernel"], left["reason"]) == (None, "the expression reads over 8 other tensors")


@both_kernels
def test_a_computed_weight_or_residual_takes_no_launch(lists, tokens, kernel):
    def model(x, weight):
        shift, scale = F.linear(x[0, :2], weight)
        h = F.layer_norm(x, [WIDTH], scale.exp(), shift)
        return F.linear(h, weight) + h.sin() * 2

    assert lists(model, rows(tokens), *weights(1)) == [["few_rows", "norm_rows", kernel]]


@pytest.mark.parametrize(("tokens", "kernels"), [(1100, ["gemm"]), (300, ["norm_rows", "gemm"])])
def test_a_large_norm_of_transposed_rows_is_left_to_inductor(lists, tokens, kernels):
    def model(x, weight):
        return F.linear(F.layer_norm(x.mT, [128]), weight)

    x, weight = torch.randn(2, 128, tokens).bfloat16(), torch.randn(16, 128).bfloat16()
    assert [kernel for each in lists(model, x, weight) for kernel in each] == kernels
