"""The tests' own check of gradients fails on a gradient that is slightly off."""

import pytest
import torch

from fusedk.lowering import ops
from support.accuracy import FLOATS, check_gradients


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("factor", [1.08, 1 / 1.08])
@pytest.mark.parametrize("slack", [4, 16])
def test_a_scaled_gradient_fails(monkeypatch, dtype, factor, slack):
    def check():
        x, weight = torch.randn(2, 24, 24).to(dtype)
        check_gradients(ops.linear, [], set(), x, weight, slack=slack)

    def scaled(y, *args, **kwargs):
        first, *others = sound(y, *args, **kwargs)
        is_ours = torch.is_tensor(y) and y.dtype == dtype
        return [first * factor if is_ours else first, *others]

    check()
    sound = torch.autograd.grad
    monkeypatch.setattr(torch.autograd, "grad", scaled)
    with pytest.raises(AssertionError, match=r"off by|not close"):
        check()
