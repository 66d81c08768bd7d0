"""The references of the rotary and paged ops, beside their formulas written out by element."""

import random
from itertools import product

import pytest
import torch
import torch.nn.functional as F

from fusedk import ops
from fusedk.lowering.checks import ArgumentError
from fusedk.lowering.ops.overlap import expect_apart, overlap
from support.paged import E4M3, FNUZ, caches, write_arguments
from support.tables import each
from support.tensors import assert_agrees


def turned(row, cos, sin, adjacent=False, width=None, last=False):
    width = width or len(row)
    first, y = len(row) - width if last else 0, row.clone()
    for i in range(width // 2):
        a, b = (2 * i, 2 * i + 1) if adjacent else (i, i + width // 2)
        of_a, of_b = (a, b) if len(cos) == width else (i, i)
        y[first + a] = row[first + a] * cos[of_a] - row[first + b] * sin[of_a]
        y[first + b] = row[first + b] * cos[of_b] + row[first + a] * sin[of_b]
    return y


@pytest.mark.parametrize(("adjacent", "entries", "last"), list(product((0, 1), (2, 4), (0, 1))))
def test_pairs_entries_and_placement(adjacent, entries, last):
    x, angles = torch.randn(6), torch.randn(entries)
    options = {"pairing": ("halves", "adjacent")[adjacent], "width": 4, "last": bool(last)}
    wanted = turned(x, angles.cos(), angles.sin(), adjacent, 4, last)
    assert_agrees(ops.rotary(x, angles=angles, **options), wanted)
    assert_agrees(ops.rotary(x, angles.cos(), angles.sin(), **options), wanted)


@each(
    positions=({"positions": [2, -1, 3, 0, 1]}, [2, None, None, 0, 1]),
    offsets=({"positions": [2, -1, 3, 0, 1], "offsets": [1, 1, -1, -1, 0]}, [None, 0, 2, None, 1]),
    packed=({"boundaries": [0, 1, 1, 5]}, [0, 0, 1, 2, None]),
    partly_packed=({"boundaries": [1, 3]}, [None, 0, 1, None, None]),
)
def test_each_token_finds_its_row_or_is_skipped(row):
    indices, rows = {name: torch.tensor(x) for name, x in row[0].items()}, row[1]
    x, (cos, sin) = torch.randn(5, 1, 4), torch.randn(2, 3, 4)
    wanted = [
        y if at is None else turned(y, cos[at], sin[at]) for (y,), at in zip(x, rows, strict=True)
    ]
    ops.rotary_in_place(x, None, cos, sin, **indices)
    assert_agrees(x[:, 0], torch.stack(wanted))


def test_an_image_turns_by_row_and_by_column():
    x, (cos, sin), (across_cos, across_sin) = (
        torch.randn(1, 6, 1, 8),
        *torch.randn(2, 5, 4).split([2, 3], 1),
    )
    y = ops.rotary(x, cos, sin, column_cos=across_cos, column_sin=across_sin)
    for token, (row, column) in enumerate(product(range(2), range(3))):
        first, second = x[0, token, 0].chunk(2)
        halves = (
            turned(first, cos[row], sin[row]),
            turned(second, across_cos[column], across_sin[column]),
        )
        assert_agrees(y[0, token, 0], torch.cat(halves))


@pytest.mark.parametrize("pairing", ["halves", "adjacent", "adjacent_to_halves"])
@pytest.mark.parametrize("backward", [False, True])
def test_the_gradient_is_the_transpose(pairing, backward):
    heads, tables = torch.randn(2, 3, 2, 8, requires_grad=True), torch.randn(2, 4, 6)
    options = {"positions": torch.tensor([3, 9, 0]), "last": True, "backward": backward}
    seeds = tuple(torch.randn_like(heads))
    ours, wanted = (
        torch.autograd.grad(pair(*heads, *tables, pairing, 6, **options), heads, seeds)[0]
        for pair in (ops.rotary_pair, ops.rotary_pair.reference)
    )
    assert_agrees(ours, wanted)


@pytest.mark.parametrize(("dtype", "shuffled"), [(torch.float32, 0), (E4M3, 1), (FNUZ, 1)])
@each(chunked=(False, [0, 0, 0, 1, 1, 2]), interleaved=(True, [0, 1, 2, 0, 1, 0]))
def test_the_fused_write(row, dtype, shuffled):
    given = write_arguments(torch.float32, dtype, shuffled, width=16, rotated=12, axes=3)
    before = {name: given[name].clone() for name in ("key_cache", "value_cache")}
    query = ops.rotary_cache_write(**given, sections=[3, 2, 1], interleaved=row[0])
    largest = {E4M3: 448, FNUZ: 240}.get(dtype)
    for token, slot in enumerate(given["slots"].tolist()):
        rows = given["positions"][row[1], token]
        found = bool(((rows >= 0) & (rows < len(given["table"]))).all())
        heads = given["qkv"][token].clone()
        for head, weight in enumerate(4 * ["query_weight"] + 2 * ["key_weight"]):
            heads[head] = F.rms_norm(heads[head], [16], given[weight], 1e-6)
            if found:
                cos, sin = (given["table"][rows, torch.arange(6) + half] for half in (0, 6))
                heads[head] = turned(heads[head], cos, sin, width=12)
        assert_agrees(query[token], heads[:4])
        for name, x in (
            (("key", heads[4:6]), ("value", heads[6:])) if found and 0 <= slot < 48 else ()
        ):
            x = (x / given[f"{name}_scale"]).clamp(-largest, largest).to(dtype) if largest else x
            assert_agrees(given[f"{name}_out"][token].float(), x.float())
            cache, (page, at) = before[f"{name}_cache"], divmod(slot, 16)
            if not shuffled:
                cache[page, at] = x
            elif name == "key":
                cache[page, :, 0, at] = x
            else:
                cache[page, :, 0, :, at] = x
    for name, wanted in before.items():
        assert_agrees(given[name].float(), wanted.float())


@pytest.mark.parametrize("shuffled", [False, True])
def test_attention_reads_what_was_written(shuffled):
    """Runs of four slots and of four channels. The slots that were not written hold NaN."""
    stored = [x.fill_(torch.nan) for x in caches(torch.float32, shuffled, width=8)]
    qkv, pages, token = torch.randn(21, 8, 8), torch.tensor([[2, 0, -1]]), torch.arange(21)
    slots, no_turn = 16 * pages[0, token // 16] + token % 16, torch.tensor([[1.0, 0.0]])
    query = ops.rotary_cache_write(qkv, no_turn, 0 * token, *stored, slots)
    query = query[None, -2:].transpose(1, 2)
    got = ops.paged_attention(query, *stored, pages, torch.tensor([21]), window=18)
    key, value = qkv[None, :, 4:].transpose(1, 2).chunk(2, 1)
    mask = torch.ones(21, 21, dtype=torch.bool).tril().triu(-17)[-2:]
    assert_agrees(got, F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True))


def test_overlap_is_exact():
    memory, draw = torch.arange(128), random.Random(0).randrange
    for _ in range(300):
        a, b = (
            memory.as_strided([draw(1, 4) for _ in "abc"], [draw(1, 14) for _ in "abc"], draw(20))
            for _ in range(2)
        )
        assert overlap(a, b) == bool(torch.isin(a.flatten(), b.flatten()).any())
        if len(a.unique()) == a.numel():
            expect_apart({"a": a}, ["a"])
        else:
            with pytest.raises(ArgumentError, match="elements of a overlap"):
                expect_apart({"a": a}, ["a"])


@each(
    odd_width=(lambda x: {"width": 7}, "width is 7, expected an even number"),
    same_heads=(lambda x: {"key": x[:, 2:4]}, "query overlaps key"),
    table_in_heads=(lambda x: {"cos": x[:, :1]}, "query overlaps cos"),
    reordering=(lambda x: {"pairing": "adjacent_to_halves"}, "pairing is"),
    two_sources=(lambda x: {"angles": torch.ones(8)}, "the tables are"),
    offsets_alone=(lambda x: {"offsets": torch.zeros(4).long()}, "offsets need positions"),
    too_few_positions=(lambda x: {"positions": torch.zeros(3).long()}, "positions has shape"),
    image_of_other_size=(
        lambda x: dict.fromkeys(("column_cos", "column_sin"), torch.ones(3, 4)),
        r"query has shape \[4, 3, 8\], expected \[batch, 3,",
    ),
)
def test_bad_rotations_are_refused(row):
    x = torch.randn(4, 5, 8)
    given = {"query": x[:, :3], "key": x[:, 3:], "cos": torch.ones(1, 8), "sin": torch.ones(1, 8)}
    with pytest.raises(ArgumentError, match=f"^rotary_in_place: {row[1]}"):
        ops.rotary_in_place(**given | row[0](x))


@each(
    odd_width=(lambda given: {"table": given["table"][:, :7]}, "table has the rotary width 7"),
    sections=(lambda _: {"sections": [3, 3]}, r"sections are \[3, 3\], which do not add up to 8"),
    no_sections=(lambda given: {"positions": given["positions"][None]}, "positions has several"),
    one_cache=(lambda given: {"value_cache": given["key_cache"]}, "key_cache overlaps value_cache"),
    no_queries=(lambda given: {"qkv": given["qkv"][:, 4:]}, "qkv has 4 heads"),
    short_pages=(lambda _: {"key_cache": torch.ones(3, 2, 4, 6, 4)}, "key_cache is shuffled"),
)
def test_bad_writes_are_refused(row):
    given = write_arguments(torch.float32, torch.float32, width=16)
    with pytest.raises(ArgumentError, match=f"^rotary_cache_write: {row[1]}"):
        ops.rotary_cache_write(**given | row[0](given))
