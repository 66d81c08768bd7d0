"""Block-scaled GEMMs that are stored in a tensor of the caller's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.checks import expect, expect_choice, expect_tensor, expect_writable
from fusedk.lowering.library.fp8.operands import (
    RECIPES,
    Recipe,
    check_operands,
    operands_in,
    with_recipe,
)
from fusedk.lowering.ops.blocks import Scaled
from fusedk.lowering.ops.definition import op

# For each equation, how to order the axes of `a`, `b` and `out` as [head, row, column].
HEAD_ORDERS = {
    "bhr,hdr->bhd": ((1, 0, 2), (0, 1, 2), (1, 0, 2)),
    "bhd,hdr->bhr": ((1, 0, 2), (0, 2, 1), (1, 0, 2)),
    "bhd,bhr->hdr": ((1, 2, 0), (1, 2, 0), (0, 1, 2)),
}


def _check_result(out: Tensor, addend: Tensor | None, shape: list[Any]) -> None:
    expect_tensor("out", out, shape)
    expect_tensor("addend", addend, shape, [torch.float32])
    expect(addend is None or out.dtype == torch.float32, "out must be float32 beside an addend")
    expect_writable("out", out)


def _store(a: Scaled, b: Scaled, out: Tensor, addend: Tensor | None) -> None:
    product = a.values() @ b.values().mT
    out.copy_(product if addend is None else product + addend)


def _check_gemm(**given: Any) -> None:
    expect_choice("layout", given["layout"], ["nt", "nn", "tn", "tt"])
    a, b = operands_in(given)
    check_operands(a, b)
    _check_result(given["out"], given["addend"], [a.shape[0], b.shape[0]])


@op(_check_gemm, writes=["out"], traceable=False)
def scaled_gemm(
    a: Tensor,
    a_scales: Tensor,
    b: Tensor,
    b_scales: Tensor,
    out: Tensor,
    layout: str = "nt",
    addend: Tensor | None = None,
    recipe: Recipe = None,
    a_recipe: Recipe = None,
    b_recipe: Recipe = None,
) -> None:
    """`gemm` of fp8 or fp4 operands, each of whose blocks is multiplied by its scale.

    ```python
    x, weight, y = torch.randn(64, 512), torch.randn(256, 512), torch.empty(64, 256)
    ops.scaled_gemm(*ops.quantise(x), *ops.quantise(weight, (128, 128)), y)
    ```

    - `a`, `b`: each is `float8_e4m3fn`, or uint8 for fp4. A byte of fp4 holds two values along the
      axis of unit stride, coded as in the MXFP4 of `experts`.
    - `a_scales`, `b_scales`: have their operand's order of axes, and any strides. Each is float32,
      or int32 for UE8M0. That packs four exponents into a word along K, the first in the lowest
      byte. An exponent means `2 ** (byte - 127)`, but 255 means NaN.
    - `out`: float32, float16 or bfloat16.
    - `recipe`: the blocks, as `(rows of a, rows of b, K)`. The default is `(1, 128, 128)`, or
      `(1, 1, 128)` where `b` has UE8M0 scales. MX operands take `(1, 1, 32)`. A block may be longer
      than its axis, which gives one scale for a row or a tensor.
    - `a_recipe`, `b_recipe`: each operand's `(rows, K)`, in place of `recipe`.

    Kernels take blocks whose sides are powers of two, at least 32 along K. Hopper's tensor cores
    need fp8 that is contiguous along K. So `"nt"` with rows aligned to 16 bytes is read in place,
    and any other operand is first written out in that form, which is exact for fp4. UE8M0 scales
    are unpacked first too. Other GPUs widen the values to 16 bits as they load them.

    The fp8 tensor cores keep fewer bits than float32, so they add at most 128 products before the
    sum is scaled and added in float32. Quantising loses far more. On normal data,
    `Σ(x - y)² / Σ(x² + y²)` against the unquantised GEMM is under 0.001 for fp8, 0.01 for fp8 by
    fp4, and 0.02 for fp4.
    """
    _store(*operands_in(locals()), out, addend)


def heads_in(given: dict[str, Any]) -> tuple[Scaled, Scaled, Tensor, Tensor | None]:
    """The operands, the result and the addend of an einsum, each as a matrix for each head."""
    orders = HEAD_ORDERS[given["equation"]]
    a, b = (
        Scaled(given[name].permute(order), given[f"{name}_scales"].permute(order))
        for name, order in zip("ab", orders, strict=False)
    )
    recipes = [given[name] for name in RECIPES]
    if not any(recipes) and given["equation"].endswith("hdr"):
        recipes[0] = (1, 1, 128)
    addend = None if given["addend"] is None else given["addend"].permute(orders[2])
    return *with_recipe(a, b, *recipes), given["out"].permute(orders[2]), addend


def _check_einsum(**given: Any) -> None:
    expect_choice("equation", given["equation"], HEAD_ORDERS)
    for name in ("a", "a_scales", "b", "b_scales", "out", "addend"):
        expect(given[name] is None or given[name].ndim == 3, f"{name} must have 3 axes")
    for name in "ab":
        expect_tensor(name, given[name], given[name].shape, [torch.float8_e4m3fn])
    a, b, _, _ = heads_in(given)
    check_operands(a, b)
    expect(a.shape[0] == b.shape[0], f"a has {a.shape[0]} heads, but b has {b.shape[0]}")
    shape = [a.shape[0], a.shape[1], b.shape[1]]
    order = HEAD_ORDERS[given["equation"]][2]
    _check_result(given["out"], given["addend"], [shape[axis] for axis in order])


@op(_check_einsum, writes=["out"], traceable=False)
def scaled_einsum(
    equation: str,
    a: Tensor,
    a_scales: Tensor,
    b: Tensor,
    b_scales: Tensor,
    out: Tensor,
    addend: Tensor | None = None,
    recipe: Recipe = None,
    a_recipe: Recipe = None,
    b_recipe: Recipe = None,
) -> None:
    """A `scaled_gemm` of fp8 operands for each head `h`.

    - `equation`: `"bhr,hdr->bhd"`, `"bhd,hdr->bhr"` or `"bhd,bhr->hdr"`. The default recipe of the
      last is `(1, 1, 128)`.
    """
    _store(*heads_in(locals()))


def around_gaps(out: Tensor, left: int, gap: int, right: int) -> tuple[Tensor, Tensor]:
    """View the columns of `out` on either side of each gap, as [head, row, column]."""
    width = left + gap + right
    heads = out.unflatten(1, (out.shape[1] // width, width)).transpose(0, 1)
    return heads[..., :left], heads[..., left + gap :]


def _check_gaps(splits: list[int], out: Tensor, **given: Any) -> None:
    valid = len(splits) == 3 and min(splits) >= 0 and splits[0] + splits[2] > 0
    expect(valid, f"splits is {splits}, expected the columns left of a gap, in it, and right of it")
    a, b = operands_in(given)
    check_operands(a, b)
    width = splits[0] + splits[2]
    expect(b.shape[0] % width == 0, f"b has {b.shape[0]} rows, which are not heads of {width}")
    _check_result(out, None, [a.shape[0], b.shape[0] // width * sum(splits)])


@op(_check_gaps, writes=["out"], traceable=False)
def gapped_gemm(
    a: Tensor,
    a_scales: Tensor,
    b: Tensor,
    b_scales: Tensor,
    out: Tensor,
    splits: Sequence[int],
    recipe: Recipe = None,
    a_recipe: Recipe = None,
    b_recipe: Recipe = None,
) -> None:
    """`scaled_gemm` that leaves a gap in each head of `out`.

    - `splits`: `(left, gap, right)`. The rows of `b` are heads of `left + right`. Each head's
      results are stored with `gap` columns after the first `left`, and those columns keep their
      contents.
    """
    x, weight = map(Scaled.values, operands_in(locals()))
    left, right = around_gaps(out, *splits)
    heads = (x @ weight.T).view(len(x), len(left), splits[0] + splits[2]).transpose(0, 1)
    left.copy_(heads[..., : splits[0]])
    right.copy_(heads[..., splits[0] :])
