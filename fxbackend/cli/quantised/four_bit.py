"""bitsandbytes, as transformers loads it."""

from typing import Any

import bitsandbytes as bnb
import torch
from torch import Tensor, nn

from fusedk.cli.quantised import UnplannedError
from fusedk.cli.quantised.layers import convert, is_on_meta
from fusedk.lowering.runtime.targets import platform_named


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
        plain = torch.empty(layer.out_features, layer.in_features, dtype=dtype, device="meta")
        coding = given.blocksize, given.compress_statistics, given.quant_type, given.quant_storage
        weight, state = bnb.functional.quantize_4bit(plain, None, None, *coding)
        self.state = _holding(state)
        self.weight = nn.Parameter(weight, False)
        self.bias = None if layer.bias is None else nn.Parameter(plain.new_empty(len(plain)), False)

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(self.compute_dtype)
        y: Tensor = bnb.matmul_4bit(x.to(self.compute_dtype), self.weight, self.state, bias=bias)
        return y.to(x.dtype)


def _holding(state: Any) -> nn.Module:
    """A `QuantState` as a module, whose tensors are then found with the model's others."""
    holder = nn.Module()
    for name, item in vars(state).items():
        setattr(holder, name, _holding(item) if name == "state2" and item else item)
    holder.packing_format_for_cpu = False  # type: ignore[assignment]
    return holder
