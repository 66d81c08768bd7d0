"""Every scale byte means what it does in torch's float8_e8m0fnu: 0 is 2^-127, and 255 is NaN."""

import pytest
import torch

from fusedk.lowering import ops
from fusedk.lowering.library.fp8.gemm import scaled_gemm
from fusedk.lowering.library.fp8.scale_layouts import pack_scales
from fusedk.lowering.ops import mxfp4
from support.indexer import FP8, ints
from support.tensors import BF16, F32

pytestmark = pytest.mark.usefixtures("own")
BYTES = torch.arange(256).to(torch.uint8)
POWERS = BYTES.view(torch.float8_e8m0fnu).float()


def assert_same(got, wanted):
    torch.testing.assert_close(got.cpu().float(), wanted, rtol=0, atol=0, equal_nan=True)


def test_the_reference():
    assert_same(mxfp4.powers(BYTES), POWERS)


@pytest.mark.parametrize(
    ("op", "rows", "kernel"),
    [
        ("experts", 1, "few_rows"),
        ("experts", 20, "gemm"),
        ("layer", 20, "gemm"),
        ("layer", 130, "decode_blocks"),
    ],
)
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_mxfp4_weights(launches, runtime, op, rows, kernel, dtype):
    """Each weight is 2, which keeps it normal: tensor cores may flush a subnormal one."""
    x = torch.zeros(rows, 32, dtype=dtype)
    weight = torch.full((1, 16, 1, 16), 0x44, dtype=torch.uint8)
    chosen = [0, 1, 2, 100, 127, 128, 0, 1, 0, 1, 129, 200, 253, 255, 127, 0]
    scales = torch.tensor(chosen, dtype=torch.uint8).view(1, 16, 1)
    x[:, 0] = 1
    if op == "experts":
        got = ops.expert_linear(x, ints(0, rows), weight, scales=scales)
    else:
        got = ops.scaled_linear(x, None, weight[0], scales[0])
    has = runtime.device.architecture
    expands = dtype == BF16 and has.tensor_cores and rows > 16
    if expands and not has.wgmma and (op, rows) == ("layer", 20):
        expands, kernel = False, "few_rows"
    assert ("gemm" if expands else kernel) in [launch.entry for launch in launches]
    assert_same(got, 2 * POWERS[chosen].expand(rows, -1))


def test_scales_are_packed_and_unpacked_whole(launches):
    scales = POWERS.to(torch.empty(0).device)[:, None]
    for pack in (pack_scales.inline, pack_scales):
        words = pack(scales)
        assert words.flatten().tolist() == list(range(256))
    a, b = torch.zeros(256, 128), torch.zeros(8, 128)
    a[:, 0], b[:, 0] = 1, 1
    for factor, rows in ((2.0**100, slice(100)), (2.0**-100, slice(100, None))):
        out, b_words = torch.empty(256, 8), pack_scales(torch.full((8, 1), factor))
        scaled_gemm(a.to(FP8), words, b.to(FP8), b_words, out)
        assert_same(out[rows, 0], factor * POWERS[rows])
    assert {"arrange_scales", "unpack_scales", "gemm"} <= {launch.entry for launch in launches}
