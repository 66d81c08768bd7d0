"""Where torch's own kernels compute an op exactly, and faster than its reference."""

import math
import os
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_or_true

from fusedk.lowering.ops import contraction, scaled_layers, softmax_attention
from fusedk.lowering.ops.einsum_order import contraction_order, labels_of, left_to_right
from fusedk.lowering.ops.products import ACTIVATIONS
from fusedk.lowering.ops.softmax_attention import needs_scores, visible_keys
from fusedk.lowering.shapes import example_size, same
from fusedk.lowering.torch_internals import scaled_grouped_mm, scaled_mm

# Torch's GPU kernels give the batch and the heads an axis of the grid each.
_LONGEST_GRID_AXIS = 2**16 - 1
_VECTOR_BYTES = 16


@softmax_attention.attention.vendor_spelling
@softmax_attention.attention_with_dropout.vendor_spelling
def attention(**arguments: Any) -> Tensor:
    query, key, value, mask, bias = (
        arguments[n] for n in ("query", "key", "value", "mask", "bias")
    )
    causal, nan_if_empty = arguments["causal"], arguments["nan_if_empty"]
    # Stock kernels disagree on a row that a bias hides whole, so only their own callers get them.
    unfit = bias is not None and (nan_if_empty or bias.dtype not in (query.dtype, torch.float32))
    # They scale a score after hiding it, which only a positive scale leaves at -inf.
    unfit = unfit or (arguments["scale"] is not None and arguments["scale"] <= 0)
    unfit = unfit or same(key.numel(), 0) or arguments.get("seeds") is not None
    if unfit or needs_scores(arguments) or misread_by_stock(query, key, value, bias):
        return softmax_attention.attention_with_dropout.reference(**arguments)

    if mask is not None and nan_if_empty:
        key = key.where(mask[(None,) * (4 - mask.ndim)].mT, 0)
    if mask is not None or bias is not None:
        mask, causal = visible_keys(query, key, mask, causal), False
    given = mask if bias is None else bias if mask is None else torch.where(mask, bias, -math.inf)
    if given is not None:
        given = given[(None,) * (4 - given.ndim)]
        given = given.expand(*given.shape[:-1], key.shape[2])
    grouped = not same(query.shape[1], key.shape[1])
    dropout_p = arguments.get("dropout_p", 0.0)
    if grouped and not _has_grouped_kernel(query, key, value, given, dropout_p, causal):
        key, value = (_repeated(x, query.shape[1]) for x in (key, value))
        grouped = False
    result = F.scaled_dot_product_attention(
        query, key, value, given, dropout_p, causal, scale=arguments["scale"], enable_gqa=grouped
    )
    # cuDNN is given a finite score for a hidden key, so a row with no key does not come out as 0.
    if bias is None and given is not None and (nan_if_empty or _may_use_cudnn(query)):
        factors = torch.where(given.any(-1, keepdim=True), 1.0, math.nan if nan_if_empty else 0.0)
        result = result * factors.to(result.dtype)
    return result


def misread_by_stock(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> bool:
    """Whether torch would pick a GPU kernel that faults on these operands, or misreads them."""
    if not query.is_cuda:
        return False
    if any(guard_or_false(size > _LONGEST_GRID_AXIS) for size in query.shape[:2]):
        return True
    # Torch itself pads the rows of a bias, and keeps its kernels from heads of an uneven width.
    if bias is not None and (bias.dtype != query.dtype or _uneven(bias, bias.storage_offset())):
        return True
    return any(
        same(x.stride(3), 1)
        and not _uneven(x, x.shape[3])
        and _uneven(x, x.storage_offset(), *x.stride()[:3])
        for x in (query, key, value)
    )


def _uneven(x: Tensor, *counts: Any) -> bool:
    """Whether so many elements of `x` can end inside a vector."""
    return any(guard_or_true(count * x.element_size() % _VECTOR_BYTES != 0) for count in counts)


def _may_use_cudnn(query: Tensor) -> bool:
    return query.is_cuda and query.element_size() == 2


def _has_grouped_kernel(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float, causal: bool
) -> bool:
    """Whether a fused kernel takes grouped queries. If not, `enable_gqa` writes out the scores."""
    if query.device.type != "cuda":
        return True
    backends = torch.backends.cuda
    call = backends.SDPAParams(query, key, value, mask, dropout_p, causal, True)
    # In torch's own order, so that a symbolic size gets no guard that torch would not add.
    return (
        (backends.can_use_cudnn_attention(call) and _prefers_cudnn(query.device))
        or backends.can_use_flash_attention(call)
        or backends.can_use_efficient_attention(call)
    )


def _prefers_cudnn(device: torch.device) -> bool:
    """Whether torch ranks cuDNN before its math kernel. Otherwise it never reaches cuDNN."""
    return (
        torch.cuda.get_device_capability(device) in ((9, 0), (10, 0), (10, 3))
        and (torch.backends.cudnn.version() or 0) > 91500
        and os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") != "1"
    )


def _repeated(x: Tensor, heads: int) -> Tensor:
    return x.unsqueeze(2).expand(-1, -1, heads // x.shape[1], -1, -1).flatten(1, 2)


@contraction.einsum.vendor_spelling
def einsum(equation: str, operands: list[Tensor]) -> Tensor:
    """Contract in a cheap order. Unlike `torch.einsum`, this specialises no symbolic size."""
    shapes = [[example_size(n) or 1 for n in x.shape] for x in operands]
    terms, output, sizes = labels_of(equation, shapes)
    order = contraction_order(list(map(set, terms)), set(output), sizes)
    as_written = order == left_to_right(len(operands))
    path = None if as_written else [place for pair in order for place in pair]
    result: Tensor = torch.ops.aten.einsum(equation, operands, path=path)
    return result


@scaled_layers.scaled_linear.vendor_spelling
def scaled_linear(**given: Any) -> Tensor:
    """Call `torch._scaled_mm` where the model did, and otherwise use the reference."""
    x, x_scales, dtype = given["x"], given["x_scales"], given["dtype"]
    if given["torch_summing"] is None or (x.is_cpu and not same(x_scales.shape[-1], 1)):
        return scaled_layers.scaled_linear.reference(**given)
    rows, x_scales = x.flatten(0, -2), x_scales.flatten(0, -2)
    in_blocks, fast = not same(x_scales.shape[1], 1), given["torch_summing"] == "fast"

    def layer(prefix: str) -> Tensor:
        weight, scales, bias = (given[prefix + name] for name in ("weight", "scales", "bias"))
        inside = bias is not None and dtype == torch.bfloat16 and not in_blocks
        added = bias.contiguous() if inside else None
        y = scaled_mm(rows, weight.t(), x_scales, scales.t(), added, None, dtype, fast)
        return y if inside or bias is None else y + bias

    activate = ACTIVATIONS[given["activation"]]
    y = (
        activate(layer(""))
        if given["gate_weight"] is None
        else activate(layer("gate_")) * layer("")
    )
    y = y.view(*x.shape[:-1], y.shape[1])
    return y if given["residual"] is None else y + given["residual"]


@scaled_layers.scaled_expert_linear.vendor_spelling
def scaled_expert_linear(**given: Any) -> Tensor:
    if given["torch_summing"] is None or not given["x"].is_cuda:
        return scaled_layers.scaled_expert_linear.reference(**given)
    return scaled_grouped_mm(
        given["x"],
        given["weight"].mT,
        given["x_scales"][:, 0],
        given["scales"][..., 0],
        offs=given["offsets"][1:].clone(),
        out_dtype=given["dtype"],
        use_fast_accum=given["torch_summing"] == "fast",
    )
