import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusedk
from fusedk import ops
from fusedk.extend import op, rule, tensor
from fusedk.lowering.regions.program import Program
from support.mixtures import gpt_oss_block
from support.reported import LAYERS, TOKENS, WIDTH, Block, sound


def verify(fn, *args):
    return fusedk.explain_with(verify=True)(fn, *args).to_dict()["verification"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_every_site_of_a_sound_model_agrees(dtype):
    model, x = sound()
    found = verify(model.to(dtype), x.to(dtype))
    assert (found["compared"], found["skipped"], found["first_difference"]) == (4 * LAYERS, 0, None)


@pytest.mark.parametrize(("factor", "detail"), [(1.01, "relative error"), (torch.nan, "NaN")])
def test_the_first_site_that_differs_is_named(factor, detail, monkeypatch):
    model, x = sound()
    model.layers[1].norm.eps = model.layers[2].norm.eps = 1e-3

    def faulty(**arguments):
        return ops.layer_norm.reference(**arguments) * (factor if arguments["eps"] == 1e-3 else 1)

    monkeypatch.setattr(ops.layer_norm, "vendor", faulty)
    difference = verify(model, x)["first_difference"]
    assert (difference["pattern"], difference["module"]) == ("layernorm", "layers.1.norm")
    assert detail in difference["detail"]


def test_a_mixture_agrees_whichever_tied_expert_is_chosen():
    block = gpt_oss_block("batched_mm")
    block.router.weight.zero_(), block.router.bias.zero_()
    found = verify(block, torch.randn(1, 3, 32))
    assert found["compared"] >= 3 and found["largest_error"] < 1e-5


def test_a_wrong_rule_is_caught():
    @op
    def swapped(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return b - a

    rule(tensor("a") - tensor("b"), "difference")(lambda a, b: swapped(a, b))
    found = verify(lambda a, b: a - b, *torch.randn(2, 4, 4))
    assert found["first_difference"]["pattern"] == "difference"


def test_writes_and_random_numbers_happen_once():
    def step(cache, count, x, weight):
        cache.index_copy_(0, count, F.dropout(F.linear(x, weight)))
        count.add_(1)

    x, weight = torch.randn(1, 8), torch.randn(8, 8)
    states = [(torch.zeros(4, 8), torch.tensor([0])) for _ in range(2)]
    torch.manual_seed(1)
    found = verify(step, *states[0], x, weight)
    torch.manual_seed(1)
    step(*states[1], x, weight)
    torch.testing.assert_close(*states)
    assert found["compared"] > 0 and (found["skipped"], found["first_difference"]) == (0, None)


def test_sites_inside_a_checkpoint_are_compared():
    block, x = Block(-1), torch.randn(2, TOKENS, WIDTH, requires_grad=True)
    found = verify(lambda x: checkpoint(block, x, use_reentrant=False), x)
    assert (found["compared"], found["first_difference"]) == (4, None)


def test_sites_in_a_branch_not_taken_count_as_skipped():
    def branching(x, w):
        return torch.cond(x.sum() > 0, F.linear, lambda x, w: F.linear(-x, w), (x, w))

    found = verify(branching, torch.ones(2, 4), torch.randn(4, 4, requires_grad=True))
    assert (found["compared"], found["skipped"], found["first_difference"]) == (1, 1, None)


@torch.no_grad()
def test_kernels_run_alone_and_joined(launches, monkeypatch):
    model, x = nn.Sequential(nn.RMSNorm(64), nn.Linear(64, 64)), torch.randn(1, 64)
    assert verify(model, x)["first_difference"] is None
    assert [len(launch.steps) for launch in launches] == [1, 1, 2]

    monkeypatch.setattr(Program, "run", lambda self, tensors, sizes, outputs: outputs[0].zero_())
    assert verify(model, x)["first_difference"]["pattern"] is None


def test_tensors_without_values_are_refused():
    with torch.device("meta"), pytest.raises(RuntimeError, match="tensors that have values"):
        verify(*sound())
