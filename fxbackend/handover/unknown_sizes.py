"""Where a size depends on the data, tracing and Inductor may fail on a question about it."""

import warnings
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, free_unbacked_symbols

from fusedk.lowering.runtime.platform import FallbackWarning


def compiled_or_as_written(
    module: fx.GraphModule, compile_: Callable[[], Any], boxed: bool = False
) -> Any:
    """The result of `compile_`, which may change the module; or else a call of the graph as it was.

    A `boxed` call takes its arguments as one list.
    """
    if not any(map(_has_unknown_size, module.graph.nodes)):
        return compile_()
    spare = fx.GraphModule(module, deepcopy(module.graph))
    try:
        return compile_()
    except Exception as error:
        if GuardOnDataDependentSymNode.__name__ not in repr(error):  # Inductor wraps it twice.
            raise
    message = "Inductor needs a size that depends on the data, so a graph runs without it"
    warnings.warn(message, FallbackWarning, stacklevel=1)
    return make_boxed_func(spare.forward) if boxed else spare.forward


def _has_unknown_size(node: fx.Node) -> bool:
    """It is first seen in an op's result, or in a backward graph as an input."""
    value = node.meta.get("val") if node.op == "placeholder" else None
    has_sizes = isinstance(value, torch.SymInt | torch.Tensor)
    return bool(node.meta.get("unbacked_bindings") or (has_sizes and free_unbacked_symbols(value)))
