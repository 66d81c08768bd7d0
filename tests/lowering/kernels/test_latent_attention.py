import pytest
import torch

from fusedk.lowering import ops
from support.accuracy import assert_accurate, exactly
from support.tables import each
from support.tensors import BF16, F16


def expanded(query, rotated_query, latent, rotated_key, key_weight, value_weight, **options):
    keys = torch.cat((latent @ key_weight.mT, rotated_key.expand(-1, len(key_weight), -1, -1)), -1)
    queries = torch.cat((query, rotated_query), -1)
    return ops.attention.reference(queries, keys, latent @ value_weight.mT, **options)


def filled(*lengths, slots):
    return (torch.arange(slots) < torch.tensor(lengths)[:, None])[:, None, None]


@each(
    one_query=lambda: (BF16, 16, 1, 33, (512, 64), {}),
    static_cache=lambda: (BF16, 3, 1, 300, (64, 16), {"mask": filled(0, 270, slots=300)}),
    drafted=lambda: (F16, 6, 3, 70, (128, 32), {"mask": torch.rand(2, 1, 3, 70) < 0.3}),
    biased=lambda: (BF16, 2, 2, 40, (64, 16), {"bias": torch.randn(2, 2, 2, 40)}),
)
def test_it_agrees_with_the_expanded_form(launches, runtime, row):
    if not runtime.device.architecture.tensor_cores:
        pytest.skip("it needs mma.sync")
    dtype, heads, queries, keys, (rank, rotated), options = row()
    query = torch.randn(2, queries, heads, 16 + rotated, dtype=dtype).transpose(1, 2)
    cache = torch.randn(2, 1, keys, rank + rotated, dtype=dtype)
    weights = (torch.randn(heads, 40, rank) / rank**0.5).to(dtype).split([16, 24], 1)
    given = *query.split([16, rotated], -1), *cache.split([rank, rotated], -1), *weights
    got = ops.latent_attention(*given, scale=0.2, **options)
    assert "latent_attention" in [launch.entry for launch in launches]
    assert_accurate(got, exactly(expanded, *given, scale=0.2, **options), slack=2)


def test_one_block_walks_a_long_cache_with_gaps(launches, runtime, monkeypatch):
    if not runtime.device.architecture.tensor_cores:
        pytest.skip("it needs mma.sync")
    monkeypatch.setattr("fusedk.lowering.kernels.attention.latent._MOST_SPLITS", 1)
    mask = torch.zeros(3200, dtype=torch.bool)
    mask[[5, 40, 2100, 3199]] = True
    shapes = [(1, 2, 1, 16)] * 2 + [(1, 1, 3200, 64), (1, 1, 3200, 16)] + [(2, 16, 64)] * 2
    given = [torch.randn(shape, dtype=BF16) for shape in shapes]
    got = ops.latent_attention(*given, scale=0.02, mask=mask)
    assert "latent_attention" in [launch.entry for launch in launches]
    assert_accurate(got, exactly(expanded, *given, scale=0.02, mask=mask), slack=2)
