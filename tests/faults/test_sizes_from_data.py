"""Every pattern over rows that the data choose, of which there may be one or none."""

import warnings

import pytest
import torch
import torch.nn.functional as F

from fusedk.lowering.runtime.platform import FallbackWarning
from support.formulas import attention, gated_mlp, rmsnorm, rotary
from support.tables import each
from support.tensors import F64


def head_loss(rows, w, labels):
    return F.cross_entropy(F.linear(rows, w[0]), labels, reduction="sum")


def over_keys(rows, w, labels):
    keys = rotary(rows[None, None], rows.cos(), rows.sin())
    return attention(w[None, :1], keys, rows[None, None])


def masked(rows):
    heads = rows[None, None]
    return (heads @ heads.mT).masked_fill(rows[:, :1] > rows[:, 0], -torch.inf).softmax(-1) @ heads


def routed(rows, w, labels):
    weights, ids = F.linear(rows, w[0, :3]).softmax(-1).topk(2)
    hidden = F.silu(torch.einsum("nc,nkhc->nkh", rows, w[ids]))
    return (torch.einsum("nkh,nkch->nkc", hidden, w[ids]) * weights[..., None]).sum(1)


@each(
    loss=head_loss,
    losses=lambda rows, w, labels: F.cross_entropy(rows, labels, reduction="none"),
    keys=over_keys,
    queries=lambda rows, w, labels: attention(rows[None, None], w[None, :1], w[None, 1:2]),
    layers=lambda rows, w, labels: rows + gated_mlp(rmsnorm(rows, w[0, 0]), *w),
    summed=lambda rows, w, labels: torch.einsum("ni,kij->nkj", rows, w),
    depth=lambda rows, w, labels: F.layer_norm(rows.T @ rows, [16], w[0, 0]),
    routed=routed,
)
@pytest.mark.parametrize("grad", [False, True])
def test_rows_chosen_by_data(t, row, grad):
    if row is over_keys and grad and torch.__version__ < (2, 13):
        warnings.simplefilter("ignore", FallbackWarning)  # Inductor cannot compile its gradient.

    def f(x, w, labels):
        keep = labels >= 0
        return row(x[keep], w, labels[keep])

    x, w = t.randn(20, 16, grad=grad), t.randn(3, 16, 16, scale=0.25, grad=grad)
    labels, t.precise = t.ints(16, 20), F64
    for count in (7, 1, 0):
        labels[count:] = -100
        t.run(f, x, w, labels)
    assert t.graphs == 1 and t.fused


@each(tracing=lambda rows: (rows @ rows.T).tanh() @ rows, backward=masked)
@pytest.mark.filterwarnings("ignore:Inductor needs a size that depends on the data")
def test_a_graph_that_inductor_cannot_compile_still_runs(t, row):
    """Torch asks whether there is one row, or for the order of strides that depend on that."""
    x, keep = t.randn(20, 16, scale=0.5, grad=True), t.tensor(torch.arange(20) < 7)
    t.run(lambda x, keep: row(x[keep]), x, keep)
