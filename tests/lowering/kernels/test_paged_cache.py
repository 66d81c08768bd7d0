import pytest
import torch

from fusedk import ops
from fusedk.lowering.kernels.rotary import launch
from support.accuracy import assert_accurate, misaligned
from support.paged import E4M3, FNUZ, caches, write_arguments
from support.tables import each
from support.tensors import BF16, F16, F32, twins

pytestmark = pytest.mark.usefixtures("own")


def assert_stored(got, wanted):
    """A number that is rounded thrice may rarely come out a step away."""
    step = 4 * torch.finfo(got.dtype).eps if got.itemsize > 1 else 0.13
    got, wanted = got.float(), wanted.float()
    torch.testing.assert_close(got, wanted, rtol=step, atol=step * float(wanted.abs().mean()))
    assert step < 1e-5 or (got != wanted).float().mean() < 0.01


@each(
    shuffled_in_three_axes=(
        {"dtype": BF16, "cached": BF16, "shuffled": True, "width": 128, "axes": 3},
        {"sections": [24, 21, 19], "interleaved": True},
    ),
    partial_in_8_bits=(
        {"dtype": F16, "cached": E4M3, "width": 256, "rotated": 48, "axes": 2},
        {"sections": [5, 19], "pairing": "adjacent"},
    ),
    shuffled_in_8_bits=({"dtype": F32, "cached": FNUZ, "shuffled": True}, {"key_weight": None}),
)
def test_write(launches, monkeypatch, row):
    monkeypatch.setattr(launch, "_THREADS_TO_FILL", 0)
    given = write_arguments(**row[0]) | row[1]
    (twin,) = twins([given])
    assert_stored(ops.rotary_cache_write(**given), ops.rotary_cache_write.reference(**twin))
    assert [(x.entry, x.constants["REPEATS"]) for x in launches] == [("rotary", 2)]
    for name in ops.rotary_cache_write.writes:
        assert_stored(given[name], twin[name])


def test_a_write_alone_rounds_as_torch_does(launches):
    cache, values = misaligned(torch.randn(2, 5, 6).to(E4M3)), 40 * torch.randn(2, 3, 6)
    values[0, 0, :2] = torch.tensor([torch.nan, -torch.inf])
    args, wanted = (1, torch.tensor([4, -5, 2]), values, True, torch.tensor(0.11)), cache.clone()
    ops.cache_write(cache, *args)
    ops.cache_write.reference(wanted, *args)
    assert [launch.entry for launch in launches] == ["rotary"]
    torch.testing.assert_close(cache.float(), wanted.float(), rtol=0, atol=0, equal_nan=True)


@each(
    shuffled=(BF16, {"dtype": BF16, "shuffled": True, "page": 32}, 1, {}),
    in_8_bits=(BF16, {"dtype": E4M3, "page": 5}, 3, {"window": 20, "soft_cap": 2.0}),
    shuffled_in_8_bits=(F32, {"dtype": FNUZ, "shuffled": True, "width": 32}, 2, {}),
)
def test_attention(launches, row):
    """The sequences are empty, have pages outside the cache, and run past the table."""
    dtype, layout, queries, options = row
    stored, columns = caches(**layout), 70 // layout.get("page", 16) + 1
    table, lengths = torch.randint(3, (4, columns)), torch.tensor([0, 37, 70, 1000]).int()
    table[2, :2] = torch.tensor([-1, 3])
    query = torch.randn(4, 4, queries, layout.get("width", 64), dtype=dtype)
    args = query, *stored, table, lengths, torch.tensor(0.7), torch.tensor(3.0), torch.randn(4)
    got = ops.paged_attention(*args, **options)
    assert [launch.entry for launch in launches] == ["decode_attention"]
    assert_accurate(
        got, ops.paged_attention.reference(query.float(), *args[1:], **options).double()
    )

    table[1], lengths[1] = 0, 3
    wanted = ops.paged_attention(*args, **options)[1]
    for cache in stored:
        cache[1:] = torch.nan
    for cache in stored if "shuffled" not in layout else ():
        cache[0, 3:] = torch.nan
    assert torch.equal(ops.paged_attention(*args, **options)[1], wanted)
