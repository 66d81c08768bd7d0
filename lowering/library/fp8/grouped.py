"""The block-scaled forms of the grouped GEMMs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.checks import expect, expect_choice, expect_tensor
from fusedk.lowering.library.fp8.operands import Recipe, check_operands, operands_in
from fusedk.lowering.ops import grouped
from fusedk.lowering.ops.blocks import EXPONENTS, FP8, Scaled, powers_in
from fusedk.lowering.ops.definition import Op, op
from fusedk.lowering.ops.grouped import ALIGNMENT
from fusedk.lowering.shapes import ceil_div


def grouped_operands(given: dict[str, Any]) -> tuple[Scaled, Scaled]:
    return operands_in(given, 3 if "counts" in given else 2, 3)


def _checked_as(plain: Op[..., None], sizes: str) -> Any:
    def check(**given: Any) -> None:
        expect_choice("layout", given.get("layout", "nt"), ["nt", "nn"])
        a, b = grouped_operands(given)
        check_operands(a, b)
        out = given["out"]
        expect_tensor("out", out, out.shape)
        plain.check(plain.bind(a.outline(out.dtype), b.outline(out.dtype), out, given[sizes]))

    return check


@op(_checked_as(grouped.grouped_gemm, "groups"), writes=["out"], traceable=False)
def scaled_grouped_gemm(
    a: Tensor,
    a_scales: Tensor,
    b: Tensor,
    b_scales: Tensor,
    out: Tensor,
    groups: Tensor,
    layout: str = "nt",
    recipe: Recipe = None,
    a_recipe: Recipe = None,
    b_recipe: Recipe = None,
) -> None:
    """`grouped_gemm` of the operands of a `scaled_gemm`."""
    x, weight = map(Scaled.values, grouped_operands(locals()))
    grouped.grouped_gemm.reference(x, weight, out, groups)


@op(_checked_as(grouped.prefix_grouped_gemm, "ends"), writes=["out"], traceable=False)
def scaled_prefix_grouped_gemm(
    a: Tensor,
    a_scales: Tensor,
    b: Tensor,
    b_scales: Tensor,
    out: Tensor,
    ends: Tensor,
    layout: str = "nt",
    expected_rows: int | None = None,
    recipe: Recipe = None,
    a_recipe: Recipe = None,
    b_recipe: Recipe = None,
) -> None:
    """`prefix_grouped_gemm` of the operands of a `scaled_gemm`."""
    x, weight = map(Scaled.values, grouped_operands(locals()))
    grouped.prefix_grouped_gemm.reference(x, weight, out, ends)


@op(_checked_as(grouped.masked_grouped_gemm, "counts"), writes=["out"], traceable=False)
def scaled_masked_grouped_gemm(
    a: Tensor,
    a_scales: Tensor,
    b: Tensor,
    b_scales: Tensor,
    out: Tensor,
    counts: Tensor,
    expected_rows: int | None = None,
    recipe: Recipe = None,
    a_recipe: Recipe = None,
    b_recipe: Recipe = None,
) -> None:
    """`masked_grouped_gemm` of the operands of a `scaled_gemm`."""
    x, weight = map(Scaled.values, grouped_operands(locals()))
    grouped.masked_grouped_gemm.reference(x, weight, out, counts)


def depth_of(x: Tensor, rows: Any, layout: str) -> Any:
    """The K of all the groups together."""
    return x.shape[0] if layout == "tn" else x.shape[0] // max(rows, 1)


def _check_k_grouped(layout: str, **given: Any) -> None:
    expect_choice("layout", layout, ["tn", "nt"])
    out, host_lengths = given["out"], given["host_lengths"]
    expect_tensor("out", out, ["groups", "m", "n"], [torch.float32])
    expect_tensor("a", given["a"], ["k", "m"] if layout == "tn" else ["m * k"], [FP8])
    depth, outlines = depth_of(given["a"], out.shape[1], layout), []
    expect(depth % ALIGNMENT == 0, f"a sums over {depth} numbers, not a multiple of {ALIGNMENT}")
    for name, rows in zip("ab", out.shape[1:], strict=True):
        x, scales = given[name], given[f"{name}_scales"]
        expect_tensor(name, x, [depth, rows] if layout == "tn" else [rows * depth], [FP8])
        count = depth // ALIGNMENT
        if scales.dtype == EXPONENTS:
            words = host_lengths and sum(ceil_div(n, 4 * ALIGNMENT) for n in host_lengths)
            count = "words" if words is None else words
        shape = [count, rows] if layout == "tn" else [rows, count]
        expect_tensor(f"{name}_scales", scales, shape, [torch.float32, EXPONENTS])
        outlines.append(out.new_empty(()).expand(depth, rows))
    plain = grouped.k_grouped_gemm
    plain.check(plain.bind(*outlines, out, given["lengths"], given["addend"], host_lengths))


def _stacked(x: Tensor, scales: Tensor, rows: int, lengths: list[int], layout: str) -> Tensor:
    """Dequantise all the groups into one matrix, [K, row]."""
    depth, scales = sum(lengths), scales.T if layout == "tn" else scales
    if layout == "nt":
        parts = x.float()[: rows * depth].split([rows * n for n in lengths])
        x = torch.cat([part.view(rows, n).T for part, n in zip(parts, lengths, strict=True)])
    if scales.dtype == EXPONENTS:
        words = [ceil_div(n, 4 * ALIGNMENT) for n in lengths]
        if sum(words) > scales.shape[1]:
            raise IndexError(f"the groups need {sum(words)} words of scales for each row")
        pairs = zip(scales[:, : sum(words)].split(words, 1), lengths, strict=True)
        scales = torch.cat([powers_in(part)[:, : n // ALIGNMENT] for part, n in pairs], 1)
    return Scaled(x[:depth].T, scales, block=(1, ALIGNMENT)).values().T


@op(_check_k_grouped, writes=["out"], traceable=False)
def scaled_k_grouped_gemm(
    a: Tensor,
    a_scales: Tensor,
    b: Tensor,
    b_scales: Tensor,
    out: Tensor,
    lengths: Tensor,
    addend: Tensor | None = None,
    host_lengths: Sequence[int] | None = None,
    layout: str = "tn",
) -> None:
    """`k_grouped_gemm` of fp8 operands, with the recipe `(1, 1, 128)`.

    UE8M0 scales start a new word with each group.

    - `layout`: with `"tn"`, `a` is `[k, m]` and its scales are `[k / 128, m]`. With `"nt"`, `a` is
      each group's `[m, length]`, flattened, one after the other, and its scales are `[m, k / 128]`.
    """
    given = grouped.lengths_within(lengths, depth_of(a, out.shape[1], layout))
    if out.numel():
        x = _stacked(a, a_scales, out.shape[1], given, layout)
        y = _stacked(b, b_scales, out.shape[2], given, layout)
        grouped.k_grouped_gemm.reference(x, y, out, lengths, addend)
