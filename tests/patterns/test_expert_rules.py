from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

from support.mixtures import by_einsum, by_matmul, by_sorting, clamped, halves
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


def test_masked_ids_past_the_last_expert_are_skipped(t):
    x, ids, weights, *rest = operands(t, 4, grad=True)
    ids[0], ids[2, 1] = EXPERTS, EXPERTS + 3
    t.run(partial(by_sorting, argsort=True), x, ids, weights, *rest)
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


@each(other_bins={"bins": 1}, other_gate={"gate": lambda h: halves(h).cumsum(-1)})
def test_sorted_near_misses_are_explained(t, row):
    t.run(partial(by_sorting, **row), *operands(t, 3))
    assert t.fused == {}
    assert len(t.missed) == 1


def test_a_large_table_of_matrices_stays(t):
    t.run(lambda w, i, x: w[i] @ x, t.randn(2000, 2, 2), t.ints(2000, 3), t.randn(3, 2, 1))
    assert t.ops == []
