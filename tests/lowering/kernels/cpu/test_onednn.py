import pytest
import torch
from torch import nn

from fusedk import ops
from fusedk.lowering.ops import onednn
from support.accuracy import assert_accurate, exactly

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(autouse=True)
def on_amd(monkeypatch):
    monkeypatch.setattr(onednn, "outruns_mkl", lambda: True)
    monkeypatch.setattr(onednn, "_LEAST_PRODUCTS_A_THREAD", 1)


def products_in(function, *args):
    """The result, and how many products oneDNN made for it."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = function(*args)
    return result, sum(event.name == "mkldnn::_linear_pointwise" for event in profile.events())


def test_operands_in_any_layout():
    x, residual = torch.randn(2, 24, 20, 3).transpose(1, 3)
    weight, biases = torch.randn(48, 40)[:, 1:25], torch.randn(24, 2)
    for op, args, count in [
        (ops.linear, (x, weight[::2], biases[:, 0], "gelu", residual), 1),
        (ops.gated_linear, (x, *weight.chunk(2), *biases.T), 2),
        (ops.linear, (x, weight.T[:, :24]), 0),
    ]:
        got, products = products_in(op, *args)
        assert products == count
        assert_accurate(got, exactly(op.reference, *args))


def test_through_inductor_unless_a_gradient_is_needed():
    layer = nn.Linear(16, 8)
    compiled = torch.compile(layer, backend="fusedk", dynamic=True)
    for tokens, grad in [(40, False), (50, False), (40, True)]:
        x = torch.randn(tokens, 16)
        with torch.set_grad_enabled(grad):
            compiled(x)
            got, products = products_in(compiled, x)
        assert (products, got.requires_grad) == (not grad, grad)
        torch.testing.assert_close(got, layer(x))
