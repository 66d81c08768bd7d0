"""Cache writes that a rewrite can get silently wrong."""

import pytest


def write(cache, positions, new):
    cache[:, :, positions] = new
    return cache.sum(2)


def test_kv_write_interleaved_cache(t):
    def f(keys, values, positions, k, v):
        keys.index_copy_(2, positions, k)
        values[:, :, positions] = v
        return keys, values

    keys, values = t.randn(2, 2, 3, 8, 4).unbind(1)
    for positions in ([5, 0], [1, 7]):
        t.run(f, keys, values, t.tensor(positions), *t.randns(2, 2, 3, 2, 4))
    assert (t.fused, t.others) == ({"kv_write": 2}, [])


def test_kv_read_before_and_after_write(t):
    def f(cache, positions, new):
        view, old = cache[:, 0], cache[:, :, positions]
        cache[:, :, positions] = new
        return old, view * 2

    t.run(f, t.randn(1, 2, 8, 4), t.tensor([2, 6]), t.randn(1, 2, 2, 4))
    assert t.fused == {"kv_write": 1}
    assert t.missed == []


def test_kv_write_negative_and_out_of_range(t):
    """Index -1 is the last slot, not padding; an index past the end is an error."""
    cache, new = t.randn(1, 2, 12, 4)[:, :, :8], t.randn(1, 2, 2, 4)
    t.run(write, cache, t.tensor([-1, 3]), new)
    if t.device == "cpu":  # On CUDA, eager's own check ends the process's GPU context.
        with pytest.raises((IndexError, RuntimeError), match=r"out of (bounds|range)"):
            t.call(write, cache, t.tensor([3, 8]), new)
    assert t.fused == {"kv_write": 1}
    assert t.missed == []
