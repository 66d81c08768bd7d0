"""Taking an op costs neither memory nor work that Inductor would have saved."""

import pytest
import torch
import torch.nn.functional as F

from support.formulas import rotary
from support.memory import assert_as_lean_as_inductor, peak_bytes
from support.tables import each
from support.tensors import BF16

WIDTH, LAYERS = 1024, 8


def cast(x, weights, head):
    for w in weights:
        x = x + F.linear(x, w.to(x.dtype))
    return x


def cast_first(x, weights, head):
    return cast(x, [w.to(x.dtype) for w in weights], head)


def dequantised(x, weights, head):
    for w in weights:
        x = x + F.linear(x, (w.to(x.dtype) - 0.5) * head[0, :, None] / WIDTH)
    return x


def tapped(x, weights, head):
    best = []
    for _ in weights:
        x = F.linear(x, head[:WIDTH]).tanh()
        best.append(F.linear(x, head).amax(-1))
    return x, *best


@each(cast=cast, cast_first=cast_first, dequantised=dequantised, tapped=tapped)
@torch.no_grad()
def test_layers_do_not_hold_their_temporaries_at_once(t, row):
    x, head = t.randn(16, WIDTH), t.randn(2**14, WIDTH, scale=WIDTH**-0.5)
    weights = t.randns(LAYERS, WIDTH, WIDTH, dtype=BF16, scale=WIDTH**-0.5)
    options = {"options": {"kernels": "own"}}  # So that there are lists on every device.
    torch.testing.assert_close(
        t.call(row, x, weights, head, **options), row(x, weights, head), atol=1e-3, rtol=1e-3
    )
    assert t.fused["linear"] >= LAYERS
    assert_as_lean_as_inductor(lambda *args: t.call(row, *args), row, (x, weights, head), t.device)


def mixture(x, w, ids):
    hidden = F.silu(torch.einsum("nc,nkhc->nkh", x, w.to(x.dtype)[ids]))
    outputs = torch.einsum("nkh,nkch->nkc", hidden, w.to(x.dtype)[ids])
    return (outputs * x[:, :2, None]).sum(1)


@each(
    cast=(lambda x, w, ids: torch.einsum("nc,nkhc->nkh", x, w.to(x.dtype)[ids]), "chosen_linear"),
    scaled=(lambda x, w, ids: (w.float() * 0.5)[ids[0, :1]] @ x[..., None], "chosen_linear"),
    mixture=(mixture, "experts"),
)
@pytest.mark.parametrize("grad", [False, True])
def test_only_the_picked_experts_are_computed(t, row, grad):
    function, op = row
    x, w = t.randn(1, 128, grad=grad), t.randn(64, 128, 128, dtype=BF16, scale=0.1)
    ids = t.tensor([[-1, 5]])
    t.run(function, x, w, ids)
    assert t.ops == [op]
    assert peak_bytes(lambda: t.call(function, x, w, ids), t.device) < w.nbytes / 2


def test_experts_that_are_all_picked_are_computed_once(t):
    def f(x, w, ids):
        return torch.einsum("nc,nkhc->nkh", x, w.to(x.dtype)[ids])

    t.run(f, t.randn(9, 16), t.randn(4, 8, 16, dtype=BF16), t.ints(4, 9, 2))
    assert t.arguments[0]["weight"].shape == (4, 8, 16)


def test_only_the_rows_of_a_rotary_table_that_are_looked_up_are_computed(t):
    def f(x, angles, at):
        return rotary(x, angles.cos()[at], angles.sin()[at])

    x, angles, at = t.randn(2, 3, 64), t.randn(4096, 64), t.ints(4096, 3)
    t.run(f, x, angles, at, options={"kernels": "own"})
    assert t.fused == {"rotary": 1}
    assert peak_bytes(lambda: t.call(f, x, angles, at), t.device) < angles.nbytes / 2


@torch.no_grad()
def test_the_results_of_later_lists_are_not_allocated_first(t):
    def merged(x, low, high, head, *weights):
        best = []
        for w in weights:
            x = x + F.linear(x, w + low @ high)
            best.append(F.linear(x, head).amax(-1))
        return x, *best

    layers = t.randns(12, 512, 512, scale=0.02)
    given = (
        t.randn(16, 512),
        t.randn(512, 4, scale=0.1),
        t.randn(4, 512, scale=0.1),
        t.randn(2048, 512),
        *layers,
    )
    t.run(merged, *given)
    assert peak_bytes(lambda: t.call(merged, *given), t.device) < 2 * layers[0].nbytes
