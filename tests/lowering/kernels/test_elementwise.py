import pytest
import torch

from fusedk import ops
from fusedk.lowering.checks import FP8
from support.accuracy import check, misaligned

pytestmark = pytest.mark.usefixtures("own")
KERNELS = ["elementwise"]


@pytest.mark.parametrize(
    ("op", "dtype"),
    [(ops.add, torch.float32), (ops.multiply, torch.bfloat16), (ops.add, torch.float16)],
)
def test_sizes_share_a_kernel_and_give_torchs_bits(launches, op, dtype):
    sources = set()
    for shape in [(3, 5, 168), (8,)]:  # Over a block, with a ragged end; and part of a warp.
        x, y = torch.randn(2, *shape, dtype=dtype)
        assert torch.equal(check(op, launches, KERNELS, x, y), op.reference(x, y))
        sources.add(launches[0].source)
    assert len(sources) == 1


@pytest.mark.parametrize(
    "arrange",
    [misaligned, torch.t, lambda x: x[1:, ::3], lambda x: x[2, 1], lambda x: x[:1].expand(4, 8)],
)
def test_layouts(launches, arrange):
    x = arrange(torch.randn(6, 8))
    assert check(ops.multiply, launches, KERNELS, x, torch.randn(x.shape)).is_contiguous()


def test_fill_leaves_its_input_alone(launches):
    x = torch.randn(7, 5).T
    before = x.clone()
    for value in (2.5, -torch.inf):
        assert (check(ops.fill, launches, KERNELS, x, value) == value).all()
    assert torch.equal(x, before)


def test_empty_tensors_launch_nothing(launches):
    check(ops.add, launches, [], *torch.randn(2, 0, 3))


@pytest.mark.parametrize("dtype", FP8, ids=str)
def test_products_of_all_8_bit_numbers(launches, dtype):
    """They have ties, subnormals, overflows, both zeros and NaN."""
    numbers = torch.arange(256, dtype=torch.uint8).view(dtype)
    x, y = numbers[:, None].expand(256, 256), numbers.expand(256, 256)
    got = ops.multiply(x, y).cpu()
    wanted = ops.multiply.reference(x.cpu(), y.cpu())
    assert [launch.entry for launch in launches] == KERNELS
    is_nan = wanted.float().isnan()
    assert torch.equal(got.float().isnan(), is_nan)
    assert torch.equal(got.view(torch.uint8)[~is_nan], wanted.view(torch.uint8)[~is_nan])
