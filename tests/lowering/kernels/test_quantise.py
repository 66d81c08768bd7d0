import math

import pytest
import torch

from fusedk import ops
from fusedk.lowering import ops as all_ops
from fusedk.lowering.ops import mxfp4
from support.accuracy import misaligned
from support.tensors import BF16, F16, F32

pytestmark = pytest.mark.usefixtures("own")


def numbers(values):
    return mxfp4.numbers(values) if values.dtype == torch.uint8 else values.float()


def assert_quantised_alike(got, wanted, slack=1e-6, flipped=0.01):
    """A scale that is off by one rounding may move a number that stood at a tie by one step."""
    torch.testing.assert_close(got[1], wanted[1], rtol=slack, atol=0, equal_nan=True)
    ours, theirs = numbers(got[0]), numbers(wanted[0])
    step = (
        {"rtol": 0.5, "atol": 0.5} if got[0].dtype == torch.uint8 else {"rtol": 0.13, "atol": 0.01}
    )
    torch.testing.assert_close(ours, theirs, equal_nan=True, **step)
    assert (ours.nan_to_num() != theirs.nan_to_num()).float().mean() <= flipped


def check(launches, kernel, *args, op=ops.quantise, slack=1e-6, **kwargs):
    launches.clear()
    got = op(*args, **kwargs)
    assert [launch.entry for launch in launches] == [kernel]
    assert_quantised_alike(got, op.reference(*args, **kwargs), slack)
    return got


def uneven(*shape, dtype=BF16):
    """Neighbouring blocks have unlike scales."""
    return (torch.randn(shape) * torch.randn(shape).mul(2).exp()).to(dtype)


@pytest.mark.parametrize(
    ("shape", "dtype", "block", "options"),
    [
        ((2, 3, 328), BF16, (1, 128), {}),
        ((5, 70), F32, (1, 32), {"format": "fp4", "power_of_two": True}),
        ((3, 8200), F16, (1, 8200), {"format": "fp4"}),
        ((2, 136, 264), BF16, (128, 128), {"power_of_two": True}),
        ((131, 130), F32, (128, 1), {"format": "fp4"}),
    ],
)
def test_blocks_with_ragged_edges_zeros_and_nan(launches, shape, dtype, block, options):
    x, kernel = uneven(*shape, dtype=dtype), "quantise_rows" if block[0] == 1 else "quantise_tiles"
    x[..., : block[0], : block[1]] = 0
    values, scales = check(launches, kernel, x, block, **options)
    assert scales.isfinite().all() and not numbers(values)[..., 0, 0].any()
    x[..., -1, -1], x[..., 0, 0] = math.nan, -math.inf
    _, scales = check(launches, kernel, x, block, **options)
    assert scales[..., -1, -1].isnan().all() and scales[..., 0, 0].isinf().all()


def test_enough_rows_for_several_vectors_a_thread(launches):
    check(launches, "quantise_rows", uneven(1100, 1024))
    assert launches[0].constants["ITEMS"] == 2


@pytest.mark.parametrize("block", [(128, 128), (128, 1)])
def test_transposed_matrices_are_read_in_vectors(launches, block):
    check(launches, "quantise_tiles", uneven(2, 264, 136).mT, block)
    assert launches[0].constants["ALIGNED"]


def test_misaligned_and_strided_rows(launches):
    check(launches, "quantise_rows", misaligned(uneven(200, 3, 2)).permute(1, 2, 0))


def test_other_blocks_run_on_the_reference(launches):
    x = uneven(8, 64)
    assert_quantised_alike(ops.quantise(x, (4, 4)), ops.quantise.reference(x, (4, 4)))
    assert not launches


def test_a_gate_is_quantised_in_one_pass(launches):
    gate, up = torch.randn(5, 528, dtype=BF16).chunk(2, -1)
    options = {"up": up, "activation": "silu", "least_peak": 1e-12}
    check(launches, "quantise_rows", gate, op=all_ops.quantise_rows, slack=0.01, **options)


@pytest.mark.parametrize(
    ("dtype", "rows", "normed"), [(BF16, 5, False), (F16, 3, True), (BF16, 1, True)]
)
def test_rows_share_a_rounded_scale(launches, dtype, rows, normed):
    def quantised(x):
        x = torch.rms_norm(x, x.shape[-1:], eps=1e-6) if normed else x
        return all_ops.quantise_rows(x, shares_scale=True, rounds_scale=True)

    x = uneven(rows, 264, dtype=dtype)
    got = torch.compile(
        quantised, backend="fusedk", options={"remainder": "aten", "kernels": "own"}
    )(x)
    one = "norm_rows" if normed else "quantise_rows"
    assert [x.entry for x in launches] == ([one, "reduce_expression", one] if rows > 1 else [one])
    x = torch.rms_norm(x, x.shape[-1:], eps=1e-6) if normed else x
    scale = (x.abs().amax() / 448).float()
    wanted = (x.float() / scale).clamp(-448, 448).to(got[0].dtype), scale.expand(rows, 1)
    assert_quantised_alike(got, wanted)


def test_a_given_scale_saturates(launches):
    x, scale = uneven(5, 256), torch.tensor(0.01)
    values, _ = check(launches, "quantise_rows", x, 128, scale=scale, op=all_ops.quantise_rows)
    assert values.float().max() == 448


@pytest.mark.parametrize(
    ("dtype", "width", "block", "adds"),
    [(BF16, 328, 128, True), (F32, 96, 32, False), (BF16, 600, 600, False)],
)
def test_a_norm_quantises_its_result(launches, dtype, width, block, adds):
    def model(x, y, weight):
        normalised = ops.rms_norm(x + y if adds else x, weight, rounding=dtype)
        return ops.quantise(normalised.view(-1, width), (1, block)), normalised if adds else None

    inputs = (*uneven(2, 2, 3, width, dtype=dtype), torch.randn(width, dtype=dtype))
    got, plain = torch.compile(model, backend="fusedk", options={"remainder": "aten"})(*inputs)
    assert [launch.entry for launch in launches] == ["norm_rows"]
    assert (launches[0].fields["norm.y.data"] is not None) == adds
    wanted, wanted_plain = model(*inputs)
    assert_quantised_alike(got, wanted)
    torch.testing.assert_close(plain, wanted_plain)
