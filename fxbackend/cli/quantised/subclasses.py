"""torchao, whose weights are tensor subclasses, as transformers loads it."""

from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torchao import quantization as ao
from torchao.quantization import quant_api

from fusedk.cli.quantised import UnplannedError
from fusedk.cli.quantised.layers import convert, is_on_meta
from fusedk.lowering.runtime.targets import description_of
from fusedk.lowering.shapes import ceil_div

_TILE_ROWS, _TILE_DEPTH, _PADDED_DEPTH = 8, 128, 1024


def quantise(model: nn.Module, settings: dict[str, Any], target: str) -> str:
    quantiser = convert(model, settings)
    config = quantiser.quantization_config.quant_type
    if hasattr(config, "set_inductor_config"):
        config.set_inductor_config = False  # Loading a checkpoint sets nothing.

    if isinstance(config, ao.Float8DynamicActivationFloat8WeightConfig) and not _has_fp8(target):
        raise UnplannedError("torchao multiplies float8 only on GPUs that have it")

    def is_quantised(module: nn.Module, name: str) -> bool:
        has_weight = isinstance(getattr(module, "weight", None), nn.Parameter)
        return has_weight and quantiser.param_needs_quantization(model, f"{name}.weight")

    if getattr(config, "int4_packing_format", None) == "tile_packed_to_4d" and is_on_meta(model):
        for layer in (x for name, x in model.named_modules() if is_quantised(x, name)):
            layer.weight = nn.Parameter(_in_tiles(layer.weight, config.group_size), False)
    else:
        # For float8 it asks for a GPU that has it, which its layers need only to run.
        with patch.object(quant_api, "_check_hardware_support", create=True):
            is_by_name = isinstance(config, ao.FqnToConfig)
            ao.quantize_(model, config, None if is_by_name else is_quantised)
    return f"it is reported as transformers loads it, with {type(config).__name__}"


def _has_fp8(target: str) -> bool:
    device = description_of(target)
    return device.architecture.fp8_mma or device.platform == "hip"


def _in_tiles(weight: Any, group: int) -> Any:
    """torchao packs these only on a GPU."""
    if weight.shape[1] % group:  # It leaves such a layer as it is.
        return weight
    row_tiles = ceil_div(len(weight), _TILE_ROWS)
    depth = ceil_div(weight.shape[1], _PADDED_DEPTH) * _PADDED_DEPTH
    tiles = weight.new_empty(row_tiles, depth // _TILE_DEPTH, 32, 4, dtype=torch.int32)
    scales = weight.new_empty(depth // group, row_tiles * _TILE_ROWS, 2, dtype=torch.bfloat16)
    return ao.Int4TilePackedTo4dTensor(tiles, scales, [1, group], weight.shape)
