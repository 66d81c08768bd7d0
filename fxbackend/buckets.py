"""Under DDP, a graph is cut into buckets after fusedk has fused it, and not before.

Dynamo cuts it so that one bucket's gradients are reduced while the next one's are computed. In a
large model nearly every weight fills a bucket, so a backend would never see a whole gated pair.
"""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any

from torch import fx

from fusedk.lowering.torch_internals import ddp_optimizer

Compiler = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]

_CUTTER = "fusedk_ddp"
_cut_and_compile: Any = ddp_optimizer().compile_fn


def compile_in_buckets(
    module: fx.GraphModule, inputs: Sequence[Any], compiler: Compiler
) -> Callable[..., Any]:
    """Outside DDP, the whole graph is one bucket."""
    if _CUTTER not in module.meta:
        return compiler(module, inputs)
    cutter = copy(module.meta.pop(_CUTTER))
    cutter.backend_compile_fn = compiler
    compiled: Callable[..., Any] = _cut_and_compile(cutter, module, inputs)
    return compiled


def _cut_unless_ours(cutter: Any, module: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    backend = getattr(cutter.backend_compile_fn, "compiler_fn", None)
    if not str(getattr(backend, "__module__", "")).startswith("fusedk."):
        return _cut_and_compile(cutter, module, *args, **kwargs)
    module.meta[_CUTTER] = cutter
    return cutter.backend_compile_fn(module, *args, **kwargs)


# Dynamo calls no hook of a backend's before it takes this method. But `torch.compile` loads the
# backend first, so only that and `explain` import this module. Other backends' graphs pass through.
ddp_optimizer().compile_fn = _cut_unless_ours
