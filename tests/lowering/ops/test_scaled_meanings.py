"""The block-scaled products beside the unquantised ones, and beside sums written out."""

import pytest
import torch

from fusedk import ops
from fusedk.lowering.checks import ArgumentError
from support.tensors import BF16


@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize(
    ("formats", "limit"), [(("fp8", "fp8"), 0.001), (("fp8", "fp4"), 0.01), (("fp4", "fp4"), 0.02)]
)
def test_the_distance_from_the_unquantised_product(t, formats, limit, power_of_two):
    x, weight, out = t.randn(200, 1024), t.randn(256, 1024), t.randn(200, 256).to(BF16)
    blocks = [(1, 32) if format == "fp4" else (1, 128) for format in formats]
    a, b = map(ops.quantise, (x, weight), blocks, formats, [power_of_two] * 2)
    ops.scaled_gemm(*a, *b, out, a_recipe=blocks[0], b_recipe=blocks[1])
    wanted, got = x.double() @ weight.double().T, out.double()
    assert (
        limit / 4 < (got - wanted).square().sum() / (got.square() + wanted.square()).sum() < limit
    )


def test_each_block_has_its_own_scale(t):
    a, b = (t.tensor([[1.0] * 256] * rows).to(torch.float8_e4m3fn) for rows in (2, 129))
    a_scales, b_scales = t.tensor([[1.0, 2.0], [3.0, 4.0]]), t.tensor([[1.0, 10.0], [100.0, 0.0]])
    ops.scaled_gemm(a, a_scales, b, b_scales, out := t.randn(2, 129))
    assert (out[:, 127:] / 128).tolist() == [[21, 100], [43, 300]]


def test_packed_scales_have_the_first_exponent_lowest(t):
    a = t.tensor([[1.0] * 128 + [0.0] * 128, [0.0] * 128 + [1.0] * 128]).to(torch.float8_e4m3fn)
    words = t.tensor([[126 | 129 << 8]] * 2, torch.int32)
    ops.scaled_gemm(a, words, a, words, out := t.randn(2, 2))
    assert (out / 128).tolist() == [[0.25, 0], [0, 16]]


def test_both_forms_of_a_recipe_are_refused(t):
    a, out = ops.quantise(t.randn(4, 128)), t.randn(4, 4)
    with pytest.raises(ArgumentError, match="either recipe, or both a_recipe and b_recipe"):
        ops.scaled_gemm(*a, *a, out, recipe=(1, 1, 128), a_recipe=(1, 128), b_recipe=(1, 128))
