"""compressed-tensors, as transformers loads it and `fusedk.optimize` then keeps it."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from fusedk.cli.quantised import UnplannedError
from fusedk.cli.quantised.layers import convert, fill_at_random, is_on_meta
from fusedk.libraries.compressed_tensors import keep_packed

_PACKED = "it is reported as under fusedk.optimize, which keeps it packed; torch.compile would not"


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
    if has_values:
        return settle(model, compressor)
    if reason := _why_unpacked(model):
        raise UnplannedError(
            f"{reason}. The library's own layers then break the graph, as --weights random shows"
        )
    for layer in layers:
        _forget_values(layer)
    return _PACKED


def settle(model: nn.Module, compressor: Any) -> str:
    """Do now what `optimize` and the first call would, and say what that is."""
    is_compressed = _is_compressed(model)
    if (reason := _why_unpacked(model)) and is_compressed:
        compressor.decompress_model(model)
    return reason or _PACKED


def _is_compressed(model: nn.Module) -> bool:
    return any(getattr(x, "quantization_status", None) == "compressed" for x in model.modules())


def _why_unpacked(model: nn.Module) -> str | None:
    return keep_packed(model) if _is_compressed(model) else "its weights are not compressed"


def _drawn(name: str, x: Tensor) -> Tensor:
    if name.endswith("global_scale"):
        return x.fill_(1)
    return x.zero_() if name.endswith("zero_point") else fill_at_random(x, name.endswith("scale"))


def _forget_values(layer: nn.Module) -> None:
    for name, x in [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]:
        if name != "weight_shape":
            room = torch.empty_like(x, device="meta")
            setattr(layer, name, nn.Parameter(room, False) if isinstance(x, nn.Parameter) else room)
