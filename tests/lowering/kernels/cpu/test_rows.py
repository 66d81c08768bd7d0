import pytest
import torch

from fusedk.lowering import ops
from fusedk.lowering.ops.rotary_options import PAIRINGS
from support.accuracy import FLOATS, check, misaligned

NORM, ROTARY = ["cpu/norm_rows"], ["cpu/rotary"]
LAYOUTS = [misaligned, lambda x: x.transpose(0, 1), lambda x: x.mT, lambda x: x[..., ::2]]


# Under a vector, over one, and rows long enough for a unit each.
@pytest.mark.parametrize("width", [3, 37, 9001])
@pytest.mark.parametrize("dtype", FLOATS)
def test_norms_and_the_add(launches, dtype, width):
    x, y = torch.randn(2, 5, width, dtype=dtype)
    check(ops.rms_norm, launches, NORM, x, y[0], weight_offset=1.0)
    check(ops.layer_norm, launches, NORM, x, y[0], y[1].float())
    check(ops.add, launches, NORM, x, y)


def test_a_norm_rounds_where_the_model_does(launches):
    x, weight = torch.randn(3, 64, dtype=torch.bfloat16), torch.randn(64)
    options = {"rounding": torch.bfloat16, "dtype": torch.float32}
    got = ops.rms_norm(x, weight, **options)
    assert len(launches) == 1
    torch.testing.assert_close(got, ops.rms_norm.reference(x, weight, **options))


def test_a_large_mean_leaves_the_variance(launches):
    check(ops.layer_norm, launches, NORM, torch.randint(0, 4, (2, 131)) + 4096.0)


@pytest.mark.parametrize("arrange", LAYOUTS)
def test_layouts(launches, arrange):
    x = arrange(torch.randn(3, 20, 40))
    check(ops.rms_norm, launches, NORM, x, torch.randn(x.shape[-1], 2)[:, 0])
    check(ops.rotary, launches, ROTARY, x, *torch.randn(2, x.shape[1], x.shape[2] // 2))


def test_rows_along_too_many_axes_fall_back(launches):
    check(ops.rms_norm, launches, [], torch.randn([3] * 6)[:2, :2, :2, :2, :2])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_is_converted_as_torch_does(launches, dtype):
    x = torch.arange(-(2**15), 2**15).short().view(dtype).view(-1, 64)
    for y in (torch.zeros_like(x), x.flatten()[torch.randperm(2**16)].view_as(x), x / 3, x):
        torch.testing.assert_close(ops.add(x, y), x + y, rtol=0, atol=0, equal_nan=True)
    assert len(launches) == 4


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("pairing", PAIRINGS)
def test_rotary(launches, pairing, dtype):
    x = torch.randn(2, 50, 3, 70, dtype=dtype).transpose(1, 2)
    for width, entries in [(70, 70), (70, 35), (64, 64), (6, 3)]:
        check(ops.rotary, launches, ROTARY, x, *torch.randn(2, 2, 1, 50, entries), pairing, width)
