"""Joining the ops of a training step into launch lists, as the last of Inductor's graph passes.

By then a graph may write, as a list does to its outputs.
"""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._inductor import compile_fx
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils._pytree import tree_map_only

from fusedk.lowering.graph.nodes import VALUE, tensors_in, value_of
from fusedk.lowering.ops.definition import OPS
from fusedk.lowering.passes.differentiated import join_differentiated, may_join
from fusedk.lowering.passes.expression_calls import POINTWISE
from fusedk.lowering.passes.footprint import note_freed
from fusedk.lowering.passes.precompile import precompile
from fusedk.lowering.regions.dispatch import RUN
from fusedk.options import Options

_inductors_passes = compile_fx.post_grad_passes  # type: ignore[attr-defined]


@contextmanager
def lists_in_training(module: fx.GraphModule, options: Options) -> Iterator[None]:
    def passes(part: fx.GraphModule, is_inference: bool) -> None:
        _inductors_passes(part, is_inference)
        if part is module and not is_inference and may_join(part.graph):
            _join(part, options)

    with patch.object(compile_fx, "post_grad_passes", passes):
        yield


def _join(module: fx.GraphModule, options: Options) -> None:
    graph = module.graph
    tensors = tensors_in([node.meta.get("val") for node in graph.nodes])
    if has_free_unbacked_symbols(tensors):
        return
    with detect_fake_mode(tensors), enable_python_dispatcher(), torch.no_grad():  # type: ignore[union-attr]
        for node in graph.nodes:
            node.meta[VALUE] = _example_of(node)
            if node.op == "placeholder" and not node.name.startswith("primals"):
                note_freed(node)
    join_differentiated(graph, options.kernels, POINTWISE not in options.disable)
    precompile(module)
    for node in graph.nodes:
        if node.target is RUN or node.target in OPS:
            # A list views its operands, so Inductor must give them the strides that were traced.
            node.meta["eager_input_vals"] = fx.map_arg((node.args, node.kwargs), value_of)
    for node in graph.nodes:
        node.meta.setdefault("val", node.meta.pop(VALUE, None))
    graph.lint()
    module.recompile()


def _example_of(node: fx.Node) -> Any:
    """Inductor's passes leave it open which examples share memory, so views are taken again."""
    target = node.target
    aliases = isinstance(target, OpOverload) and (target.is_view or target._schema.is_mutable)
    aliases = (aliases and target.namespace == "aten") or target is operator.getitem  # type: ignore[union-attr]
    # A node that one of those passes has made may have no example.
    if aliases and all(value_of(operand) is not None for operand in node.all_input_nodes):
        args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
        return target(*args, **kwargs)  # type: ignore[operator]
    return tree_map_only(Tensor, Tensor.detach, node.meta.get("val"))
