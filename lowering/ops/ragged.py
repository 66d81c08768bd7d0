"""Rows times the weight of their expert, in stock ops, with gradients that a compiler can trace."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.ops.narrow_weights import NarrowWeight

# These read the offsets on the host, which a CUDA graph cannot.
_TAGS = [torch.Tag.cudagraph_unsafe]


def _runs(offsets: Tensor, rows: int) -> Iterator[tuple[int, slice]]:
    for expert, (start, end) in enumerate(pairwise(offsets.tolist())):
        if not 0 <= start <= end <= rows:
            raise IndexError(f"expert {expert} has rows {start} to {end}, of {rows}")
        if start < end:
            yield expert, slice(start, end)


@torch.library.custom_op("fusedk::ragged_product", mutates_args=(), tags=_TAGS)
def ragged_product(x: Tensor, offsets: Tensor, weight: Tensor, scales: Tensor | None) -> Tensor:
    """`x @ weight[e].T` for the rows from `offsets[e]` to `offsets[e + 1]`; elsewhere zeros."""
    y = x.new_zeros(len(x), weight.shape[1])
    for e, rows in _runs(offsets, len(x)):
        matrix = weight[e] if scales is None else NarrowWeight(weight[e], scales[e]).values(x.dtype)
        torch.mm(x[rows], matrix.to(x.dtype).T, out=y[rows])
    return y


@torch.library.custom_op("fusedk::ragged_outer", mutates_args=(), tags=_TAGS)
def _ragged_outer(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    y = a.new_zeros(len(offsets) - 1, a.shape[1], b.shape[1])
    for e, rows in _runs(offsets, len(a)):
        torch.mm(a[rows].T, b[rows], out=y[e])
    return y


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _product_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    x, offsets, weight, scales = ctx.saved_tensors
    of_x = of_weight = None
    if ctx.needs_input_grad[0]:
        dense = weight if scales is None else NarrowWeight(weight, scales).values(x.dtype)
        of_x = ragged_product(gradient, offsets, dense.mT, None)
    if ctx.needs_input_grad[2]:
        of_weight = _ragged_outer(gradient, x, offsets).to(weight.dtype)
    return of_x, None, of_weight, None


def _outer_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    a, b, offsets = ctx.saved_tensors
    of_a = ragged_product(b, offsets, gradient, None)
    return of_a, ragged_product(a, offsets, gradient.mT, None), None


ragged_product.register_fake(lambda x, _, weight, __: x.new_empty(x.shape[0], weight.shape[1]))
ragged_product.register_autograd(_product_gradients, setup_context=_save)
_ragged_outer.register_fake(lambda a, b, at: a.new_empty(at.shape[0] - 1, a.shape[1], b.shape[1]))
_ragged_outer.register_autograd(_outer_gradients, setup_context=_save)


def has_grouped_kernel(x: Tensor, weight: Tensor) -> bool:
    """Whether torch has one kernel for all the experts. It wants every row aligned to 16 bytes."""
    if not (x.is_cuda and x.dtype == weight.dtype == torch.bfloat16 and x.shape[0] > 0):
        return False
    dense = weight.is_contiguous() or weight.mT.is_contiguous()
    aligned = all(n % 8 == 0 for n in (*weight.shape[1:], weight.storage_offset()))
    hopper = torch.cuda.get_device_capability(x.device)[0] in (9, 10) and not torch.version.hip
    return dense and aligned and hopper and weight.numel() > 0 and weight.shape[0] < 1024
