"""compressed-tensors, as transformers loads it and `fusedk.optimize` then keeps it."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from fusedk.cli.quantised.layers import convert, fill_at_random, is_on_meta
from fusedk.libraries.compressed_tensors import keep_packed


def quantise(model: nn.Module, settings: dict[str, Any], _: str) -> str:
    has_values = not is_on_meta(model)
    compressor = convert(model, settings).compressor
    layers = [x for x in model.modules() if getattr(x, "quantization_scheme", None)]

    @cache
    def shared(name: str, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        """Whether a layer stays packed is tried on values. Equal layers may have the same."""
        return _drawn(name, torch.empty(shape, dtype=dtype))

    for layer in layers:
        for name, x in list(layer.named_parameters(recurse=False)):
            if name == "weight_shape":
                values = torch.tensor([layer.out_features, layer.in_features])
            else:
                values = shared(name, x.shape, x.dtype)
            setattr(layer, name, nn.Parameter(values.clone() if has_values else values, False))
    reason = keep_packed(model)
    if not has_values:
        for layer in layers:
            _forget_values(layer)
    if reason:
        compressor.decompress_model(model)
    return _detail(model, reason)


def settle(model: nn.Module) -> str:
    """Do now what the first call of an optimised model would."""
    if reason := keep_packed(model):
        model.hf_quantizer.compressor.decompress_model(model)  # type: ignore[union-attr]
    return _detail(model, reason)


def _detail(model: nn.Module, reason: str | None) -> str:
    if reason:
        return reason
    if not any(getattr(x, "quantization_status", None) == "compressed" for x in model.modules()):
        return "its weights are not stored compressed, so it runs as the library has it"
    return "it is reported as under fusedk.optimize, which keeps it packed; torch.compile would not"


def _drawn(name: str, x: Tensor) -> Tensor:
    if name.endswith("global_scale"):
        return x.fill_(1)
    return x.zero_() if name.endswith("zero_point") else fill_at_random(x, name.endswith("scale"))


def _forget_values(layer: nn.Module) -> None:
    for name, x in [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]:
        if name != "weight_shape":
            room = torch.empty_like(x, device="meta")
            setattr(layer, name, nn.Parameter(room, False) if isinstance(x, nn.Parameter) else room)
