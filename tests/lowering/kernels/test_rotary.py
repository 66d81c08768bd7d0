import pytest
import torch

from fusedk import ops
from support.accuracy import FLOATS, check, misaligned

pytestmark = pytest.mark.usefixtures("own")


def tables(*shape, dtype=torch.float32):
    return torch.randn(2, *shape, dtype=dtype).unbind()


@pytest.mark.parametrize("entries", [32, 64])
@pytest.mark.parametrize("pairing", ["halves", "adjacent", "adjacent_to_halves"])
def test_pairings(launches, pairing, entries):
    x = torch.randn(2, 5, 3, 64, dtype=torch.bfloat16).transpose(1, 2)
    check(ops.rotary, launches, ["rotary"], x, *tables(2, 1, 5, entries), pairing)


@pytest.mark.parametrize("dtype", FLOATS)
def test_part_of_each_head(launches, dtype):
    x = torch.randn(3, 7, 80, dtype=dtype)
    check(ops.rotary, launches, ["rotary"], x, *tables(7, 20, dtype=dtype), width=20)


@pytest.mark.parametrize("arrange", [misaligned, lambda x: x.mT.contiguous().mT])
def test_layouts(launches, arrange):
    check(ops.rotary, launches, ["rotary"], arrange(torch.randn(3, 7, 16)), *tables(7, 8))
