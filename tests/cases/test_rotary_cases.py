"""Rotations that a rewrite can get silently wrong.

The tables are random: nothing makes their two halves equal.
"""

import torch

from support.formulas import rotary
from support.tensors import BF16


def test_rotary_forms(t):
    def f(x, y, cos, sin):
        pairs = torch.stack((-y[..., 1::2], y[..., ::2]), -1).flatten(-2)
        return rotary(x, cos, sin), y * cos + pairs * sin

    t.run(f, *t.randns(2, 2, 3, 5, 8, grad=True), *t.randns(2, 5, 8))
    assert (t.fused, t.others) == ({"rotary": 2}, [])
    assert [call["pairing"] for call in t.arguments] == ["halves", "adjacent"]


def test_rotary_other_sign(t):
    def f(x, cos, sin):
        low, high = x.chunk(2, -1)
        return (
            x * cos + torch.cat((high, -low), -1) * sin,
            x * cos + torch.cat((-low, high), -1) * sin,
            x * cos - torch.cat((-high, low), -1) * sin,
        )

    t.run(f, t.randn(2, 2, 4, 8), *t.randns(2, 4, 8))
    assert t.fused == {"rotary": 2}
    assert t.missed == [
        "it does not pair the first half with the second, or even channels with odd"
    ]


def test_rotary_table_broadcasts(t):
    for shape in [(4, 1, 4, 8), (4, 1, 8), (1, 8)]:
        t.run(rotary, t.randn(4, 4, 4, 8), *t.randns(2, *shape), dynamic=False)
        assert (t.fused, t.others) == ({"rotary": 1}, [])


def test_rotary_partial_single_head(t):
    def f(q, k, cos, sin):
        q, k = q.transpose(1, 2), k.transpose(1, 2)
        return torch.cat((rotary(q[..., :6], cos, sin), q[..., 6:]), -1), rotary(k, cos, sin)

    q, k = t.randn(1, 5, 3, 16, dtype=BF16), t.randn(1, 5, 1, 6, dtype=BF16)
    t.run(f, q, k, *t.randns(2, 5, 6, dtype=BF16))
    assert t.fused == {"rotary": 2}
    assert t.missed == []
    assert [call["width"] for call in t.arguments] == [6, None]
