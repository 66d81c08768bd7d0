"""Layers with an adapter."""

from typing import Any

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.selftest.sample import sample


def _adapted(x: Tensor, weight: Tensor, down: Tensor, up: Tensor) -> Any:
    return ops.add_low_rank(ops.linear(x, weight), ops.project_down(x, down), up, 0.5, x.dtype)


@sample([torch.bfloat16], x=(72, 64), weight=(40, 64), down=(8, 64), up=(40, 8))
def layer_with_an_adapter(x: Tensor, weight: Tensor, down: Tensor, up: Tensor) -> Any:
    return _adapted(x[:2], weight, down, up), _adapted(x, weight, down, up)
