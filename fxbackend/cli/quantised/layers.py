"""What the methods share: transformers' own quantisers, and tensors for their layers."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.quantizers import AutoHfQuantizer


def convert(model: nn.Module, settings: dict[str, Any]) -> Any:
    """Do what transformers does before it reads the weights, and return its quantiser.

    Its check of the environment is left out, since the GPU may be absent.
    """
    quantiser = AutoHfQuantizer.from_config(settings, pre_quantized=True)
    quantiser.use_fp8_kernel = False  # That check would set it.
    quantiser.preprocess_model(model, dtype=model.dtype, device_map=None)
    return quantiser


def is_on_meta(model: nn.Module) -> bool:
    return next(model.parameters()).is_meta


def fill_at_random(x: Tensor, is_scale: bool = False) -> Tensor:
    """Scales are small, so that the layers' results stay finite."""
    if not x.is_floating_point():
        return x.random_(torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
    drawn = torch.rand(x.shape, device=x.device)
    return x.copy_((1 + drawn) / 2**10 if is_scale else drawn - 0.5)
