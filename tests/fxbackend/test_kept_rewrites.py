"""Taking a graph must not cost Inductor the rewrites that it gets right."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import metrics
from torch._inductor.fx_passes import joint_graph, pad_mm
from torch._inductor.utils import run_and_get_code

from fusedk.handover import kept_rewrites

pytestmark = [
    pytest.mark.inductor,
    pytest.mark.filterwarnings("ignore:dynamo_pgo force disabled"),
]


@pytest.fixture(autouse=True)
def uncached():
    with torch._inductor.config.patch(force_disable_caches=True):
        yield


@pytest.fixture
def padding_repays(monkeypatch):
    """Inductor finds that out by timing, on a GPU."""
    monkeypatch.setattr(pad_mm, "should_pad", lambda *_, **__: True)
    monkeypatch.setattr(joint_graph, "check_device", lambda *_: True)  # For `bmm` as `mm`.


@pytest.mark.usefixtures("padding_repays")
@pytest.mark.parametrize(
    ("f", "padded"),
    [
        (lambda x, w, b: F.linear(x, w), True),
        (lambda x, w, b: F.linear(x, w, b).view(-1), True),
        (lambda x, w, b: x.expand(2, -1, -1) @ w.T.expand(2, -1, -1), True),
        (lambda x, w, b: torch.addmm(b, x, w.T, alpha=2, beta=3), False),
        (lambda x, w, b: (x[None] @ w.T[None]).mT, True),
        (lambda x, w, b: (x @ w.T).detach().as_strided((9,), (900,)) + 1, True),
    ],
)
def test_odd_sizes_are_padded(t, monkeypatch, f, padded):
    monkeypatch.setattr(kept_rewrites, "_LEAST_MULTIPLICATIONS", 0)
    args = (
        t.randn(8, 256, scale=0.25, grad=True),
        t.randn(1021, 256, scale=0.25, grad=True),
        t.randn(1021, grad=True),
    )
    _, (forward, *_) = run_and_get_code(lambda: t.run(f, *args))
    assert ("8, 1024)" in forward) == padded


@pytest.mark.usefixtures("padding_repays")
@pytest.mark.parametrize(
    ("rows", "columns", "allocated"), [(19, 64, "(20, 64)"), (20, 61, "(20, 61)")]
)
def test_a_small_product_is_not_copied_for_its_padding(t, rows, columns, allocated):
    _, (code,) = run_and_get_code(lambda: t.run(F.linear, t.randn(rows, 16), t.randn(columns, 16)))
    results = re.findall(r"= empty_strided_\w+\((\(\d+, 6\d\))", code)
    assert results == [allocated]


def test_one_hot_rows_are_not_stored(t):
    before = metrics.num_matches_for_scatter_upon_const_tensor

    def f(x, labels):
        return x * torch.full_like(x, 0.5).scatter(1, labels, 2.0)

    t.run(f, t.randn(4, 9), t.ints(9, 4, 1))
    assert metrics.num_matches_for_scatter_upon_const_tensor == before + 1
