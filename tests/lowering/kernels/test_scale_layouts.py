import pytest
import torch

from fusedk import ops
from support.indexer import ints
from support.tables import each
from support.tensors import column_major

KERNEL = ["arrange_scales"]


def powers(*shape):
    return 2.0 ** torch.randint(-126, 128, shape)


def bytes_of(words):
    return words.contiguous().view(torch.uint8)


def test_aligned_size():
    sizes = [ops.aligned_size(*given) for given in ((0, 4), (5, 4), (8, 4), (17, 1), (9, 2))]
    assert sizes == [0, 8, 8, 32, 16]


def test_column_major(launches):
    scales = torch.randn(2, 6, 90)[..., ::3]
    for result in (ops.column_major_scales(scales), ops.column_major_scales.inline(scales)):
        assert torch.equal(result, scales) and result.stride() == (240, 1, 8)
    assert [launch.entry for launch in launches] == KERNEL


def test_packed(launches):
    scales = powers(2, 5, 6)
    words = ops.pack_scales(scales)
    assert [launch.entry for launch in launches] == KERNEL and words.stride() == (16, 1, 8)
    assert torch.equal(bytes_of(words)[..., :6], (scales.log2().round() + 127).byte())
    assert not bytes_of(words)[..., 6:].any()
    assert torch.equal(words, ops.pack_scales.inline(scales))


def test_each_group_starts_a_word(launches):
    scales, lengths = powers(10, 3), [640, 0, 128, 512]
    words = ops.pack_grouped_scales(scales, ints(*lengths), lengths)
    assert [launch.entry for launch in launches] == KERNEL
    parts = [ops.pack_scales.inline(part.T).T for part in scales.split([5, 1, 4])]
    assert torch.equal(words, torch.cat(parts))
    assert torch.equal(words, ops.pack_grouped_scales.inline(scales, ints(*lengths), lengths))


def test_zero_sizes(launches):
    for shape in ((0, 4), (4, 0), (0, 4, 4)):
        assert ops.column_major_scales(torch.ones(shape)).shape == shape
        assert ops.pack_scales(torch.ones(shape)).shape == (*shape[:-1], shape[-1] // 4)
    assert ops.pack_grouped_scales(torch.ones(0, 3), ints(0, 0), [0, 0]).shape == (0, 3)


@pytest.mark.parametrize("scale", [3.0, -2.0])
def test_other_numbers_are_not_packed(launches, survives_failure, scale):
    for pack in (ops.pack_scales, ops.pack_scales.inline):
        with pytest.raises(RuntimeError, match="not a power of two"):
            pack(torch.tensor([[1.0, scale]]))


@pytest.mark.parametrize("lengths", [(128, 384), (128, 100), (128, 128), (256, 128)], ids=str)
def test_lengths_that_do_not_fit_are_reported(launches, survives_failure, lengths):
    for pack in (ops.pack_grouped_scales, ops.pack_grouped_scales.inline):
        with pytest.raises((RuntimeError, IndexError), match="host_lengths differ"):
            pack(powers(3, 2), ints(*lengths), [384, 0])


def test_the_transform_follows_the_recipe_and_the_target(launches):
    of_rows, of_blocks = powers(130, 3), powers(2, 2, 3)

    def both(**options):
        a = ops.transform_scales(of_rows, 130, 300, (1, 128, 128), "a", **options)
        return a, ops.transform_scales(of_blocks, 130, 300, (128, 128), groups=2, **options)

    for a, b in (both(), both(target="float32")):
        assert torch.equal(a, of_rows) and a.stride() == (1, 132) and b is of_blocks
    a, b = both(target="packed")
    assert torch.equal(a, ops.pack_scales(of_rows))
    assert torch.equal(b, ops.pack_scales(of_blocks)[:, torch.arange(130) // 128])
    assert ops.transform_scales(b, 130, 300, (1, 128, 128), "b", groups=2) is b
    assert {launch.entry for launch in launches} == {*KERNEL}


@pytest.mark.parametrize("target", ["float32", "packed"])
def test_a_product_takes_what_the_transform_gives(launches, own, target):
    a, b = (
        ops.quantise(torch.randn(130, 256), (rows, 128), power_of_two=True) for rows in (1, 128)
    )
    wanted, got = torch.empty(2, 130, 130)
    ops.scaled_gemm(*a, *b, wanted)
    sa, sb = (
        ops.transform_scales(x[1], 130, 256, (1, 128, 128), name, target=target)
        for x, name in ((a, "a"), (b, "b"))
    )
    assert launches[-1].entry in KERNEL
    ops.scaled_gemm(a[0], sa, b[0], sb, got)
    assert launches[-1].entry == "gemm" and torch.equal(got, wanted)


@each(
    shape=({"depth": 128}, r"scales has shape \[6, 8\], expected \[6, 1\]"),
    dtype=({"scales": torch.ones(6, 8).half()}, "scales is float16"),
    unaligned=({"scales": column_major(torch.ones(6, 2).int())}, r"strides .* expected \[1, 8\]"),
    recipe=({"recipe": (0, 128)}, "recipe is"),
    no_operand=({"recipe": (1, 128, 128)}, "operand is None"),
    contradiction=({"operand": "a"}, "operand is given"),
    target=({"target": "hopper"}, "target is"),
)
def test_the_transform_says_what_it_expected(row):
    good = {"scales": torch.ones(6, 8), "rows": 6, "depth": 1024, "recipe": (1, 128)}
    with pytest.raises(ValueError, match=row[1]):
        ops.transform_scales(**good | row[0])


def test_a_compiled_transform_keeps_its_layout(t, launches, own):
    def transform(scales):
        return [ops.transform_scales(scales, 5, 768, (1, 128), target=x) for x in ("packed", None)]

    scales = powers(5, 6)
    results = t.call(transform, scales)
    assert [launch.entry for launch in launches] == 2 * KERNEL
    for got, wanted in zip(results, transform(scales), strict=True):
        assert torch.equal(got, wanted) and got.stride() == wanted.stride() == (1, 8)
