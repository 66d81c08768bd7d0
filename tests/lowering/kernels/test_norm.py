import pytest
import torch

from fusedk import ops
from support.accuracy import FLOATS, check, misaligned

pytestmark = pytest.mark.usefixtures("own")
KERNELS = ["norm_rows"]


@pytest.mark.parametrize("dtype", FLOATS)
def test_each_dtype(launches, dtype):
    x, weight, bias = (torch.randn(*shape, 96, dtype=dtype) for shape in ([2, 3], [], []))
    check(ops.rms_norm, launches, KERNELS, x, weight)
    check(ops.layer_norm, launches, KERNELS, x, weight, bias)


# One lane, part of a warp, a warp and one vector more, and more vectors than a block has threads.
@pytest.mark.parametrize("width", [1, 7, 264, 8200])
def test_widths(launches, width):
    x = torch.randn(5, width, dtype=torch.bfloat16)
    check(ops.rms_norm, launches, KERNELS, x, torch.randn(width, dtype=x.dtype))


def test_many_rows(launches):
    check(ops.layer_norm, launches, KERNELS, torch.randn(301, 72))


def test_offset_weight_in_another_dtype(launches):
    x = torch.randn(3, 64, dtype=torch.bfloat16)
    options = {"weight_offset": 1.0, "rounding": torch.bfloat16, "dtype": torch.float16}
    got = ops.rms_norm(x, torch.randn(64), **options)
    assert got.dtype == torch.float16 and len(launches) == 1
    torch.manual_seed(0)
    x, weight = torch.randn(3, 64, dtype=torch.bfloat16), torch.randn(64)
    torch.testing.assert_close(got, ops.rms_norm.reference(x, weight, **options))


def test_a_large_mean_does_not_cancel_the_variance(launches):
    x = torch.randint(0, 4, (2, 128)).float() + 4096
    check(ops.layer_norm, launches, KERNELS, x)


@pytest.mark.parametrize(
    "arrange", [misaligned, lambda x: x.transpose(0, 1), lambda x: x.mT, lambda x: x[..., :16]]
)
def test_layouts(launches, arrange):
    check(ops.rms_norm, launches, KERNELS, arrange(torch.randn(2, 3, 24)))


def test_no_rows_launch_nothing(launches):
    check(ops.rms_norm, launches, [], torch.randn(0, 8))


def test_rows_too_wide_for_registers_fall_back(launches):
    check(ops.rms_norm, launches, [], torch.randn(1, 40000))
