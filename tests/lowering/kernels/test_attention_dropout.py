"""Attention's dropout: its rate, its scaling, and gradients that use the mask that it drew."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from fusedk.lowering import ops
from support.accuracy import assert_accurate, check_gradients
from support.heads import operands, window
from support.tensors import F16

KERNELS = {"flash_attention", "attention_gradients"}
RATE, KEYS = 0.25, 128


def seeds(*shape):
    return torch.randint(2**63 - 1, shape)


@pytest.mark.parametrize("tokens", [(50, 60), (140, 270)], ids=str)
def test_every_pass_makes_the_mask_of_the_reference(launches, runtime, monkeypatch, policy, tokens):
    monkeypatch.setattr(runtime, "device", replace(runtime.device, multiprocessors=2))
    given = *operands(*tokens, heads=(2, 1), batch=2, dtype=F16), window(*tokens, 200)
    dropout = {"dropout_p": RATE, "seeds": seeds(2, 2)}
    check_gradients(ops.attention_with_dropout, launches, KERNELS, *given, **dropout)


def test_the_generator_has_the_rate_and_no_neighbours_go_together():
    query, key, _ = operands(512, 512, heads=(2, 2), dtype=torch.float32)
    identity = torch.eye(512).expand(1, 2, -1, -1)
    adjacent = torch.tensor([[7, 8]])
    weights = ops.attention_with_dropout.reference(
        0 * query, key, identity, dropout_p=0.1, seeds=adjacent
    )
    centred = ((weights == 0).float() - 0.1) / 0.3
    limit = 4.5 / centred.numel() ** 0.5
    assert centred.mean().abs() < limit
    for axis, shift in [(1, 1), *((axis, shift) for axis in (2, 3) for shift in (1, 2, 8, 16))]:
        assert (centred * centred.roll(shift, axis)).mean().abs() < limit * (
            1.5 if axis == 1 else 1
        )


def stock(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, dropout_p=RATE)


def written_out(q, k, v):
    return F.dropout((q @ k.mT * q.shape[-1] ** -0.5).softmax(-1), RATE) @ v


def checkpointed(q, k, v):
    return checkpoint(stock, q, k, v, use_reentrant=False)


def shown_by_identity_values():
    query, key, _ = (x.requires_grad_() for x in operands(70, KEYS, heads=(2, 2), dtype=F16))
    return query, key, torch.eye(KEYS, dtype=F16).repeat(1, 2, 1, 1).requires_grad_()


@pytest.mark.parametrize("spelling", [stock, written_out, checkpointed])
def test_through_inductor(launches, hopper, spelling):
    given = shown_by_identity_values()
    compiled = torch.compile(spelling, backend="fusedk")
    with torch.device("cpu"):  # Dynamo does not trace a checkpoint under a default device.
        torch.manual_seed(1)
        first, second = compiled(*given), compiled(*given)
        torch.manual_seed(1)
        assert torch.equal(compiled(*given), first)
    kept = first != 0
    assert abs(kept.float().mean() - (1 - RATE)) < 0.015
    assert abs((kept & (second != 0)).float().mean() - (1 - RATE) ** 2) < 0.02

    wide = [x.detach().double().requires_grad_() for x in given]
    weights = (wide[0] @ wide[1].mT * wide[0].shape[-1] ** -0.5).softmax(-1)
    exact = weights * kept / (1 - RATE) @ wide[2]
    incoming = torch.randn_like(first)
    assert_accurate(first.detach(), exact.detach(), 2)
    wanted = torch.autograd.grad(exact, wide, incoming.double())
    for got, truth in zip(torch.autograd.grad(first, given, incoming), wanted, strict=True):
        assert_accurate(got, truth, 6)
    assert {launch.entry for launch in launches} >= KERNELS


def test_two_equal_calls_draw_two_masks(launches, hopper):
    first, second = torch.compile(lambda *x: (stock(*x), stock(*x)), backend="fusedk")(
        *shown_by_identity_values()
    )
    assert launches and not torch.equal(first != 0, second != 0)


@pytest.mark.parametrize("options", [{"fallback_random": True}, {"remainder": "aten"}], ids=str)
def test_eagers_random_numbers_on_request(launches, options):
    given = shown_by_identity_values()
    compiled = torch.compile(stock, backend="fusedk", options=options)
    masks = []
    for function in (stock, compiled):
        torch.manual_seed(0)
        masks.append(function(*given) != 0)
    assert torch.equal(*masks) and not launches


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs CUDA graphs")
def test_a_cuda_graph_draws_a_new_mask_for_each_replay(launches, own):
    given, masks = shown_by_identity_values(), set()
    compiled = torch.compile(stock, backend="fusedk", mode="reduce-overhead")
    for _ in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        weights = compiled(*given)
        kept, incoming = weights.detach().clone(), torch.randn_like(weights)
        (of_value,) = torch.autograd.grad(weights, given[2], incoming)
        assert_accurate(of_value, kept.double().mT @ incoming.double(), 4)
        masks.add(tuple(kept.ne(0).flatten().tolist()))
    assert len(masks) == 5 and launches
