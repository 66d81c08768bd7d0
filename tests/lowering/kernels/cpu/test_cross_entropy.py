import pytest
import torch
import torch.nn.functional as F

from fusedk.lowering import ops
from support.accuracy import FLOATS, check

KERNEL = ["cpu/cross_entropy"]


@pytest.mark.parametrize(("dtype", "classes"), list(zip(FLOATS, [2051, 3, 64], strict=True)))
@pytest.mark.parametrize("options", [(0.0, 1.0, None), (0.2, -0.5, None), (1.0, 0.25, -4.0)])
def test_losses_and_gradients(launches, dtype, classes, options):
    logits = (4 * torch.randn(2, classes, 3)).to(dtype).mT
    labels = torch.tensor([[0, classes - 1, -100], [1, 1, 2]])
    check(ops.cross_entropy, launches, KERNEL, logits, labels, -100, *options)
    check(ops.cross_entropy_in_place, launches, KERNEL, logits, labels, -100, *options, gain=256.0)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_logits_that_are_huge_or_not_finite(launches, smoothing):
    logits, labels = torch.randn(6, 601), torch.full((6,), 595)
    logits[0, :590], logits[1, 7], logits[2], logits[3] = -torch.inf, torch.nan, -torch.inf, 1e30
    logits[4, 595], logits[5, 600] = -torch.inf, torch.inf
    wanted = F.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)
    got = ops.cross_entropy(logits, labels, smoothing=smoothing)
    torch.testing.assert_close(got, wanted, equal_nan=True)
    assert [launch.kernel for launch in launches] == KERNEL


@pytest.mark.parametrize("label", [-1, 5])
def test_a_label_out_of_range(launches, label):
    with pytest.raises(IndexError, match="a label is out of range"):
        ops.cross_entropy(torch.ones(1, 5), torch.tensor([label]))
