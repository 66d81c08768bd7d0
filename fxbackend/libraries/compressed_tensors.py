"""Keeping a compressed-tensors checkpoint packed, which its first call would otherwise expand."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor
from torch import Tensor, nn

from fusedk.compiled_methods import replace_method
from fusedk.libraries.narrow_layer import narrow_linear
from fusedk.lowering.checks import expect
from fusedk.lowering.ops.blocks import FP8
from fusedk.lowering.ops.narrow_weights import NarrowWeight, unpacked
from fusedk.lowering.shapes import ceil_div

_HOOK = "ct_decompress_hook"
_PACKED = "pack-quantized"
_UNPACKED = ("naive-quantized", "int-quantized", "float-quantized")
_NVFP4 = "nvfp4-pack-quantized"
_ZEROS, _OUTER, _CODING = "_fusedk_zeros", "_fusedk_outer_scales", "_fusedk_coding"


class _UnreadError(Exception):
    """fusedk does not read this layer's scheme. The message says why."""


@dataclass(frozen=True)
class _Coding:
    weight_name: str
    packing: str | None
    zero_point: int
    scale_shape: tuple[int, int]
    packs_zeros: bool


def keep_packed(model: nn.Module) -> str | None:
    """Returns why the library must expand the model, if it must. The model is then as it was."""
    owners = [module for module in model.modules() if hasattr(module, _HOOK)]
    layers = {
        name: module
        for name, module in model.named_modules()
        if getattr(module, "quantization_status", None) == "compressed" and owners
    }
    codings: dict[str, _Coding] = {}
    tried = set()
    for name, layer in layers.items():
        try:
            coding = codings[name] = _coding_of(name, layer)
            if (scheme := repr(layer.quantization_scheme)) not in tried:
                _compare_with_the_library(layer, coding)
                tried.add(scheme)
        except _UnreadError as reason:
            return f"compressed-tensors expands the weights, because of {name}: {reason}"
    for name, layer in layers.items():
        _adopt(layer, codings[name])
    for owner in owners:
        getattr(owner, _HOOK).remove()
        delattr(owner, _HOOK)
    return None


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise _UnreadError(reason)


def _coding_of(name: str, layer: Any) -> _Coding:
    scheme, arguments = layer.quantization_scheme, layer.quantization_scheme.weights
    _require(type(layer).forward is nn.Linear.forward, "it is no plain linear layer")
    _require(not (scheme.input_activations or scheme.output_activations), "it rounds activations")
    form = getattr(scheme.format, "value", scheme.format)
    _require(form in (_PACKED, _NVFP4, *_UNPACKED), f"its format is {form}")
    tensors = dict(layer.named_parameters(recurse=False))
    is_in_place = isinstance(vars(layer)["_parameters"], dict) and not hasattr(layer, "_hf_hook")
    _require(is_in_place and not any(x.is_meta for x in tensors.values()), "it is offloaded")
    _require("weight_g_idx" not in tensors, "its groups are scattered")
    rows, depth, bits = layer.out_features, layer.in_features, arguments.num_bits
    block = _block_of(arguments, rows, depth)
    grid = ceil_div(rows, block[0]), ceil_div(depth, block[1])
    packs_zeros = form == _PACKED and arguments.strategy in ("group", "channel")
    shapes: dict[str, tuple[int, ...]] = {"weight_scale": grid}
    if not arguments.symmetric:
        shapes["weight_zero_point"] = (ceil_div(rows * bits, 32), grid[1]) if packs_zeros else grid
    if form == _PACKED:
        shapes["weight_packed"] = rows, ceil_div(depth * bits, 32)
    elif form == _NVFP4:
        shapes |= {"weight_packed": (rows, depth // 2), "weight_global_scale": (1,)}
    else:
        shapes["weight"] = rows, depth
    _expect_shapes(name, tensors, shapes, [rows, depth])

    sides = zip(block, (rows, depth), strict=True)
    fits = all(side >= size or side.bit_count() == 1 for side, size in sides)
    _require(fits, f"its blocks of {block[0]} by {block[1]} are no powers of two")
    if form == _NVFP4:
        return _Coding("weight_packed", "e2m1", 0, grid, packs_zeros)
    if form != _PACKED:
        _require(layer.weight.dtype in (torch.int8, FP8), f"its weight is {layer.weight.dtype}")
        return _Coding("weight", None, 0, grid, packs_zeros)
    _require(bits in (4, 8) and depth * bits % 32 == 0, f"its rows are {depth} times {bits} bits")
    # Packed numbers are unsigned. Packed zeros have the same offset, which then cancels.
    zero_point = 0 if packs_zeros and not arguments.symmetric else 2 ** (bits - 1)
    packing = "nibbles" if bits == 4 else "bytes"
    return _Coding("weight_packed", packing, zero_point, grid, packs_zeros)


def _block_of(arguments: Any, rows: int, depth: int) -> tuple[int, int]:
    blocks = {
        "tensor": (rows, depth),
        "channel": (1, depth),
        "group": (1, arguments.group_size),
        "tensor_group": (1, arguments.group_size),
        "block": arguments.block_structure,
    }
    strategy = getattr(arguments.strategy, "value", arguments.strategy)
    _require(strategy in blocks, f"its strategy is {strategy}")
    return tuple(blocks[strategy])


def _expect_shapes(name: str, tensors: dict[str, Tensor], shapes: Any, whole: list[int]) -> None:
    for part, shape in shapes.items():
        expect(part in tensors, f"the checkpoint's config needs {name}.{part}, which is missing")
        found = tuple(tensors[part].shape)
        agrees = found == shape or math.prod(found) == math.prod(shape) == 1
        expect(agrees, f"{name}.{part} has the shape {found}, but the config gives it {shape}")
    stated = tensors["weight_shape"].tolist() if "weight_shape" in tensors else whole
    expect(stated == whole, f"{name}.weight_shape is {stated}, but the config gives it {whole}")


def _zeros_of(layer: Any, coding: _Coding) -> Tensor | None:
    if layer.quantization_scheme.weights.symmetric:
        return None
    zeros: Tensor = layer.weight_zero_point.detach()
    if coding.packs_zeros:
        assert coding.packing
        zeros = unpacked(zeros.T, coding.packing).T[: layer.out_features].to(torch.uint8)
    return zeros.reshape(coding.scale_shape).contiguous()


def _derived_from(layer: Any, coding: _Coding) -> dict[str, Tensor | None]:
    """What the op needs in another form than the checkpoint's."""
    is_nvfp4 = coding.packing == "e2m1"
    outer = layer.weight_global_scale.detach().float().view(1).reciprocal() if is_nvfp4 else None
    return {_ZEROS: _zeros_of(layer, coding), _OUTER: outer}


def _weight_of(
    layer: Any, coding: _Coding, zeros: Tensor | None, outer: Tensor | None
) -> NarrowWeight:
    scales = layer.weight_scale.view(coding.scale_shape)
    data = getattr(layer, coding.weight_name)
    return NarrowWeight(data, scales, zeros, coding.zero_point, coding.packing, outer_scales=outer)


@torch.no_grad()
def _compare_with_the_library(layer: Any, coding: _Coding) -> None:
    scheme, tensors = layer.quantization_scheme, dict(layer.named_parameters(recurse=False))
    try:
        library = BaseCompressor.get_value_from_registry(
            getattr(scheme.format, "value", scheme.format)
        )
        wanted = library.decompress(tensors, scheme)["weight"]
        weight = _weight_of(layer, coding, *_derived_from(layer, coding).values())
        weight.check("", [layer.out_features], layer.in_features)
        torch.testing.assert_close(weight.values(wanted.dtype), wanted)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise _UnreadError(f"a trial gave {type(error).__name__}") from error


def _adopt(layer: Any, coding: _Coding) -> None:
    vars(layer)[_CODING] = coding
    for parameter in (layer.weight_scale, getattr(layer, coding.weight_name)):
        parameter.requires_grad_(False)
    _derive(layer)
    layer.register_load_state_dict_post_hook(_derive)
    replace_method(layer, "forward", lambda self, input: _forward(self, input))


def _derive(layer: Any, _: object = None) -> None:
    for name, x in _derived_from(layer, vars(layer)[_CODING]).items():
        layer.register_buffer(name, x, persistent=False)


def _forward(layer: Any, x: Tensor) -> Tensor:
    weight = _weight_of(
        layer, getattr(layer, _CODING), getattr(layer, _ZEROS), getattr(layer, _OUTER)
    )
    return narrow_linear(x, weight, layer.bias)
