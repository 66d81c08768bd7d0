"""A linear layer fused with its cross-entropy, so that only a chunk of the logits is stored."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedk.lowering.checks import expect, expect_tensor
from fusedk.lowering.ops.definition import op
from fusedk.lowering.ops.dense import vendor_gemm
from fusedk.lowering.ops.losses import capped_logits, cross_entropy, cross_entropy_in_place
from fusedk.lowering.shapes import ceil_div

_FEWEST_CHUNKS = 4  # Summing this many partial gradients in bfloat16 loses under one bit.
_CHUNK_BYTES = 2**30
_FEW_BYTES = 2**27  # With logits this small, a GPU would wait for the host to launch more chunks.
_ROW_UNIT = 64
_VECTOR_BYTES = 16


def _total_layout(
    x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, **_: Any
) -> Tensor:
    expect_tensor("x", x, ["tokens", "channels"])
    expect_tensor("weight", weight, ["classes", x.shape[1]], [x.dtype])
    expect(weight.shape[0] > 0, "weight has no classes")
    expect_tensor("bias", bias, weight.shape[:1], [x.dtype])
    expect_tensor("labels", labels, x.shape[:1], [torch.int64])
    return x.new_empty((), dtype=torch.float32)


@op(_total_layout)
def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    ignore_index: int = -100,
    smoothing: float = 0.0,
    scale: float = 1.0,
    cap: float | None = None,
) -> Tensor:
    """The sum of the `cross_entropy` of `x @ weight.T + bias`."""
    logits = F.linear(x, weight, bias)
    return cross_entropy.reference(logits, labels, ignore_index, smoothing, scale, cap).sum()


@linear_cross_entropy.vendor_spelling
def _with_torchs_loss(x: Tensor, weight: Tensor, bias: Tensor | None, **given: Any) -> Tensor:
    """Use `F.cross_entropy` on a GPU, where the reference's masks cost Inductor another kernel."""
    logits = F.linear(x, weight, bias)
    if logits.is_cpu:  # There a bad label would end the process.
        return cross_entropy.reference(logits, **given).sum()
    return F.cross_entropy(
        capped_logits(logits, given["scale"], given["cap"]),
        given["labels"],
        ignore_index=given["ignore_index"],
        reduction="sum",
        label_smoothing=given["smoothing"],
    )


def gain_for(dtype: torch.dtype, scale: float, cap: float | None) -> float:
    """Return the factor that keeps float16 gradients from underflowing before the loss scale."""
    steepest = abs(scale * (1 if cap is None else cap)) or 1.0
    return 2.0**15 / steepest if dtype == torch.float16 else 1.0


def _chunks_layout(
    x: Tensor, weight: Tensor, wanted: list[bool], **rest: Any
) -> tuple[Tensor, ...]:
    total = _total_layout(x, weight, **rest)
    # With their gain, the gradients may be beyond float16's range.
    wide = torch.float32 if x.dtype == torch.float16 else x.dtype
    dtypes = (wide, wide, torch.float32)
    found = zip((x.shape, weight.shape, weight.shape[:1]), dtypes, wanted, strict=True)
    return total, *(x.new_empty(shape if needed else 0, dtype=d) for shape, d, needed in found)


def chunk_rows(x: Tensor, classes: int) -> int:
    if classes <= x.shape[1]:  # The logits are no larger than the layer's input.
        return max(len(x), 1)
    is_short = not x.is_cpu and len(x) * classes * x.element_size() <= _FEW_BYTES
    # Each chunk adds to the weight's gradient, so none need be much smaller than the weight.
    chunks = min(2 if is_short else _FEWEST_CHUNKS, round(len(x) / max(x.shape[1], 1)))
    rows = min(ceil_div(len(x), max(chunks, 1)), _CHUNK_BYTES // (classes * x.element_size()))
    return max(rows + -rows % _ROW_UNIT, _ROW_UNIT)


def room_for_logits(x: Tensor, classes: int) -> Tensor:
    """Allocate the logits of one chunk, with rows padded to whole cache lines."""
    return x.new_empty(min(chunk_rows(x, classes), len(x)), classes + -classes % _ROW_UNIT)


def sums_in_float32(x: Tensor, classes: int) -> bool:
    """Whether the weight's gradient has too many parts to be summed in 16 bits."""
    return len(x) > chunk_rows(x, classes) * _FEWEST_CHUNKS


def _padding(weight: Tensor, axis: int) -> int:
    """Return the padding that aligns this axis to 16 bytes, as cuBLAS's fast kernels need."""
    return 0 if weight.is_cpu else -weight.shape[axis] % (_VECTOR_BYTES // weight.itemsize)


@op(_chunks_layout)
def cross_entropy_in_chunks(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    ignore_index: int,
    smoothing: float,
    scale: float,
    cap: float | None,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`linear_cross_entropy` and its gradients, with one chunk of the logits stored at a time.

    The gradients are for `x`, `weight` and `bias`, times `gain_for`. Those that are not `wanted`
    are empty.
    """
    (classes, width), rows = weight.shape, chunk_rows(x, len(weight))
    extra_classes, extra_channels = _padding(weight, 0), _padding(weight, 1)
    if extra_classes or extra_channels:  # The padding's logits and gradients are all zero.
        x = F.pad(x, (0, extra_channels)) if extra_channels else x
        weight = F.pad(weight, (0, extra_channels, 0, extra_classes))
        bias = None if bias is None else F.pad(bias, (0, extra_classes))
    total, of_x, of_weight, of_bias = _chunks_layout(x, weight, wanted, bias=bias, labels=labels)
    if sums_in_float32(x, classes):
        of_weight = torch.empty_like(of_weight, dtype=torch.float32)
    for running_sum in (total, of_bias):
        running_sum.zero_()
    if of_weight.dtype != x.dtype or not len(x):  # Otherwise the first chunk overwrites it.
        of_weight.zero_()
    room = room_for_logits(x, classes)[:, : len(weight)]
    for start in range(0, len(x), rows):
        chunk = slice(start, start + rows)
        tokens = x[chunk]
        logits = room[: len(tokens)]
        if bias is None:
            torch.mm(tokens, weight.T, out=logits)
        else:
            torch.addmm(bias, tokens, weight.T, out=logits)
        given = (logits[:, :classes], labels[chunk], ignore_index, smoothing, scale, cap)
        if not any(wanted):
            total += cross_entropy(*given).sum()
            continue
        total += cross_entropy_in_place(*given, gain_for(x.dtype, scale, cap)).sum()
        if extra_classes:  # A token that is infinite leaves NaN there.
            logits[:, classes:] = 0
        if wanted[0]:
            vendor_gemm(logits, weight, of_x[chunk], "nn")
        if wanted[1] and of_weight.dtype == x.dtype:
            of_weight.addmm_(logits.T, tokens, beta=int(start > 0))
        elif wanted[1]:
            vendor_gemm(logits, tokens, of_weight, "tn", of_weight)
        if wanted[2]:
            of_bias += logits.sum(0, dtype=torch.float32)
    of_weight = of_weight if x.dtype == torch.float16 else of_weight.to(x.dtype)
    return total, of_x[..., :width], of_weight[:classes][..., :width], of_bias[:classes]
