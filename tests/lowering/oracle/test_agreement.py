"""The comparison that guards first uses and the tuner's trials."""

import pytest
import torch
import torch.nn.functional as F

from fusedk.lowering.oracle import agreement
from fusedk.lowering.oracle.agreement import Expected, agrees
from support.accuracy import FLOATS
from support.tables import each


@each(
    an_eighth_of_the_columns=lambda y: y[:, -512:].zero_(),
    eight_columns=lambda y: y[:, -8:].zero_(),
    a_corner_tile=lambda y: y[-4:, -16:].zero_(),
    one_row=lambda y: y[-1].zero_(),
    one_nan=lambda y: y[0, 5].fill_(torch.nan),
    swapped_columns=lambda y: y[:, :16].copy_(y[:, :16].flip(1)),
    too_large=lambda y: y.mul_(1.15),
    too_small=lambda y: y.div_(1.15),
)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("rows", [1, 130])
def test_a_fault_is_caught(monkeypatch, row, dtype, rows):
    monkeypatch.setattr(agreement, "_ELEMENTS_AT_ONCE", 2**18)
    wanted = torch.randn(rows, 4096).to(dtype)
    got = wanted.clone()
    assert agrees(got, Expected(wanted))
    row(got)
    assert not agrees(got, Expected(wanted))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 64])
def test_rounding_is_no_fault_even_among_outliers(dtype, rows):
    """Trained models have channels that are far larger than the rest."""
    x, (gate, up) = torch.randn(rows, 256), torch.randn(2, 2048, 256) / 16
    x[:, 7] *= 100
    gate[::200] *= 30
    x, gate, up = (t.to(dtype) for t in (x, gate, up))

    def layer(x, gate, up):
        x = F.rms_norm(x, (256,), eps=1e-6)
        return (F.silu(x @ gate.T) * (x @ up.T)).to(dtype)

    assert agrees(layer(x.float(), gate.float(), up.float()), Expected(layer(x, gate, up)))


def test_only_a_result_that_is_all_noise_is_excused():
    got, wanted = 1e-7 * torch.randn(2, 8, 64)
    assert agrees(got, Expected(wanted, noise=1e-4)) and not agrees(got, Expected(wanted))
    assert not agrees(got + 1e-3, Expected(wanted, noise=1e-4))
