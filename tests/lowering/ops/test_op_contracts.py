"""What each op promises the compiler, and how it refuses bad arguments."""

import pytest
import torch

from fusedk.lowering import ops
from fusedk.lowering.checks import ArgumentError
from fusedk.lowering.regions.program import Program
from fusedk.lowering.training import FORMULAS
from support.every_op import EVERY_OP
from support.tables import each
from support.tensors import BF16, F16, F64, assert_agrees, column_major, tensors_in, twins


def good_arguments(t, grad=False):
    """For each op, a call that uses all of its tensors."""

    def r(*shape):
        return t.randn(*shape, grad=grad)

    x, weight = column_major(t.randn(4, 8)).requires_grad_(grad), r(6, 8)
    cache = {"cache": t.randn(2, 5, 8), "axis": 1}
    heads = {"query": r(2, 4, 3, 8), "key": r(2, 2, 5, 8), "value": r(2, 2, 5, 8)}
    gate = {"gate_weight": weight, "up_weight": r(6, 8), "gate_bias": r(6), "up_bias": r(6)}
    return (
        {
            "linear": {
                "x": x,
                "weight": weight,
                "bias": r(6),
                "activation": "silu",
                "residual": r(4, 6),
            },
            "gated_linear": {"x": x, **gate},
            "add": {"x": x, "y": r(4, 8)},
            "multiply": {"x": x, "y": r(4, 8)},
            "fill": {"x": x, "value": 1.5},
            "rms_norm": {"x": x, "weight": r(8)},
            "layer_norm": {"x": x, "weight": r(8), "bias": r(8)},
            "rotary": {"x": x, "cos": r(4, 8), "sin": r(4, 8)},
            "attention": {**heads, "mask": t.keep_mask(3, 5), "bias": r(4, 1, 5), "sinks": r(4)},
            "einsum": {"equation": "ik,jk->ji", "operands": [x, weight]},
            "cache_write": {**cache, "positions": t.tensor([3, 1]), "values": t.randn(2, 2, 8)},
            "cache_roll": {**cache, "values": t.randn(2, 1, 8)},
            "cache_append": {**cache, "values": r(2, 3, 8)},
            "claim_slots": {"length": t.tensor(2), "count": 3},
            "project_down": {"x": x, "down": weight},
            "add_low_rank": {"y": r(4, 6), "low": x, "up": weight, "scale": 0.5, "dtype": x.dtype},
            "expand_weight": {"dtype": F16, "weight": t.tensor([[3, -4]], torch.int8)}
            | {"scales": t.randn(1, 1)},
            "keep_top": {"scores": x, "count": 3},
            "keep_nucleus": {"scores": x, "share": t.tensor(0.5)},
        }
        | block_arguments(t, r)
        | scaled_arguments(t)
        | sparse_arguments(t, r)
        | paged_arguments(t, r)
    )


def paged_arguments(t, r):
    """The same for rotation by position and for a paged cache."""
    at = t.tensor([3, -1])
    turn = {"angles": t.randn(4, 2), "positions": at}
    caches = {"key_cache": t.randn(2, 2, 1, 4), "value_cache": t.randn(2, 2, 1, 4)}
    return {
        "rotary_pair": {"query": r(2, 3, 4), "key": r(2, 1, 4), **turn},
        "rotary_in_place": {"query": t.randn(2, 3, 4), "key": t.randn(2, 1, 4), **turn},
        "rotary_cache_write": {"qkv": t.randn(2, 4, 4), "table": t.randn(4, 4), **caches}
        | {"positions": at, "slots": at, "key_weight": t.randn(4)},
        "paged_attention": {"query": t.randn(2, 2, 1, 4), **caches}
        | {"block_table": t.tensor([[1, 0], [0, 1]]), "lengths": at},
    }


def sparse_arguments(t, r):
    """The same for the indexer, the pre-norm product and the layouts of scales."""
    lengths, table = t.tensor([128, 0], torch.int32), t.tensor([[1, 0], [0, 0]], torch.int32)
    keys, scales = {"keys": r(5, 8), "key_scales": r(5)}, t.tensor(torch.ones(1, 3))
    cache = t.tensor(torch.randint(64, (2, 64, 1, 12)), torch.uint8)
    pages = {"cache": cache, "lengths": lengths, "table": table, "max_context": 130}
    return {
        "indexer_logits": {"query": r(2, 3, 8), **keys, "weights": r(2, 3)}
        | {"starts": table[1], "ends": lengths + 2},
        "indexer_schedule": {"lengths": lengths, "workers": 3},
        "paged_indexer_logits": {"query": t.randn(2, 1, 3, 8), "weights": t.randn(2, 3), **pages}
        | {"schedule": table},
        "prenorm_product": {"a": t.randn(3, 128, dtype=BF16), "b": r(8, 128), "splits": 2},
        "column_major_scales": {"scales": r(5, 3)},
        "pack_scales": {"scales": scales},
        "pack_grouped_scales": {"scales": scales, "lengths": lengths, "host_lengths": [128, 0]},
    }


def block_arguments(t, r):
    """The same for the ops of a mixture, of grouped products and of a gpt-oss block."""

    def ints(data):
        return t.tensor(data, torch.int32)

    ids, offsets = ints([[0, 2], [2, 1]]), ints([0, 1, 2, 4])
    routes = {"ids": ids, "offsets": offsets, "rank": ints([0, 0, 1, 0])}
    experts = {"weight": r(3, 6, 8), "bias": r(3, 6)}
    two_layers = {f"up_{name}": x for name, x in experts.items()} | {"down_weight": r(3, 8, 3)}
    layer = {"x": t.randn(2, 8), "weight": t.randn(16, 8), "bias": t.randn(16)}
    heads, cache = {"query_heads": 2, "token_offset": 1, "base": 10.0}, t.randn(1, 5, 2, 4)
    grouped = {"a": t.randn(128, 8), "b": t.randn(2, 6, 8), "out": t.randn(128, 6)}
    return {
        "embedding": {"ids": ids, "table": r(3, 8)},
        "top_k_routing": {"scores": r(2, 5), "k": 2},
        "routing_metadata": {"ids": ids, "experts": 3},
        "scatter_tokens": {"x": r(2, 8), **routes},
        "expert_linear": {"x": r(4, 8), "offsets": offsets, **experts, "gate": "interleaved"},
        "experts": {"x": r(2, 8), "ids": ids, "weights": r(2, 2), **two_layers, "gate": "halves"},
        "sink_attention": {"query": r(2, 2, 4), "cache": cache, "sinks": r(2), "past": 1},
        "combine_experts": {"y": t.randn(2, 8), "z": t.randn(4, 8), "weights": t.randn(2, 2)}
        | routes,
        "accumulate_linear": {**layer, "y": t.randn(2, 16)},
        "yarn_rotate": {"qkv": t.randn(2, 16), "key_heads": 1, **heads},
        "fused_qkv": {**layer, "cache": cache, **heads},
        "grouped_gemm": {**grouped, "groups": ints([1] * 128)},
        "prefix_grouped_gemm": {**grouped, "ends": ints([0, 100])},
        "masked_grouped_gemm": grouped
        | {"a": t.randn(2, 4, 8), "out": t.randn(2, 4, 6), "counts": ints([4, 1])},
        "k_grouped_gemm": grouped
        | {"b": t.randn(128, 6), "out": t.randn(2, 8, 6), "lengths": ints([128, 0])},
    }


def scaled_arguments(t):
    def operand(name, *shape, block=(1, 128)):
        values, scales = ops.quantise.reference(t.randn(*shape), block)
        return {name: values, f"{name}_scales": scales}

    def sizes(*data):
        return t.tensor(data, torch.int32)

    a, b = operand("a", 128, 16), operand("b", 8, 16, block=(128, 128))
    several, out = operand("b", 2, 8, 16, block=(128, 128)), {"out": t.randn(128, 8)}
    stacked = operand("a", 128, 8, block=(128, 1)) | operand("b", 128, 6, block=(128, 1))
    return {
        "quantise": {"x": t.randn(4, 8)},
        "scaled_gemm": a | b | out | {"addend": t.randn(128, 8)},
        "scaled_einsum": {"equation": "bhr,hdr->bhd", **operand("a", 3, 2, 16), **several}
        | {"out": t.randn(3, 2, 8)},
        "gapped_gemm": a | b | {"out": t.randn(128, 10), "splits": [2, 1, 2]},
        "scaled_grouped_gemm": a | several | out | {"groups": sizes(*[1] * 128)},
        "scaled_prefix_grouped_gemm": a | several | out | {"ends": sizes(0, 100)},
        "scaled_masked_grouped_gemm": operand("a", 2, 4, 16)
        | several
        | {"out": t.randn(2, 4, 8), "counts": sizes(4, 1)},
        "scaled_k_grouped_gemm": stacked | {"out": t.randn(2, 8, 6), "lengths": sizes(128, 0)},
    }


FUNCTIONS = (
    "linear",
    "gated_linear",
    "rms_norm",
    "layer_norm",
    "rotary",
    "attention",
    "einsum",
    "cache_append",
    "add",
    "multiply",
    "fill",
    "embedding",
    "scatter_tokens",
    "expert_linear",
    "experts",
    "sink_attention",
    "indexer_logits",
    "column_major_scales",
)
WITHOUT_GRADIENTS = (
    *("cache_write", "cache_roll", "claim_slots", "routing_metadata", "combine_experts"),
    *("accumulate_linear", "yarn_rotate", "fused_qkv"),
    *("grouped_gemm", "prefix_grouped_gemm", "masked_grouped_gemm", "k_grouped_gemm"),
    *("quantise", "scaled_gemm", "scaled_einsum", "gapped_gemm", "scaled_grouped_gemm"),
    *("scaled_prefix_grouped_gemm", "scaled_masked_grouped_gemm", "scaled_k_grouped_gemm"),
    *("indexer_schedule", "paged_indexer_logits", "pack_scales", "pack_grouped_scales"),
    *("rotary_in_place", "rotary_cache_write", "paged_attention"),
)
PAIRS = ("top_k_routing", "prenorm_product", "rotary_pair")
for_each_op = pytest.mark.parametrize("name", [*FUNCTIONS, *PAIRS, *WITHOUT_GRADIENTS])


@for_each_op
def test_schema_fake_kernel_and_autograd(t, name):
    op = EVERY_OP[name]
    arguments = op.bind(**good_arguments(t, grad=True)[name])
    # Torch's test of the schema compares arguments with allclose, which does not take fp8.
    tests = ["test_faketensor", "test_autograd_registration", "test_aot_dispatch_dynamic"]
    tests += ["test_schema"] * ("a_scales" not in arguments)
    results = torch.library.opcheck(op.opaque, tuple(arguments.values()), test_utils=tests)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients_are_those_of_the_reference(t, name):
    op, arguments = EVERY_OP[name], good_arguments(t, grad=True)[name]
    leaves = [x for x in tensors_in(arguments) if x.requires_grad]
    results = [call(**arguments) for call in (op, op.inline, op.reference)]
    seed = torch.randn_like(results[0])
    *ours, wanted = (torch.autograd.grad(y, leaves, seed) for y in results)
    for gradients in ours:
        for pair in zip(gradients, wanted, strict=True):
            assert_agrees(*pair)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_may_be_written_in_place(t, monkeypatch, name):
    """Autograd forbids that for a view made inside an op, as stock ops often give."""
    monkeypatch.setattr(Program, "launch", lambda *_: False)
    op, arguments = EVERY_OP[name], good_arguments(t, grad=True)[name]
    formulas = [FORMULAS[op].with_policy["own"]] if op in FORMULAS else []
    for call in (op.opaque, *formulas):
        y = call(**arguments)
        assert torch.equal(y * 2, y.mul_(2))


def test_one_tensor_as_two_arguments_gets_both_gradients(t):
    x = t.randn(4, 4, grad=True)
    ours, wanted = (torch.autograd.grad(y.square().sum(), x) for y in (ops.linear(x, x), x @ x.T))
    assert_agrees(*ours, *wanted)


def test_autocast_does_not_change_an_op(t):
    x, weight = t.randns(2, 4, 8)
    with torch.autocast(t.device, BF16):
        result = ops.linear(x, weight)
    assert_agrees(result, x @ weight.T)


def assert_refused(name, arguments, culprit):
    (before,) = twins([{n: x for n, x in arguments.items() if n in EVERY_OP[name].writes}])
    with pytest.raises(ArgumentError, match=rf"^{name}: .*\b{culprit}\b"):
        EVERY_OP[name](**arguments)
    assert all(x.is_meta or torch.equal(arguments[n], x) for n, x in before.items())


@for_each_op
@each(
    dtype=lambda x: x.to(F64),
    shape=lambda x: x.new_zeros(*(n + 3 for n in x.shape), 7, 7, 7),
    device=lambda x: x.to("meta"),
)
def test_each_bad_tensor_is_named(t, name, row):
    good = good_arguments(t)[name]
    names = [n for n, x in good.items() if isinstance(x, torch.Tensor)]
    spoilt = {n: row(good[n]) for n in names}
    # The first tensor sets the shape and device that the others must have.
    if len(names) > 1 and spoilt[names[0]].dtype != F64:
        del spoilt[names[0]]
    if name == "einsum":
        first, second = good["operands"]
        spoilt = {"operands": [first, row(second)]}
    elif len(names) == 1 and spoilt[names[0]].dtype != F64:
        pytest.skip("it has one tensor, which sets the shape and the device")
    for culprit, bad in spoilt.items():
        assert_refused(name, good | {culprit: bad}, culprit)


@pytest.mark.parametrize(
    ("name", "culprit", "spoil"),
    [
        ("linear", "activation", lambda _: "swish"),
        ("linear", "weight", lambda weight: weight.to(F16)),
        ("linear", "x", lambda x: x[0, 0]),
        ("rms_norm", "dtype", lambda _: torch.int32),
        ("rotary", "pairing", lambda _: "thirds"),
        ("rotary", "width", lambda _: 3),
        ("rotary", "sin", lambda sin: sin[:, :4]),
        ("attention", "query", lambda query: query[0]),
        ("attention", "soft_cap", lambda _: 0.0),
        ("einsum", "equation", lambda _: "ij->ji"),
        ("cache_write", "axis", lambda _: 3),
        ("cache_write", "cache", lambda cache: cache[:1].expand(2, -1, -1)),
        ("cache_roll", "cache", lambda cache: cache[:, :0]),
        ("claim_slots", "count", lambda _: -1),
        ("multiply", "y", lambda y: y[:1]),
        ("fill", "x", lambda x: x[:0]),
        ("fill", "value", lambda _: 1e39),
        ("claim_slots", "length", lambda length: length.new_zeros(7, 7)),
        ("top_k_routing", "k", lambda _: 6),
        ("expert_linear", "gate", lambda _: "thirds"),
        ("expert_linear", "offsets", lambda offsets: offsets.long()),
        ("experts", "limit", lambda _: -1.0),
        ("experts", "out_of_range", lambda _: "clamp"),
        ("yarn_rotate", "token_offset", lambda _: -1),
        ("fused_qkv", "cache", lambda cache: cache[:, :2]),
        ("sink_attention", "past", lambda _: -1),
        ("k_grouped_gemm", "host_lengths", lambda _: [100, 28]),
        ("scaled_k_grouped_gemm", "host_lengths", lambda _: [100, 28]),
        ("quantise", "block", lambda _: [0, 128]),
        ("quantise", "format", lambda _: "fp6"),
        ("scaled_gemm", "a_scales", lambda scales: scales.T),
        ("scaled_gemm", "b_scales", lambda scales: scales.expand(8, 1)),
        ("scaled_gemm", "recipe", lambda _: [1, 128]),
        ("scaled_gemm", "a_recipe", lambda _: [1, 128]),
        ("scaled_gemm", "out", lambda out: out.to(BF16)),
        ("scaled_einsum", "equation", lambda _: "bmk,bnk->mn"),
        ("gapped_gemm", "splits", lambda _: [2, 1]),
        ("indexer_logits", "max_keys", lambda _: 4),
        ("indexer_schedule", "workers", lambda _: 0),
        ("paged_indexer_logits", "lengths", lambda lengths: lengths[:, None]),
        ("paged_indexer_logits", "schedule", lambda schedule: schedule[:1]),
        ("prenorm_product", "splits", lambda _: 0),
        ("pack_grouped_scales", "host_lengths", lambda _: [100, 28]),
    ],
)
def test_other_bad_arguments_are_named(t, name, culprit, spoil):
    good = good_arguments(t)[name]
    assert_refused(name, good | {culprit: spoil(good.get(culprit))}, culprit)


def test_heads_must_form_whole_groups(t):
    key = t.randn(2, 3, 5, 8)
    assert_refused("attention", good_arguments(t)["attention"] | {"key": key, "value": key}, "key")


@pytest.mark.parametrize(("position", "wrap"), [(5, False), (-1, False), (5, True), (-6, True)])
def test_a_position_out_of_range_writes_nothing_outside(position, wrap):
    """On the CPU. A failed check on a GPU ends the process's context, as it does in eager."""
    buffer = torch.zeros(9, 4)
    with pytest.raises(IndexError):
        ops.cache_write(buffer[2:7], 0, torch.tensor([1, position]), torch.ones(2, 4), wrap)
    assert not buffer[:2].any() and not buffer[7:].any()
