"""bitsandbytes, as transformers loads it."""

from typing import Any

import bitsandbytes as bnb
import torch
from torch import Tensor, nn

from fusedk.cli.quantised import UnplannedError
from fusedk.cli.quantised.layers import convert, is_on_meta
from fusedk.lowering.runtime.targets import platform_named
from fusedk.lowering.shapes import ceil_div

_NESTED_BLOCK = _CODES = 256  # Of the scales, if they are quantised too.


def quantise(model: nn.Module, settings: dict[str, Any], target: str) -> str:
    if not settings.get("load_in_4bit"):
        raise UnplannedError("its 8-bit layers read values, and fusedk leaves them to the library")
    has_values, dtype = not is_on_meta(model), next(model.parameters()).dtype
    if platform_named(target) == "cpu" and not has_values:
        raise UnplannedError("on a CPU the library may pack it again; --weights random shows that")
    convert(model, settings)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, bnb.nn.Linear4bit) and has_values:
            _draw(layer, dtype)
            layer.support_avx512bf16_for_cpu &= platform_named(target) == "cpu"
        elif isinstance(layer, bnb.nn.Linear4bit):
            model.set_submodule(name, _WithoutValues(layer, dtype))
    return "it is reported as transformers loads it, in 4 bits"


def _draw(layer: Any, dtype: torch.dtype) -> None:
    weight = layer.weight
    names = "blocksize", "compress_statistics", "quant_type", "quant_storage"
    values = (
        torch.randn(layer.out_features, layer.in_features, dtype=dtype) / layer.in_features**0.5
    )
    kept = {name: getattr(weight, name) for name in names}
    layer.weight = bnb.nn.Params4bit(values, False, module=layer, **kept).to("cpu")
    if layer.bias is not None:
        layer.bias = nn.Parameter(torch.zeros(layer.out_features, dtype=dtype), False)


class _WithoutValues(nn.Module):
    """The call that a `Linear4bit` makes. That class's own weight cannot be a fake tensor."""

    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        super().__init__()
        given, self.compute_dtype = layer.weight, layer.compute_dtype
        shape, storage = torch.Size([layer.out_features, layer.in_features]), given.quant_storage
        words = _empty(ceil_div(shape.numel(), 2 * storage.itemsize), 1, dtype=storage)
        self.weight = nn.Parameter(words, False)
        self.bias = (
            None if layer.bias is None else nn.Parameter(_empty(shape[0], dtype=dtype), False)
        )
        self.state = _State(shape, given.blocksize, given.quant_type, given.compress_statistics)

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(self.compute_dtype)
        y: Tensor = bnb.matmul_4bit(x.to(self.compute_dtype), self.weight, self.state, bias=bias)
        return y.to(x.dtype)


class _State(nn.Module):
    """A `QuantState` as a module, so that its tensors are found with the model's others."""

    def __init__(self, shape: torch.Size, block: int, kind: str, is_nested: bool) -> None:
        super().__init__()
        self.shape, self.blocksize, self.quant_type, self.nested = shape, block, kind, is_nested
        self.absmax = _empty(ceil_div(shape.numel(), block))
        self.code = _empty(_CODES)
        self.offset = self.state2 = None
        if is_nested:
            self.absmax, self.offset = self.absmax.byte(), _empty()
            self.state2 = _State(self.absmax.shape, _NESTED_BLOCK, "dynamic", False)


def _empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")
