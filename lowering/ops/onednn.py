"""Large float32 linear layers on AMD's processors, by the faster of torch's two libraries.

Torch multiplies float32 with MKL, which reaches half of oneDNN's speed on those with AVX-512.
"""

import math
from functools import cache

import torch
from torch import Tensor

from fusedk import _C
from fusedk.lowering.ops import products
from fusedk.lowering.ops.products import ACTIVATIONS
from fusedk.lowering.shapes import example_size

_LEAST_TOKENS = 32
_LEAST_PRODUCTS_A_THREAD = 2**23  # Fewer do not repay the call from Python.


@cache
def outruns_mkl() -> bool:
    libraries = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return bool(libraries and _C.is_amd() and "avx512" in _C.instruction_sets())


# An op of our own, since Inductor takes the weight of torch's for a constant that it has packed.
@torch.library.custom_op("fusedk::onednn_linear", mutates_args=())
def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    bias = None if bias is None else bias.contiguous()
    y: Tensor = torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")
    return y


_onednn_linear.register_fake(lambda x, weight, _: x.new_empty(*x.shape[:-1], weight.shape[0]))


def _suits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if not (x.is_cpu and x.dtype == weight.dtype == torch.float32 and outruns_mkl()):
        return False
    if torch.is_grad_enabled() and any(
        t is not None and t.requires_grad for t in (x, weight, bias)
    ):
        return False
    *tokens, depth, outputs, step = (
        example_size(n) or 0 for n in (*x.shape, weight.shape[0], weight.stride(1))
    )
    least = _LEAST_PRODUCTS_A_THREAD * torch.get_num_threads()
    large = math.prod(tokens) >= _LEAST_TOKENS and math.prod([*tokens, depth, outputs]) >= least
    return bool(large and step == 1 and torch.backends.mkldnn.enabled)


@products.linear.vendor_spelling
def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    if not _suits(x, weight, bias):
        return products.linear.reference(x, weight, bias, activation, residual)
    y = ACTIVATIONS[activation](_onednn_linear(x, weight, bias))
    return y if residual is None else residual + y


@products.gated_linear.vendor_spelling
def gated_linear(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    gate_bias: Tensor | None,
    up_bias: Tensor | None,
    activation: str,
) -> Tensor:
    return linear(x, gate_weight, gate_bias, activation) * linear(x, up_weight, up_bias)
