from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from fusedk.lowering import ops
from fusedk.lowering.kernels.loss import chunked as chunked_loss
from fusedk.lowering.ops import linear_loss
from support.accuracy import FLOATS, check, check_gradients, distance, misaligned
from support.tensors import BF16

pytestmark = pytest.mark.usefixtures("own")
KERNEL = ["cross_entropy"]


@pytest.mark.parametrize(("dtype", "classes"), list(zip(FLOATS, [2051, 3, 2051], strict=True)))
def test_losses_and_gradients(launches, dtype, classes):
    logits = (4 * torch.randn(4, classes + -classes % 8)).to(dtype)[:, :classes]
    labels = torch.tensor([0, classes - 1, -100, 1])
    losses, _ = check(ops.cross_entropy_for_backward, launches, KERNEL, logits, labels)
    torch.testing.assert_close(losses, F.cross_entropy(logits.float(), labels, reduction="none"))
    check_gradients(ops.cross_entropy, launches, set(KERNEL), logits.clone(), labels)
    check(ops.cross_entropy_in_place, launches, KERNEL, logits, labels, gain=256.0)


@pytest.mark.parametrize(
    ("smoothing", "scale", "cap"), [(0.2, 1.0, None), (0.0, -0.5, None), (1.0, 0.25, 4.0)]
)
def test_smoothed_scaled_and_capped(launches, smoothing, scale, cap):
    logits, labels = 4 * torch.randn(4, 1027), torch.tensor([0, 1026, -100, 1])
    logits[3] = -1e30 if smoothing else logits[3]  # A sum of these logits would lose the loss.
    x = logits.clone().requires_grad_()
    adjusted = x * scale if cap is None else torch.tanh(x * scale) * cap
    wanted = F.cross_entropy(adjusted, labels, reduction="none", label_smoothing=smoothing)
    got = ops.cross_entropy_in_place(logits, labels, -100, smoothing, scale, cap, gain=8.0)
    torch.testing.assert_close(got, wanted)
    torch.testing.assert_close(logits, *torch.autograd.grad(wanted.sum() * 8, x))
    assert [launch.entry for launch in launches] == KERNEL


def test_strided_logits_and_an_ignored_class(launches):
    logits, labels = misaligned(torch.randn(2, 9, 5)).mT, torch.randint(9, (5, 2)).T
    check(ops.cross_entropy, launches, KERNEL, logits, labels, int(labels[0, 0]))


def test_logits_that_are_huge_or_not_finite(launches):
    logits = torch.randn(5, 600)
    logits[0, :590], logits[1, 7], logits[2], logits[3] = -torch.inf, torch.nan, -torch.inf, 1e30
    logits[4, 595] = -torch.inf
    labels = torch.full((5,), 595)
    wanted = F.cross_entropy(logits, labels, reduction="none")
    torch.testing.assert_close(ops.cross_entropy(logits, labels), wanted, equal_nan=True)
    assert [launch.entry for launch in launches] == KERNEL


@pytest.mark.parametrize("label", [-1, 8])
def test_a_label_out_of_range(launches, survives_failure, label):
    with pytest.raises(RuntimeError, match="a label is out of range"):
        ops.cross_entropy(torch.randn(1, 8), torch.tensor([label]))


@pytest.mark.parametrize(
    ("dtype", "chunk_bytes", "wanted"),
    [
        (torch.bfloat16, 2**30, [True, True, True]),
        (torch.bfloat16, 1, [False, True, False]),  # Its five chunks are summed in float32.
        (torch.float16, 2**30, [True, False, True]),
        (torch.bfloat16, 2**30, [False, False, False]),
    ],
    ids=str,
)
def test_on_hopper_the_chunks_are_one_list(
    launches, hopper, monkeypatch, dtype, chunk_bytes, wanted
):
    monkeypatch.setattr(linear_loss, "_CHUNK_BYTES", chunk_bytes)
    check_chunks(torch.randint(-1, 203, (300,)), dtype, wanted)
    entries = {launch.entry for launch in launches} - {"sum_splits"}
    assert entries == {"gemm", "cross_entropy", "reduce_expression"}


@pytest.mark.parametrize("share", [0, 0.1, 0.55, 1])
def test_ignored_tokens_are_skipped(launches, hopper, monkeypatch, share):
    for name in ("_LEAST_TOKENS", "_LEAST_CLASSES", "_LEAST_WEIGHTS"):
        monkeypatch.setattr(chunked_loss, name, 0)
    with unwritten_memory_is_nan():
        check_chunks(
            torch.randint(203, (300,)).where(torch.rand(300) < share, -1), BF16, [True] * 3
        )
    assert launches[0].entry == "compact_labels"
    assert all(x.params["problem"]["bound"] is not None for x in launches if x.entry == "gemm")


@contextmanager
def unwritten_memory_is_nan():
    plain = torch.empty
    with mock.patch("torch.empty", lambda *args, **options: plain(*args, **options).fill_(255)):
        yield


def check_chunks(labels, dtype, wanted):
    x, weight = torch.randn(300, 24, dtype=dtype), torch.randn(203, 24, dtype=dtype) / 4
    bias = torch.randn(203, dtype=dtype)
    total, *found = ops.cross_entropy_in_chunks(x, weight, bias, labels, -1, 0.1, 1.0, None, wanted)
    leaves = [t.double().requires_grad_() for t in (x, weight, bias)]
    exact = F.cross_entropy(
        F.linear(*leaves), labels, ignore_index=-1, label_smoothing=0.1, reduction="sum"
    )
    torch.testing.assert_close(total.double(), exact, rtol=5e-4, atol=0)
    for got, right, needed in zip(found, torch.autograd.grad(exact, leaves), wanted, strict=True):
        if needed and right.any():
            gain = linear_loss.gain_for(dtype, 1.0, None)
            assert distance(got / gain, right) < torch.finfo(dtype).eps ** 2
        else:
            assert not got.any()


@pytest.mark.parametrize("learned", [False, True])
def test_an_odd_width_is_padded_into_a_list(launches, hopper, always_chunks, learned):
    def loss(x, weight, labels):
        return F.cross_entropy(F.linear(x, weight), labels)

    ours = [torch.randn(n, 13, dtype=torch.bfloat16).requires_grad_(learned) for n in (70, 40)]
    wide, labels = [x.detach().double().requires_grad_() for x in ours], torch.randint(40, [70])
    got = torch.compile(loss, backend="fusedk", options={"remainder": "aten"})(*ours, labels)
    exact = loss(*wide, labels)
    assert abs(got - exact) < 0.01 * exact and "hopper/gemm" in [x.kernel for x in launches]
    if learned:
        for a, b in zip(
            torch.autograd.grad(got, ours), torch.autograd.grad(exact, wide), strict=True
        ):
            assert (a - b).norm() < 0.02 * b.norm()
