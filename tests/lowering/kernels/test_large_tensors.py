"""Offsets past 2**31 elements. The last rows are the ones that a 32-bit index would miss."""

import pytest
import torch

from fusedk import ops
from support.accuracy import assert_accurate, exactly

pytestmark = [
    pytest.mark.usefixtures("own"),
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]


@pytest.fixture
def huge(launches):
    yield torch.randn(2**17 + 8, 128, 128, dtype=torch.bfloat16)
    torch.cuda.empty_cache()


def check_end(op, launches, entry, per_row, *others):
    launches.clear()
    got = op(*per_row, *others)
    assert launches[-1].entry == entry
    assert_accurate(got[-4:], exactly(op.reference, *(x[-4:] for x in per_row), *others))


def test_rows(launches, huge):
    check_end(ops.rms_norm, launches, "norm_rows", [huge])
    check_end(ops.rotary, launches, "rotary", [huge], huge[0], huge[1])


def test_products_and_attention(launches, policy, huge):
    check_end(ops.linear, launches, "gemm", [huge], huge[0])
    check_end(ops.attention, launches, "flash_attention", [huge[:, None]] * 3)
