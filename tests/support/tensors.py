"""Awkward layouts, faithful copies of arguments, and the comparison of values."""

import math
from collections.abc import Mapping
from copy import deepcopy

import torch
from torch import Tensor, nn

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
INF, NAN = math.inf, math.nan

# The error allowed in an element, relative to its size plus the tensor's mean size.
TOLERANCE = {F64: 1e-11, F32: 2e-5, F16: 2**-11, BF16: 2**-8}
# Beside a more precise run, a result may also be this many times as far off as eager's.
EAGER_ERROR_MULTIPLE = 3


def embedded(x, offset=1, gap=0, step=1):
    """`x` inside a buffer of NaN: shifted, with gaps between rows or elements."""
    span = x.shape[-1] * step
    size = math.prod(x.shape[:-1]) * (span + gap)
    buffer = x.new_full((offset + size + 16,), NAN)
    rows = buffer[offset : offset + size].view(*x.shape[:-1], span + gap)
    return rows[..., :span:step].copy_(x)


def column_major(x):
    return x.mT.contiguous().mT


def memory(x):
    """The whole allocation behind `x`, in which stray writes show."""
    return x.detach().as_strided((x.untyped_storage().nbytes() // x.element_size(),), (1,), 0)


def overlap(a, b):
    return b.numel() > 0 and a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def tensors_in(value):
    """The tensors in arguments or results, those in modules and transformers' caches too."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, nn.Module):
        value = [*value.parameters(), *value.buffers()]
    elif isinstance(value, Mapping):
        value = list(value.values())
    elif hasattr(value, "self_attention_cache"):
        value = [value.self_attention_cache, value.cross_attention_cache]
    elif hasattr(value, "layers"):
        held = ("keys", "values", "conv_states", "recurrent_states")
        value = [getattr(layer, name, None) for layer in value.layers for name in held]
    return [x for item in value for x in tensors_in(item)] if type(value) in (list, tuple) else []


def twins(arguments, dtype=None):
    """Copies with the same strides, offsets and aliasing; with floats in `dtype`, if given."""
    buffers, copies = {}, {}

    def twin(x):
        if isinstance(x, nn.Module):
            return deepcopy(x).to(dtype)
        if isinstance(x, dict):
            return {name: twin(item) for name, item in x.items()}
        if not isinstance(x, Tensor):
            return deepcopy(x)
        wanted = dtype if dtype and x.is_floating_point() and x.itemsize > 1 else x.dtype
        buffer = buffers.setdefault(x.untyped_storage()._cdata, memory(x).to(wanted, copy=True))
        copy = buffer.as_strided(x.shape, x.stride(), x.storage_offset()).detach()
        return copies.setdefault(id(x), copy.requires_grad_(x.requires_grad))

    return [twin(x) for x in arguments]


def assert_agrees(got, eager, precise=None, what="the result", noise=0):
    """`got` is `eager` but for rounding. `precise` is the same result from a wider dtype.

    Without one, `noise` may say how far rounding can move eager's result.
    """
    assert (got.dtype, got.shape, got.device) == (eager.dtype, eager.shape, eager.device), what
    got, eager = got.detach(), eager.detach()
    if eager.itemsize == 1:  # Torch does not compare 8-bit floats.
        got, eager = got.view(torch.uint8), eager.view(torch.uint8)
    if not eager.is_floating_point():
        assert torch.equal(got, eager), what
        return
    for test in (torch.isnan, torch.isposinf, torch.isneginf):
        assert torch.equal(test(got), test(eager)), f"{what}: {test.__name__} differs"
    finite = eager.isfinite()
    if torch.equal(got[finite], eager[finite]):
        return
    precise = eager if precise is None else precise.detach()
    truth = precise.where(precise.isfinite(), eager)[finite].double()
    allowed = TOLERANCE[eager.dtype] * (truth.abs() + truth.abs().mean())
    allowed += EAGER_ERROR_MULTIPLE * ((eager[finite] - truth).abs().max() + noise)
    error = (got[finite] - truth).abs()
    assert (error <= allowed).all(), f"{what} is off by {error.max():.3g}"
