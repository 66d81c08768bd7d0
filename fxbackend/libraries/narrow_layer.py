"""The forward pass of a checkpoint's linear layer whose weight stays packed."""

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.ops.narrow_weights import NarrowWeight


def narrow_linear(x: Tensor, weight: NarrowWeight, bias: Tensor | None) -> Tensor:
    """Under autocast it casts as `F.linear` does."""
    if torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    bias = None if bias is None else bias.to(x.dtype)
    return ops.scaled_linear(x, None, bias=bias, **weight.arguments)
