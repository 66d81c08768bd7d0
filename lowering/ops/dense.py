"""GEMMs that are stored in a tensor of the caller's."""

import torch
from torch import Tensor

from fusedk.lowering.checks import expect, expect_choice, expect_tensor, expect_writable
from fusedk.lowering.ops import contraction
from fusedk.lowering.ops.definition import op

_LAYOUTS = {"nt": "mk,nk->mn", "nn": "mk,kn->mn", "tn": "km,kn->mn", "tt": "km,nk->mn"}


def _check(
    equation: str, a: Tensor, b: Tensor, out: Tensor, addend: Tensor | None, vendor: bool
) -> None:
    expect_tensor("a", a, a.shape)
    expect_tensor("b", b, b.shape, [a.dtype])
    product = contraction.result_of(equation, [a, b])
    expect_tensor("out", out, product.shape, dict.fromkeys([a.dtype, torch.float32]))
    expect_tensor("addend", addend, product.shape, [torch.float32])
    expect(addend is None or out.dtype == torch.float32, "out must be float32 beside an addend")
    expect_writable("out", out)


@op(_check, writes=["out"])
def einsum_into(
    equation: str,
    a: Tensor,
    b: Tensor,
    out: Tensor,
    addend: Tensor | None = None,
    vendor: bool = False,
) -> None:
    """`out = einsum(equation, a, b) + addend`.

    `out` and `addend` are as for `gemm`. With `vendor` it runs on the library that torch uses.
    """
    product = torch.einsum(equation, a.to(out.dtype), b.to(out.dtype))
    out.copy_(product if addend is None else product + addend)


def _equation(a: Tensor, b: Tensor, layout: str) -> str:
    expect_choice("layout", layout, _LAYOUTS)
    expect_tensor("a", a, ["rows", "columns"])
    depth = a.shape[layout[0] == "n"]
    expect_tensor("b", b, ["n", depth] if layout[1] == "t" else [depth, "n"], [a.dtype])
    return _LAYOUTS[layout]


def gemm(
    a: Tensor, b: Tensor, out: Tensor, layout: str = "nt", addend: Tensor | None = None
) -> None:
    """`out = a @ b + addend`, on fusedk's kernel wherever there is one.

    - `out`: has the operands' dtype, or float32.
    - `layout`: `"nn"`, `"nt"`, `"tn"` or `"tt"`, where `t` marks a transposed operand.
    - `addend`: is float32, needs a float32 `out`, and may be `out` itself.
    """
    einsum_into(_equation(a, b, layout), a, b, out, addend)


def vendor_gemm(
    a: Tensor, b: Tensor, out: Tensor, layout: str = "nt", addend: Tensor | None = None
) -> None:
    """`gemm`, on the library that torch uses."""
    einsum_into.layout(einsum_into.bind(_equation(a, b, layout), a, b, out, addend))
    a, b = (x.t() if letter == "t" else x for x, letter in zip((a, b), layout, strict=True))
    # Only on CUDA does torch return a 16-bit GEMM in float32.
    if out.dtype != a.dtype and a.is_cuda and a.numel() and b.numel():
        if addend is None:
            torch.mm(a, b, out_dtype=out.dtype, out=out)
        else:
            torch.addmm(addend, a, b, out_dtype=out.dtype, out=out)
    elif addend is None:
        torch.mm(a.to(out.dtype), b.to(out.dtype), out=out)
    else:
        torch.addmm(addend, a.float(), b.float(), out=out)
