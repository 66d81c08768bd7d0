from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch._dynamo.exc import BackendCompilerFailed
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

from fusedk.backend import StrictError
from support.mixtures import (
    by_einsum,
    by_index_copy,
    by_inverse,
    by_matmul,
    by_sorting,
    clamped,
    halves,
    unsorted_first,
    weighted_first,
)
from support.tables import each
from support.tensors import BF16, F32, NAN

EXPERTS, WIDTH, HIDDEN = 5, 16, 8
SPELLINGS = {"einsum": by_einsum, "matmul": by_matmul, "sorting": by_sorting}


def operands(t, *tokens, k=2, packed=2, **options):
    ids = t.randn(*tokens, EXPERTS).argsort()[..., :k].contiguous()
    up = t.randn(EXPERTS, packed * HIDDEN, WIDTH, scale=0.3, **options)
    down = t.randn(EXPERTS, WIDTH, HIDDEN, scale=0.3, **options)
    return [t.randn(*tokens, WIDTH, **options), ids, t.randn(*ids.shape, **options), up, down]


def assert_one_mixture(t, **arguments):
    assert (t.ops, t.others, t.missed, t.fused["moe"]) == (["experts"], [], [], 1)
    assert {name: t.arguments[0][name] for name in arguments} == arguments


BLOCKS = {
    "gpt_oss": (GptOssMLP, transformers.GptOssConfig),
    "mixtral": (MixtralSparseMoeBlock, transformers.MixtralConfig),
}


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])
@pytest.mark.parametrize(
    ("name", "dtype", "dynamic", "grad"),
    [("gpt_oss", F32, True, True), ("mixtral", BF16, False, False)],
)
def test_the_blocks_of_transformers(t, implementation, name, dtype, dynamic, grad):
    block, config = BLOCKS[name]
    config = config(
        hidden_size=32, intermediate_size=16, num_local_experts=4, num_experts_per_tok=2
    )
    config._experts_implementation = implementation
    block = block(config).to(t.device, dtype).eval().requires_grad_(grad)
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter, std=0.3)

    def layer(block, x):
        y = block(x)
        return x + (y[0] if isinstance(y, tuple) else y)

    t.run(layer, block, t.randn(2, 3, 32, dtype=dtype, grad=grad), dynamic=dynamic)
    assert t.ops == ["linear", "top_k_routing", "experts"]
    assert (t.others, t.fused["moe"], t.fused["router"]) == ([], 1, 1)
    assert t.arguments[2]["residual"] is not None


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_hand_written_experts_and_their_gradients(t, spelling):
    t.run(SPELLINGS[spelling], *operands(t, 7, grad=True))
    assert_one_mixture(t, gate="halves", activation="silu")


def test_biases_a_clamped_gate_and_a_batch_axis(t):
    biases = t.randn(EXPERTS, 2 * HIDDEN, grad=True), t.randn(EXPERTS, WIDTH, grad=True)
    t.run(partial(by_einsum, gate=clamped), *operands(t, 2, 3, grad=True), *biases)
    assert_one_mixture(t, gate="interleaved", activation="gelu_sigmoid", limit=1, up_offset=1)


@pytest.mark.inductor
@pytest.mark.parametrize("kernels", ["auto", "own"])
def test_inductor_finds_each_rows_expert(t, kernels):
    """It searches a slice of the offsets, both for stock products and for fusedk's."""
    if t.device == "cpu":
        pytest.skip("on a CPU, Inductor leaves the search to torch")
    biases = t.randn(EXPERTS, 2 * HIDDEN, grad=True), t.randn(EXPERTS, WIDTH, grad=True)
    options = {"kernels": kernels, "remainder": "inductor"}
    t.run(by_einsum, *operands(t, 400, grad=True), *biases, options=options)
    assert_one_mixture(t)


def test_a_question_about_the_gpu_between_the_steps(t, monkeypatch):
    """Transformers asks it before each grouped product, and Dynamo leaves it in the graph."""
    if t.device == "cpu":
        hopper = SimpleNamespace(major=9, minor=0)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: hopper)

    def gate(h):
        return halves(h) if torch.cuda.get_device_capability(0) >= (1, 0) else h

    t.run(partial(by_sorting, gate=gate), *operands(t, 7))
    assert_one_mixture(t, gate="halves")


def test_three_weights(t):
    def model(x, ids, weights, up, down, gate):
        h = F.silu(torch.einsum("ti,taoi->tao", x, gate[ids]))
        h = h * torch.einsum("ti,taio->tao", x, up.mT[ids])
        return torch.einsum("ta,tai->ti", weights, torch.einsum("tao,taio->tai", h, down[ids]))

    t.run(model, *operands(t, 3, packed=1), t.randn(EXPERTS, HIDDEN, WIDTH))
    assert_one_mixture(t, gate=None, activation="silu")
    assert t.arguments[0]["gate_weight"] is not None


@each(
    no_gate=(1, F.gelu),
    squared=(1, lambda h: F.relu(h).square()),
    up_first=(2, lambda h: F.silu(h[..., HIDDEN:]) * h[..., :HIDDEN]),
)
def test_other_gates(t, row):
    packed, gate = row
    t.run(partial(by_einsum, gate=gate), *operands(t, 3, packed=packed, grad=True))
    assert_one_mixture(t, gate=None)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_one_token_and_one_expert(t, spelling):
    t.run(SPELLINGS[spelling], *operands(t, 1, k=1))
    assert_one_mixture(t)


def test_under_autocast(t):
    def model(*operands):
        with torch.autocast(t.device, BF16):
            return by_matmul(*operands)

    t.precise = torch.float64
    t.run(model, *operands(t, 3))
    assert t.fused["linear"] == 2


def test_negative_ids_wrap_and_others_raise_as_in_eager(t):
    x, ids, *rest = operands(t, 3)
    t.run(by_einsum, x, ids - EXPERTS, *rest)
    assert_one_mixture(t, out_of_range="wrap")
    if t.device == "cpu":
        with pytest.raises(IndexError):
            t.call(by_einsum, x, ids + EXPERTS, *rest)


@pytest.mark.parametrize("combine", [weighted_first, unsorted_first])
def test_masked_ids_past_the_last_expert_are_skipped(t, combine):
    x, ids, weights, *rest = operands(t, 4, grad=True)
    ids[0], ids[2, 1] = EXPERTS, EXPERTS + 3
    t.run(partial(by_sorting, combine=combine), x, ids, weights, *rest)
    assert_one_mixture(t, out_of_range="skip")


def test_an_expert_that_is_not_chosen_is_not_read(t):
    x, ids, weights, up, down = operands(t, 3)
    up[0] = down[0] = NAN
    assert t.run(by_einsum, x, ids.clamp(min=1), weights, up, down).isfinite().all()


@each(
    unknown=lambda h: halves(h).cumsum(-1),
    two_limits=lambda h: F.silu(h[..., ::2].clamp(max=1)) * h[..., 1::2].clamp(-2, 2),
    one_clamp=lambda h: F.silu(h[..., ::2].clamp(max=1)) * h[..., 1::2],
)
def test_around_another_gate_the_weights_are_still_not_gathered(t, row):
    t.run(partial(by_einsum, gate=row), *operands(t, 3, grad=True))
    assert t.ops == ["chosen_linear", "chosen_linear", "einsum"]
    assert "index" not in t.others


def test_the_two_layers_must_have_the_same_ids(t):
    def model(x, ids, weights, up, down):
        h = halves(torch.einsum("tkoc,tc->tko", up[ids], x))
        return (torch.einsum("tkco,tko->tkc", down[ids.flip(0)], h) * weights[..., None]).sum(1)

    t.run(model, *operands(t, 3))
    assert "moe" not in t.fused


@each(
    over_tokens=lambda z, w: (z * w[..., None]).sum(0),
    weights_by_channel=lambda z, w: (z * w[:, None]).sum(1),
    transposed_weights=lambda z, w: torch.einsum("tkc,kt->tc", z, w),
    regrouped=lambda z, w: (z * w[..., None]).view(2, 8, 4).sum(1),
)
def test_other_sums_are_not_mixtures(t, row):
    def model(x, ids, weights, up, down):
        h = halves(torch.einsum("tkoc,tc->tko", up[ids], x))
        return row(torch.einsum("tkco,tko->tkc", down[:, :4][ids], h), weights)

    t.run(model, *operands(t, 4, k=4))
    assert "moe" not in t.fused


def by_assignment(rows, order):
    unsorted = rows.new_zeros(rows.shape)
    unsorted[order] = rows
    return unsorted


def by_scatter(rows, order):
    blank = torch.empty(rows.shape, dtype=rows.dtype, device=rows.device)
    return blank.scatter_(0, order[:, None].expand_as(rows), rows)


def by_scattered_inverse(rows, order):
    places = torch.arange(len(order), device=order.device)
    return rows.index_select(0, torch.empty_like(order).scatter_(0, order, places))


UNSORTS = {
    "inverse": by_inverse,
    "scattered_inverse": by_scattered_inverse,
    "argsort": lambda rows, order: rows[order.argsort()],
    "index_copy_": by_index_copy,
    "index_copy": lambda rows, order: torch.zeros_like(rows).index_copy(0, order, rows),
    "assignment": by_assignment,
    "scatter": by_scatter,
}


@pytest.mark.parametrize("unsort", UNSORTS)
@pytest.mark.parametrize("combine", [weighted_first, unsorted_first])
def test_each_way_to_unsort_before_or_after_weighting(t, combine, unsort):
    model = partial(by_sorting, combine=partial(combine, unsort=UNSORTS[unsort]))
    t.run(model, *operands(t, 7, grad=True))
    assert_one_mixture(t)


@pytest.mark.parametrize("unsort", ["index_copy_", "assignment", "scatter"])
def test_unsorting_any_number_of_rows(t, unsort):
    model = partial(by_sorting, combine=partial(unsorted_first, unsort=UNSORTS[unsort]))
    for tokens, k in [(7, 2), (1, 1)]:
        t.run(model, *operands(t, tokens, k=k), dynamic=True)
        assert_one_mixture(t)


def weighted_as_a_column(z, order, weights):
    return (weights.view(-1, 1) * by_index_copy(z, order)).view(*weights.shape, -1).sum(-2)


def weighted_by_einsum(z, order, weights):
    return torch.einsum("tk,tkc->tc", weights, by_index_copy(z, order).view(*weights.shape, -1))


def weighted_and_narrowed(z, order, weights):
    z = (z.float() * weights.flatten()[order, None]).to(z.dtype)
    return by_index_copy(z, order).view(*weights.shape, -1).sum(1)


@pytest.mark.parametrize(
    ("combine", "dtype"),
    [(weighted_as_a_column, F32), (weighted_by_einsum, F32), (weighted_and_narrowed, BF16)],
)
def test_other_ways_to_weight_sorted_rows(t, combine, dtype):
    t.run(partial(by_sorting, combine=combine), *operands(t, 7, dtype=dtype, grad=True))
    assert_one_mixture(t)


@each(
    sorted_again=lambda rows, order: rows[order],
    by_the_inverse=lambda rows, order: by_index_copy(rows, order.argsort()),
    reversed=lambda rows, order: by_index_copy(rows, order.flip(0)),
    added_to_ones=lambda rows, order: torch.ones_like(rows).index_put_((order,), rows, True),
    one_channel=lambda rows, order: torch.zeros_like(rows).scatter_(0, order[:, None], rows),
    along_channels=lambda rows, order: torch.empty_like(rows).index_copy_(1, order, rows),
    part_of_more=lambda rows, order: rows.new_zeros(32, WIDTH).index_copy_(0, order, rows)[8:24],
)
def test_what_does_not_unsort_stays_and_its_products_are_missed(t, row):
    """There are as many rows as channels, so that shapes alone tell nothing."""
    model = partial(by_sorting, combine=partial(unsorted_first, unsort=row))
    t.run(model, *operands(t, WIDTH // 2))
    assert t.fused == {}
    assert len(t.missed) == 2 and all("unsorted, weighted" in reason for reason in t.missed)


def weights_left_in_order(z, order, weights):
    return by_index_copy(z * weights.view(-1, 1), order).view(*weights.shape, -1).sum(1)


def weights_by_channel(z, order, weights):
    return by_index_copy(z * weights.flatten()[order], order).view(*weights.shape, -1).sum(1)


def weights_by_token(z, order, weights):
    return (by_index_copy(z, order).view(*weights.shape, -1) * weights[:, :1, None]).sum(1)


def row_cleared(rows, order):
    return by_index_copy(rows, order).index_fill_(0, order[:1], 0)


def rows_returned_too(z, order, weights):
    rows = by_index_copy(z, order)
    return (rows.view(*weights.shape, -1) * weights[..., None]).sum(1), rows


@each(
    other_bins=({"bins": 2}, ["not counted by expert"]),
    other_gate=({"gate": lambda h: halves(h).cumsum(-1)}, ["a known gate"] * 2),
    left_in_order=({"combine": weights_left_in_order}, ["unsorted, weighted"] * 2),
    by_channel=({"combine": weights_by_channel}, ["not one for each id"]),
    by_token=({"combine": weights_by_token}, ["not one for each id"]),
    written=({"combine": partial(unsorted_first, unsort=row_cleared)}, ["may write"]),
    returned=({"combine": rows_returned_too}, ["also used elsewhere"]),
)
def test_sorted_near_misses_are_explained(t, row):
    spelling, reasons = row
    t.run(partial(by_sorting, **spelling), *operands(t, WIDTH // 2))
    assert t.fused == {}
    assert all(part in reason for part, reason in zip(reasons, t.missed, strict=True))


@each(
    private=lambda x, w, ends: torch._grouped_mm(x, w, ends),
    public=lambda x, w, ends: F.grouped_mm(x, w, offs=ends),
    fallback=lambda x, w, ends: torch.ops.transformers.grouped_mm_fallback(x, w, ends),
)
def test_a_lone_grouped_product_is_a_miss_unless_mixtures_are_disabled(t, row):
    x, w = t.randn(6, WIDTH, dtype=BF16), t.randn(2, HIDDEN, WIDTH, dtype=BF16).mT
    ends, strict = t.tensor([2, 6], torch.int32), {"remainder": "aten", "strict": "misses"}
    with pytest.raises(BackendCompilerFailed, match="offsets are not") as failure:
        t.call(row, x, w, ends, options=strict)
    assert isinstance(failure.value.inner_exception, StrictError)
    t.run(partial(row), x, w, ends, options=strict | {"disable": ["moe"]})
    assert t.missed == []


@pytest.mark.skipif(torch.__version__ < "2.12", reason="Dynamo does not know the function")
def test_a_scaled_grouped_product_with_recipes_is_a_miss(t):
    def model(x, w, x_scales, scales, ends):
        by_row = F.ScalingType.RowWise
        return F.scaled_grouped_mm(x, w.mT, x_scales, by_row, scales, by_row, offs=ends)

    x, w = (t.randn(*shape, dtype=torch.float8_e4m3fn) for shape in [(32, 16), (2, 16, 16)])
    rest = t.randn(32), t.randn(2, 16), t.tensor([16, 32], torch.int32)
    # Dynamo cannot trace it without its result's shape, which torch does not give yet.
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_grouped_mm_v2", lambda x, *_: x.to(BF16), "Meta", allow_override=True)
        with pytest.raises(BackendCompilerFailed, match="scaled grouped product is not"):
            t.call(model, x, w, *rest, options={"strict": "misses"})


def test_a_large_table_of_matrices_stays(t):
    t.run(lambda w, i, x: w[i] @ x, t.randn(2000, 2, 2), t.ints(2000, 3), t.randn(3, 2, 1))
    assert t.ops == []


def by_argsort(x, ids, weights, up, down, top=4, weigh_first=False):
    """It counts the ids unsorted, and sums with a product or weighs the tokens."""
    order = ids.flatten().argsort(stable=True)
    ends = torch.histc(ids.flatten().float(), 4, 0, top).cumsum(0).int()
    rows = x[order // 2] * weights.flatten()[order, None] if weigh_first else x[order // 2]
    z = torch._grouped_mm(F.silu(torch._grouped_mm(rows, up.mT, ends)), down.mT, ends)
    z = z[order.argsort()].view(len(x), 2, -1)
    return z.sum(1) if weigh_first else torch.bmm(weights.float()[:, None], z.float())[:, 0]


def for_argsort(t, ids_below=4):
    x, weights = t.randn(8, 32, dtype=BF16), t.randn(8, 2, dtype=BF16)
    return x, t.ints(ids_below, 8, 2), weights, *t.randns(2, 4, 32, 32, dtype=BF16, scale=0.2)


@pytest.mark.parametrize(("top", "weigh_first"), [(3, False), (4, False), (4, True)])
def test_sorting_by_argsort(t, top, weigh_first):
    """With `top` at 4, the last bin also takes an id of 4."""
    t.run(lambda *given: by_argsort(*given, top, weigh_first), *for_argsort(t, top + 1))
    assert (t.ops, t.fused, t.missed) == (["experts"], {"moe": 1}, [])
