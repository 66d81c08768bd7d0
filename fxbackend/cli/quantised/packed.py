"""GPTQ and AWQ, as `fusedk.load_packed` loads them."""

from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from fusedk.cli.quantised import UnplannedError
from fusedk.cli.quantised.layers import fill_at_random
from fusedk.libraries.packed_linear import PackedLinear, Scheme
from fusedk.report.wording import INDEX

PACKED = "it is reported as fusedk.load_packed loads it, with its layers packed"


def quantise(model: nn.Module, settings: dict[str, Any], _: str) -> str:
    try:
        scheme = Scheme.of(settings)
    except ValueError as error:
        raise UnplannedError(f"fusedk.load_packed refuses it: {error}") from None
    for name, module in list(model.named_modules()):
        if not _is_packed(name, settings):
            continue
        if isinstance(module, Conv1D) or name.endswith(".experts"):
            raise UnplannedError(f"fusedk.load_packed refuses it: {name} is no linear layer")
        if type(module) is nn.Linear:
            model.set_submodule(name, _packed(module, scheme, settings))
    return PACKED


def _is_packed(name: str, settings: dict[str, Any]) -> bool:
    """Only the checkpoint says for sure. Both methods pack the modules within numbered blocks."""
    if any(part in name for part in settings.get("modules_to_not_convert") or ()):
        return False
    if not INDEX.search(name):
        return name == "lm_head" and bool(settings.get("lm_head"))
    groups = settings.get("modules_in_block_to_quantize")
    return not groups or name.endswith(tuple(part for group in groups for part in group))


@torch.no_grad()
def _packed(plain: nn.Linear, scheme: Scheme, settings: dict[str, Any]) -> PackedLinear:
    """Arranging a layer reads its values, so the config stands in for them."""
    layer = PackedLinear(plain, scheme, has_bias=False)
    layer.bias = plain.requires_grad_(False).bias
    (groups, outputs), inputs, like = layer.scales.shape, plain.in_features, plain.weight
    is_symmetric = settings.get("sym", not scheme.is_awq)
    is_scattered = settings.get("desc_act") and groups > 1 and not settings.get("static_groups")
    words = like.new_empty(outputs, inputs * scheme.bits // 32, dtype=torch.int32)
    zeros = like.new_empty(outputs, groups, dtype=torch.uint8).random_(2**scheme.bits)
    held = {
        "rows": fill_at_random(words),
        "row_scales": fill_at_random(like.new_empty(outputs, groups), is_scale=True),
        "row_zeros": None if is_symmetric else zeros,
        "order": torch.randperm(inputs, device=like.device) if is_scattered else None,
    }
    for name, x in held.items():
        layer.register_buffer(name, x, persistent=False)
    layer.zero_point = 2 ** (scheme.bits - 1) if is_symmetric else scheme.zero_offset
    del layer.qweight
    return layer
