"""Handing what is left of a graph to AOTAutograd and Inductor."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._inductor import config, list_mode_options
from torch._inductor.compile_fx import compile_fx, compile_fx_inner

from fusedk.lowering.runtime.disk_cache import sources_digest
from fusedk.options import Options


def hand_over(
    module: fx.GraphModule, inputs: Sequence[Any], options: Options
) -> Callable[..., Any]:
    # Inductor's rewrites before autograd mistake near misses of attention for attention. Those
    # after it, such as online softmax, are sound, and only the inner compiler runs them.
    patches = {**list_mode_options(options.mode), "pattern_matcher": False}
    inner = config.patch(pattern_matcher=config.pattern_matcher)(compile_fx_inner)
    with torch.compiler.config.patch(cache_key_tag=cache_tag(options)):  # type: ignore[attr-defined]
        compiled: Any = compile_fx(module, inputs, inner_compile=inner, config_patches=patches)
    return compiled  # type: ignore[no-any-return]


def cache_tag(options: Options) -> str:
    """Torch's caches see the graph, but not the formulas behind our ops."""
    sources = sources_digest("fusedk", "fusedk.patterns", "fusedk.lowering")
    return f"{torch.compiler.config.cache_key_tag} fusedk {sources} {options}"
