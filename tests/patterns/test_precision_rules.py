import pytest
import torch
import torch.nn.functional as F

import fusedk
from fusedk import ops
from fusedk.handover import cache_tag
from fusedk.lowering.passes.regions import find_regions
from fusedk.options import Options
from fusedk.patterns import rewrite
from fusedk.patterns.rules import precision
from support.accuracy import distance
from support.tensors import BF16, F32

OPTIONS = {"precision": "fp8", "remainder": "aten"}
SIZE = 128


@pytest.fixture(autouse=True)
def small_layers_count(monkeypatch):
    monkeypatch.setattr(precision, "LEAST_SIZE", SIZE)


def block(x, weights, bias):
    normalised = F.rms_norm(x, x.shape[-1:])
    query, key = F.linear(normalised, weights[0], bias), F.linear(normalised, weights[1])
    hidden = F.silu(F.linear(query, weights[2])) * F.linear(query, weights[3], bias)
    return F.linear(hidden, weights[4]) + key


def inputs(t, tokens=SIZE, dtype=BF16, grad=False):
    weights = t.randn(5, SIZE, SIZE, dtype=dtype, scale=SIZE**-0.5, grad=grad)
    return t.randn(2, tokens // 2, SIZE, dtype=dtype), weights, t.randn(SIZE, dtype=dtype)


def test_layers_are_quantised_and_siblings_share_their_rows(t):
    args = inputs(t)
    got = t.call(block, *args, options=OPTIONS)
    assert t.ops.count("scaled_linear") == 4 and t.ops.count("quantise") == 5 + 3
    assert t.others == [] and t.fused == {"rmsnorm": 1, "linear": 5, "gated_mlp": 1}
    query, key, *_ = (given for given in t.arguments if "x_scales" in given)
    assert query["x"] is key["x"] and query["x_scales"] is key["x_scales"]
    assert 1e-4 < distance(got, block(*args)) < 0.003


@pytest.mark.parametrize("case", [{"tokens": SIZE - 2}, {"dtype": F32}, {"grad": True}])
def test_other_layers_stay(t, case):
    t.run(block, *inputs(t, **case), options=OPTIONS)
    assert set(t.ops) == {"rms_norm", "linear", "gated_mlp" if "grad" in case else "gated_linear"}


def test_a_narrow_layer_goes_with_a_large_one_on_the_same_rows(t, monkeypatch):
    def model(x, y, wide, narrow):
        beside = F.linear(x, narrow), F.linear(x, wide), F.linear(x, narrow + 1)
        return *beside, F.linear(x, narrow[:8]), F.linear(y, narrow)

    monkeypatch.setattr(precision, "LEAST_SIZE", 2 * SIZE)
    *args, narrow = t.randns(4, 2 * SIZE, 2 * SIZE, dtype=BF16)
    t.call(model, *args, narrow[:SIZE], options=OPTIONS)
    assert [op for op in t.ops if op != "quantise"] == [*["scaled_linear"] * 3, *["linear"] * 2]


def test_it_is_off_by_default(t):
    t.run(block, *inputs(t))
    assert "quantise" not in t.ops


def test_rows_that_change_between_two_layers_are_quantised_again(t):
    def model(x, weights, _):
        first = F.linear(x, weights[0])
        return first, F.linear(x.add_(1), weights[1])

    x, weights, bias = inputs(t)
    wanted = model(x.clone(), weights, bias)
    got = t.call(model, x, weights, bias, options=OPTIONS)
    assert t.ops.count("quantise") == 4 and max(map(distance, got, wanted)) < 0.001


def test_dynamic_tokens_keep_one_stretch_and_few_tokens_compile_again(t):
    regions = []

    def backend(module, _):
        rewrite(module, fp8=True)
        regions.append([len(region.ops) for region in find_regions(module.graph)])
        module.recompile()
        return module.forward

    compiled = torch.compile(block, backend=backend)
    for tokens in (2 * SIZE, 3 * SIZE, 8):
        args = inputs(t, tokens)
        torch._dynamo.mark_dynamic(args[0], 1)
        compiled(*args)
    assert regions == [[13], [5]]


def test_a_gate_outside_a_product_goes_into_the_quantiser(t):
    def model(x, weights, _):
        return F.linear(F.gelu(x) * x.flip(0), weights[0])

    args = inputs(t)
    got = t.call(model, *args, options=OPTIONS)
    assert (t.ops, t.others) == (["quantise", "quantise_rows", "scaled_linear"], ["flip"])
    assert distance(got, model(*args)) < 0.001


def test_a_gate_that_is_also_returned_stays(t):
    def model(x, y):
        gated = F.silu(x) * y
        return gated, ops.quantise(gated)[1]

    t.run(model, *t.randns(2, 4, 256))
    assert t.ops == ["quantise"]


@pytest.mark.parametrize(("tokens", "fp8"), [(SIZE // 2, True), (SIZE // 4, False)])
def test_experts(t, tokens, fp8):
    def model(x, ids, shares, weights):
        return ops.experts(x, ids, shares, weights[0], weights[1], activation="silu")

    weights = t.randn(2, 3, SIZE, SIZE, dtype=BF16, scale=SIZE**-0.5)
    args = t.randn(tokens, SIZE, dtype=BF16), t.ints(3, tokens, 2), t.randn(tokens, 2), weights
    got = t.call(model, *args, options=OPTIONS)
    assert t.arguments[0]["fp8"] == fp8 and distance(got, model(*args)) < 0.003


def test_the_report_shows_it_and_verifies_within_its_error(t):
    report = fusedk.explain_with(options=OPTIONS, verify=True)(block, *inputs(t, dtype=torch.half))
    data = report.to_dict()
    assert data["precision"] == "fp8" and "Precision fp8" in str(report)
    assert {site["op"] for site in data["sites"]} == {"rms_norm", "scaled_linear"}
    assert data["verification"]["compared"] == 7 and not data["verification"]["first_difference"]


def test_the_option_is_checked_and_keys_the_caches():
    with pytest.raises(ValueError, match=r"precision is 'fp4', expected one of \['default', 'fp8'"):
        Options.parse({"precision": "fp4"})
    assert cache_tag(Options.parse({"precision": "fp8"})) != cache_tag(Options.parse({}))
