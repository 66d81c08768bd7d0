import subprocess
import sys

import pytest
import torch

from fusedk.lowering import ops
from support.accuracy import check

pytestmark = pytest.mark.usefixtures("own")


def check_writes(op, launches, kernel, cache, *args):
    expected = cache.clone()
    want = op.reference(expected, *args)
    got = op(cache, *args)
    assert [launch.entry for launch in launches] == [kernel]
    assert torch.equal(cache, expected)
    assert want is None or torch.equal(got, want)


@pytest.mark.parametrize("axis", [1, 2, -1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_write(launches, dtype, axis):
    cache = torch.randn(2, 6, 9, 16, dtype=dtype)
    values = torch.randn_like(cache.narrow(axis, 0, 3))
    check_writes(
        ops.cache_write, launches, "copy_rows", cache, axis, torch.tensor([5, 0, 2]), values
    )


def test_write_counts_negative_positions_from_the_end(launches):
    positions = torch.tensor([-1, 1], dtype=torch.int32)
    cache, values = torch.randn(4, 8), torch.randn(2, 8)
    check_writes(ops.cache_write, launches, "copy_rows", cache, 0, positions, values, True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a device-side assertion ends the context")
@pytest.mark.parametrize("position", [4, -1, 2**40])
def test_a_position_out_of_range_writes_nothing(launches, position):
    memory = torch.zeros(12, 8)
    with pytest.raises(RuntimeError, match="a cache position is out of range"):
        ops.cache_write(memory[4:8], 0, torch.tensor([position]), torch.ones(1, 8))
    assert not memory.any()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_position_out_of_range_stops_the_gpu():
    program = (
        "import torch, fusedk; torch.set_default_device('cuda');"
        "fusedk.ops.cache_write(torch.zeros(4, 8), 0, torch.tensor([4]), torch.ones(1, 8));"
        "torch.cuda.synchronize()"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode and "a cache position is out of range" in done.stderr


# A block moves 1,024 slots of a strip at once.
@pytest.mark.parametrize("slots", [1, 5, 1025])
def test_roll(launches, slots):
    cache = torch.randn(2, slots, 16, dtype=torch.bfloat16)
    check_writes(ops.cache_roll, launches, "roll_slots", cache, 1, torch.randn_like(cache[:, :1]))


def test_append(launches):
    cache, values = torch.randn(2, 3, 5, 8), torch.randn(2, 2, 3, 8).transpose(1, 2)
    check(ops.cache_append, launches, ["copy_rows"] * 2, cache, 2, values)


def test_claim(launches):
    check_writes(ops.claim_slots, launches, "claim_slots", torch.tensor([7]), 40)
