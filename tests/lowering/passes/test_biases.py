"""Attention computes a bias that follows from much smaller tensors, and none is stored."""

import math

import pytest
import torch
import torch.nn.functional as F

import fusedk
from fusedk.lowering import ops
from fusedk.lowering.graph.nodes import tensors_in, value_of
from fusedk.lowering.passes import biases
from support.heads import operands, window
from support.tensors import BF16, F32

HEADS, KEYS = 8, 40
FLASH, DECODE = ["summarise_mask", "flash_attention"], ["decode_attention"]
pytestmark = pytest.mark.usefixtures("own")


def given(queries=20, dtype=BF16, batch=1):
    slopes = 2 ** -torch.linspace(0.3, 5, HEADS)
    return *operands(queries, KEYS, heads=(HEADS, HEADS), batch=batch, dtype=dtype), slopes.to(
        dtype
    )


def distances(query, key, first=0):
    keys = torch.arange(first, first + key.shape[2], device=key.device)
    return keys[None] - keys[-query.shape[2] :, None]


def written_out(query, key, value, bias):
    return (query @ key.mT * 0.2 + bias).softmax(-1) @ value


def alibi(query, key, value, slopes):
    return written_out(query, key, value, slopes[:, None, None] * distances(query, key))


def symmetric(query, key, value, slopes):
    apart = -distances(query, key).abs().unsqueeze(0).expand(HEADS, -1, -1)
    bias = (slopes.view(-1, 1, 1) * apart).unsqueeze(0)
    return F.scaled_dot_product_attention(query, key, value, bias)


def causal_and_logarithmic(query, key, value, slopes):
    apart = distances(query, key)
    bias = -slopes[:, None, None] * (1 + apart.abs().to(slopes.dtype)).log()
    return written_out(query, key, value, bias.masked_fill(apart > 0, -math.inf))


def cut_from_a_table(query, key, value, slopes):
    positions = torch.arange(64, device=key.device)
    table = slopes[:, None, None] * (positions - positions[:, None]).clamp(-9, 3)
    return written_out(query, key, value, table[:, 5 : 5 + query.shape[2], 2 : 2 + KEYS])


@pytest.fixture
def computed(monkeypatch):
    """The graph of each attention that took an expression."""
    found, plain = [], biases._take

    def noting(node, expression_call, policy):
        site = plain(node, expression_call, policy)
        found.append(node.graph)
        return site

    monkeypatch.setattr(biases, "_take", noting)
    return found


def assert_no_bias_is_stored(graphs, launches, scores):
    """Any input or result that is as large as the scores would be a bias."""
    assert {step.op for launch in launches for step in launch.steps} == {
        ops.attention_with_expression
    }
    tensors = [x for node in graphs[-1].nodes for x in tensors_in(value_of(node))]
    stored = [x.untyped_storage().nbytes() // x.itemsize for x in tensors if x.shape[-1:] != (32,)]
    assert max(stored) < scores


@pytest.mark.parametrize("model", [alibi, symmetric, causal_and_logarithmic, cut_from_a_table])
def test_spellings(lists, launches, computed, model):
    assert lists(model, *given()) == [FLASH]
    assert_no_bias_is_stored(computed, launches, HEADS * 20 * KEYS)


@pytest.mark.parametrize(("keys", "is_computed"), [(20, True), (72, False)])
def test_few_heads_repay_it_only_in_a_window(lists, computed, keys, is_computed):
    def attend(query, key, value, by_head, by_window):
        return written_out(query, key, value, by_head + by_window)

    terms = (torch.randn(*shape, 2, keys, dtype=BF16) for shape in [(1, 3), (8, 1)])
    lists(attend, *operands(2, keys, heads=(3, 3), batch=8, dtype=BF16), *terms)
    assert bool(computed) == is_computed


def test_one_query_in_float32(lists, launches, computed):
    assert lists(alibi, *given(1, F32)) == [DECODE]
    assert_no_bias_is_stored(computed, launches, HEADS * KEYS)


def test_the_bias_is_rounded_as_in_eager(lists, computed):
    def model(query, key, value, slopes):
        bias = slopes[:, None, None] * (distances(query, key) + 700)  # In steps of up to 4.
        return written_out(query, key, value, bias.float())

    assert lists(model, *given(2, F32)[:3], given()[3], strictly=True) == [DECODE]
    assert computed


def test_layers_that_add_a_mask_to_alibi_share_a_summary(lists, launches, computed):
    def model(query, key, value, slopes, present):
        batch = len(query)
        positions = ((present.cumsum(-1) - 1) * present)[:, None]
        by_key = (slopes[:, None] * positions).reshape(batch * HEADS, 1, KEYS)
        keep = window(KEYS, KEYS, KEYS).to(key.device) & present.bool()[:, None, None]
        mask = torch.where(keep, query.new_zeros(()), torch.finfo(BF16).min)
        for _ in range(2):
            flat = query.flatten(0, 1), key.flatten(0, 1).mT
            scores = by_key.baddbmm(*flat, alpha=0.2).view(batch, HEADS, KEYS, KEYS) + mask
            query = scores.softmax(-1) @ value
        return query

    present = (torch.arange(KEYS) >= 7).long()[None]  # The first rows see no key.
    assert lists(model, *given(KEYS), present) == [[*FLASH, "flash_attention"]]
    assert_no_bias_is_stored(computed, launches, HEADS * KEYS * KEYS)


@pytest.mark.parametrize("source", ["large", "given", "written"])
def test_integers_that_may_be_large_are_subtracted_as_integers(lists, launches, computed, source):
    def model(query, key, value, slopes, positions):
        if source != "given":
            first = 2**25 if source == "large" else 0
            positions = torch.arange(first, first + KEYS, device=key.device)
        if source == "written":
            positions[:] += 2**25
        apart = positions[None] - positions[-2:, None]
        return written_out(query, key, value, slopes[:, None, None] * apart)

    assert lists(model, *given(2, F32), torch.arange(KEYS) + 2**25) == [DECODE]
    assert len(launches[0].steps[0]["operands"]) == 2


def test_symbolic_lengths(lists, launches, computed):
    assert lists(alibi, *given(), dynamic=True) == [FLASH]
    assert len(launches[0].steps[0]["operands"]) == 2  # The distances are stored.


def as_large_as_its_input(query, key, value, slopes, table):
    return written_out(query, key, value, table * slopes[:, None, None])


def shared_by_the_queries(query, key, value, slopes, table):
    return written_out(
        query, key, value, slopes[:, None, None] * torch.arange(KEYS, device=key.device)
    )


def only_a_mask(query, key, value, slopes, table):
    positions = torch.arange(KEYS, device=key.device)
    bias = (positions > positions[:16, None]) * -1e9
    return written_out(query.repeat(1, 1, 8, 1), key, value, bias)


def changed_in_between(query, key, value, slopes, table):
    slopes = slopes.clone()
    bias = slopes[:, None, None] * distances(query, key)
    slopes.mul_(2)
    return written_out(query, key, value, bias), slopes


def too_much_work(query, key, value, slopes, table):
    return written_out(query, key, value, (slopes[:, None, None] * distances(query, key)).sin())


@pytest.mark.parametrize(
    "model",
    [as_large_as_its_input, shared_by_the_queries, only_a_mask, changed_in_between, too_much_work],
)
def test_near_misses_keep_their_bias(lists, computed, model):
    assert lists(model, *given(2, F32), torch.randn(HEADS, 2, KEYS)) == [DECODE]
    assert not computed


def test_training_keeps_its_bias(launches, computed):
    query, *others = given()
    fusedk.explain(alibi, query.requires_grad_(), *others)
    assert not computed


def test_a_cpu_keeps_its_bias(computed):
    with torch.no_grad():
        fusedk.explain(alibi, *given())
    assert not computed


def test_the_report_has_the_expression(launches):
    with torch.no_grad():
        sites = fusedk.explain(alibi, *given()).to_dict()["sites"]
    (site,) = (site for site in sites if site["pattern"] == "pointwise")
    assert site["expression"] == "x0 * (x1 - x2)" and site["kernel"].endswith("flash_attention")
