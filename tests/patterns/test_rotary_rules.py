"""The tables are random, so a rule that assumed anything of them would show."""

import einops
import pytest
import torch

from support.formulas import rotary
from support.tables import each, in_both_settings
from support.tensors import BF16


def turned(x):
    a, b = x.chunk(2, -1)
    return torch.cat((-b, a), dim=-1)


def turned_neighbours(x):
    return torch.stack((-x[..., 1::2], x[..., ::2]), -1)


def turned_with_einops(x):
    a, b = einops.rearrange(x, "... (d r) -> ... d r", r=2).unbind(-1)
    return einops.rearrange(torch.stack((-b, a), -1), "... d r -> ... (d r)")


def turned_by_assignment(x):
    y = torch.zeros_like(x)
    y[..., 0::2] = -x[..., 1::2]
    y[..., 1::2] = x[..., 0::2]
    return y


@in_both_settings
@each(
    slices=(rotary, "halves"),
    chunks=(lambda x, cos, sin: sin * turned(x) + cos * x, "halves"),
    in_float32=(lambda x, c, s: (x.float() * c + turned(x.float()) * s).to(x.dtype), "halves"),
    neighbours=(lambda x, c, s: x * c + turned_neighbours(x).flatten(-2) * s, "adjacent"),
    reshaped_as=(lambda x, c, s: x * c + turned_neighbours(x).reshape_as(x) * s, "adjacent"),
    with_einops=(lambda x, cos, sin: x * cos + turned_with_einops(x) * sin, "adjacent"),
    by_assignment=(lambda x, cos, sin: x * cos + turned_by_assignment(x) * sin, "adjacent"),
)
def test_full_tables(t, row, kind, dynamic):
    t.run(row[0], t.randn(2, 3, 5, 8, **kind), *t.randns(2, 5, 8, **kind), dynamic=dynamic)
    assert (t.fused, t.others, t.arguments[0]["pairing"]) == ({"rotary": 1}, [], row[1])


def products(a, b, cos, sin):
    return a * cos - b * sin, a * sin + b * cos


def halves(x, cos, sin):
    return torch.cat(products(*x.chunk(2, -1), cos, sin), -1)


def backwards(x, cos, sin):
    a, b = x.split(x.size(-1) // 2, 3)
    return torch.cat([a * cos + b * sin, a * (-sin) + b * cos], 3)


def unflattened(x, cos, sin):
    pairs = x.float().reshape(*x.shape[:-1], -1, 2)
    return torch.stack(products(pairs[..., 0], pairs[..., 1], cos, sin), -1).flatten(3).type_as(x)


def assigned(x, cos, sin):
    y = torch.empty_like(x)
    y[..., 0::2], y[..., 1::2] = products(x[..., 0::2], x[..., 1::2], cos, sin)
    return y


def assigned_halves(x, cos, sin):
    y, half = x.clone(), x.shape[-1] // 2
    y[..., :half] = x[..., :half] * cos - x[..., half:] * sin
    y[..., half:] = x[..., half:] * cos + x[..., :half] * sin
    return y


def sorted_out(x, cos, sin):
    return torch.cat(products(x[..., ::2], x[..., 1::2], cos, sin), -1)


def complex_product(x, cos, sin):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * torch.complex(cos.float(), sin.float())).flatten(3).type_as(x)


@in_both_settings
@each(
    halves=(halves, "halves"),
    backwards=(backwards, "halves"),
    unflattened=(unflattened, "adjacent"),
    assigned=(assigned, "adjacent"),
    assigned_halves=(assigned_halves, "halves"),
    sorted_out=(sorted_out, "adjacent_to_halves"),
    complex_product=(complex_product, "adjacent"),
)
def test_tables_of_pairs(t, row, kind, dynamic):
    t.run(row[0], t.randn(2, 3, 5, 8, **kind), *t.randns(2, 5, 4, **kind), dynamic=dynamic)
    assert (t.fused, t.arguments[0]["pairing"]) == ({"rotary": 1}, row[1])
    assert not {"mul", "cat", "stack", "copy_"} & set(t.others)


@each(
    rest_follows=(lambda x: x[..., 4:], 4),
    rest_is_elsewhere=(lambda x: x[..., 2:6], None),
)
def test_partial_rotation(t, row):
    rest, width = row

    def f(x, cos, sin):
        return torch.cat((rotary(x[..., :4], cos, sin), rest(x)), -1)

    t.run(f, t.randn(2, 5, 8, grad=True), *t.randns(2, 5, 4))
    assert (t.fused, t.arguments[0]["width"]) == ({"rotary": 1}, width)


@pytest.mark.parametrize(("source", "others"), [(0, []), (1, ["cat"])])
def test_an_empty_rest_is_dropped_if_it_is_part_of_the_rotated_tensor(t, source, others):
    def f(cos, sin, *xs):
        return torch.cat((rotary(xs[0][..., :8], cos, sin), xs[source][..., 8:]), -1)

    t.run(f, *t.randns(2, 5, 8), *t.randns(2, 2, 5, 8, grad=True))
    assert (t.fused, t.others) == ({"rotary": 1}, others)


def test_float32_tables_beside_16_bit_rows(t):
    t.run(lambda *xs: rotary(*xs).to(BF16), t.randn(2, 5, 8, dtype=BF16), *t.randns(2, 5, 8))
    assert (t.fused, t.others) == ({"rotary": 1}, [])


@each(
    uneven_parts=lambda x, y, c, s: x * c + torch.cat((-x[..., 3:], x[..., :3]), -1) * s,
    halves_of_rows=lambda x, y, c, s: x * c + torch.cat((-x[4:], x[:4]), 0) * s,
    another_tensor=lambda x, y, c, s: y * c + turned(x) * s,
    mixed_orders=lambda x, y, c, s: x * c + torch.cat((-x[:, 1::2], x[:, ::2]), -1) * s,
    unsigned=lambda x, y, c, s: x * c + x.roll(4, -1) * s,
)
def test_other_shuffles_are_not_fused(t, row):
    t.run(row, *t.randns(4, 8, 8))
    assert t.fused == {}


def by_matrices(x, matrices, second=1):
    pairs = x.float().reshape(*x.shape[:-1], -1, 1, 2)
    y = matrices[..., 0] * pairs[..., 0] + matrices[..., second] * pairs[..., 1]
    return y.reshape(x.shape).type_as(x)


@in_both_settings
def test_any_matrix_for_each_pair_with_tables_made_once(t, kind, dynamic):
    def both(q, k, matrices):
        return by_matrices(q, matrices), by_matrices(k, matrices)

    t.run(both, *t.randns(2, 2, 3, 5, 16, **kind), t.randn(5, 8, 2, 2), dynamic=dynamic)
    assert (t.fused, sorted(t.others)) == ({"rotary": 2}, ["neg", "stack", "stack"])


def test_one_column_of_the_matrices_used_twice_stays(t):
    t.run(lambda x, m: by_matrices(x, m, 0), t.randn(3, 5, 16), t.randn(5, 8, 2, 2))
    assert t.ops == []


@pytest.mark.parametrize(("start", "fused"), [(8, True), (6, False)])
def test_the_last_channels_alone(t, start, fused):
    def turn(x, cos, sin):
        tail = x[..., 8:]
        turned = tail * cos + torch.cat((-tail[..., 4:], tail[..., :4]), -1) * sin
        return torch.cat((x[..., :start], turned), -1)

    t.run(turn, t.randn(2, 3, 5, 16), *t.randns(2, 5, 8))
    assert t.ops == ["rotary"] and t.arguments[0]["last"] == fused == ("cat" not in t.others)
