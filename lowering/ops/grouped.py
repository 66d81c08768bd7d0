"""Grouped GEMMs, each group with its own operand. The groups' sizes stay on the device."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.checks import expect, expect_choice, expect_tensor, expect_writable
from fusedk.lowering.ops.definition import op

ALIGNMENT = 128


def group_alignment() -> int:
    """The number of rows, 128, at whose multiples the groups of a grouped GEMM start."""
    return ALIGNMENT


def as_weights(b: Tensor, layout: str) -> Tensor:
    """View `b` as [group, N, K]."""
    return b if layout == "nt" else b.mT


def _require(condition: Any, message: str) -> None:
    if not condition:
        raise IndexError(message)


def _check_rows(a: Tensor, b: Tensor, out: Tensor, layout: str) -> None:
    expect_choice("layout", layout, ["nt", "nn"])
    expect_tensor("a", a, ["m", "k"])
    shape = ["groups", "n", a.shape[1]] if layout == "nt" else ["groups", a.shape[1], "n"]
    expect_tensor("b", b, shape, [a.dtype])
    expect_tensor("out", out, [a.shape[0], as_weights(b, layout).shape[1]], [a.dtype])
    expect_writable("out", out)


def _check_contiguous(a: Tensor, b: Tensor, out: Tensor, groups: Tensor, layout: str) -> None:
    _check_rows(a, b, out, layout)
    expect_tensor("groups", groups, a.shape[:1], [torch.int32])


@op(_check_contiguous, writes=["out"], traceable=False)
def grouped_gemm(a: Tensor, b: Tensor, out: Tensor, groups: Tensor, layout: str = "nt") -> None:
    """`out[m] = a[m] @ b[groups[m]]`: a GEMM in which each group of rows has its own `b`.

    In every grouped GEMM the sizes are int32 tensors that the kernel reads on the device, so a CUDA
    graph follows their changes. Groups start at multiples of `group_alignment`. Rows of no group
    have undefined results. A size that is out of range or misaligned is an error, which on a GPU is
    a device-side assertion.

    - `a`, `out`: `[m, k]` and `[m, n]`.
    - `b`: `[groups, n, k]`, or `[groups, k, n]` with the layout `"nn"`.
    - `groups`: `[m]`, each row's group. A row of padding has -1.
    """
    for start in range(0, len(a), ALIGNMENT):
        rows = slice(start, start + ALIGNMENT)
        group, *others = groups[rows].tolist()
        _require(-1 <= group < len(b), f"row {start} is of group {group}, but b has {len(b)}")
        _require({*others} <= {group, -1}, f"a group does not start at a multiple of {ALIGNMENT}")
        if group >= 0:
            out[rows] = a[rows] @ as_weights(b, layout)[group].T


def _check_prefix(a: Tensor, b: Tensor, out: Tensor, ends: Tensor, layout: str, **_: Any) -> None:
    _check_rows(a, b, out, layout)
    expect_tensor("ends", ends, b.shape[:1], [torch.int32])


@op(_check_prefix, writes=["out"], traceable=False)
def prefix_grouped_gemm(
    a: Tensor,
    b: Tensor,
    out: Tensor,
    ends: Tensor,
    layout: str = "nt",
    expected_rows: int | None = None,
) -> None:
    """`grouped_gemm`, with the groups given by their ends.

    - `ends`: group `g` has the rows from `ends[g - 1]`, rounded up to the alignment, to `ends[g]`.
    - `expected_rows`: the typical size of one group. It only guides the choice of tiles.
    """
    for group, (before, end) in enumerate(pairwise([0, *ends.tolist()])):
        _require(before <= end <= len(a), f"group {group} has rows {before} to {end}, of {len(a)}")
        rows = slice(before + -before % ALIGNMENT, end)
        out[rows] = a[rows] @ as_weights(b, layout)[group].T


def _check_masked(a: Tensor, b: Tensor, out: Tensor, counts: Tensor, **_: Any) -> None:
    expect_tensor("a", a, ["groups", "m", "k"])
    expect_tensor("b", b, [a.shape[0], "n", a.shape[2]], [a.dtype])
    expect_tensor("out", out, [*a.shape[:2], b.shape[1]], [a.dtype])
    expect_tensor("counts", counts, a.shape[:1], [torch.int32])
    expect_writable("out", out)


@op(_check_masked, writes=["out"], traceable=False)
def masked_grouped_gemm(
    a: Tensor, b: Tensor, out: Tensor, counts: Tensor, expected_rows: int | None = None
) -> None:
    """`out[g] = a[g] @ b[g].T` in the first `counts[g]` rows. The other rows are undefined.

    `a` is `[groups, m, k]`, `b` is `[groups, n, k]` and `out` is `[groups, m, n]`. `expected_rows`
    is as for `prefix_grouped_gemm`.
    """
    for group, count in enumerate(counts.tolist()):
        _require(0 <= count <= a.shape[1], f"group {group} has {count} rows, of {a.shape[1]}")
        out[group, :count] = a[group, :count] @ b[group].T


def _check_k_grouped(
    a: Tensor,
    b: Tensor,
    out: Tensor,
    lengths: Tensor,
    addend: Tensor | None,
    host_lengths: Sequence[int] | None,
) -> None:
    expect_tensor("a", a, ["k", "m"])
    expect_tensor("b", b, [a.shape[0], "n"], [a.dtype])
    expect_tensor("lengths", lengths, ["groups"], [torch.int32])
    expect_tensor("out", out, [lengths.shape[0], a.shape[1], b.shape[1]], [torch.float32])
    expect_tensor("addend", addend, out.shape, [torch.float32])
    expect_writable("out", out)
    if host_lengths is not None:
        expect(len(host_lengths) == lengths.shape[0], "host_lengths and lengths differ in number")
        expect(_are_lengths(host_lengths, a.shape[0]), f"host_lengths {_LENGTHS}")


_LENGTHS = f"must be multiples of {ALIGNMENT} that add up to no more than the rows of a"


def _are_lengths(lengths: Sequence[int], depth: Any) -> bool:
    return all(n >= 0 and n % ALIGNMENT == 0 for n in lengths) and sum(lengths) <= depth


def lengths_within(lengths: Tensor, depth: int) -> list[int]:
    _require(_are_lengths(given := lengths.tolist(), depth), f"lengths {_LENGTHS}")
    return given


@op(_check_k_grouped, writes=["out"], traceable=False)
def k_grouped_gemm(
    a: Tensor,
    b: Tensor,
    out: Tensor,
    lengths: Tensor,
    addend: Tensor | None = None,
    host_lengths: Sequence[int] | None = None,
) -> None:
    """`out[g] = a_g.T @ b_g + addend[g]`: a GEMM that is grouped along K.

    - `a`, `b`: `[k, m]` and `[k, n]`. Group `g` has the next `lengths[g]` rows of both.
    - `out`: float32 `[groups, m, n]`. `addend` may be `out` itself.
    - `lengths`: multiples of `group_alignment`.
    - `host_lengths`: the same numbers as a list. They are only checked.
    """
    given = lengths_within(lengths, len(a))
    for group, (start, end) in enumerate(pairwise(accumulate(given, initial=0))):
        product = a[start:end].T.to(out.dtype) @ b[start:end].to(out.dtype)
        out[group] = product if addend is None else product + addend[group]


def _group_products_layout(a: Tensor, b: Tensor, lengths: Tensor) -> Tensor:
    expect_tensor("a", a, ["k", "m"])
    expect_tensor("b", b, [a.shape[0], "n"], [a.dtype])
    expect_tensor("lengths", lengths, ["groups"], [torch.int32])
    expect(lengths.shape[0] > 0, "there are no groups")
    return a.new_empty(lengths.shape[0], a.shape[1], b.shape[1])


@op(_group_products_layout, traceable=False)
def group_products(a: Tensor, b: Tensor, lengths: Tensor) -> Tensor:
    """`k_grouped_gemm`, in the operands' dtype: the gradient of the experts' weights."""
    out = _group_products_layout(a, b, lengths)
    k_grouped_gemm.reference(a, b, out, lengths)
    return out
