"""The graphs, and parts of graphs, that are left as they are, and why."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fusedk.aliased_writes import first_aliased_write
from fusedk.lowering.graph.effects import is_arithmetic, under_autocast
from fusedk.lowering.graph.nodes import (
    function_of,
    graphs_in,
    has_lazy_sign,
    is_tensor,
    storages,
    tensors_in,
    value_of,
)
from fusedk.lowering.graph.sites import source_of
from fusedk.lowering.graph.transforms import first_differentiable_gradient, mark_transformed
from fusedk.lowering.shapes import example_size
from fusedk.lowering.torch_internals import enter_autocast, in_forward_mode, without_autocast

# Eager refuses most mixtures of dtypes in these calls, and tracing does not notice.
_CHOOSY = {
    *("linear", "matmul", "mm", "mv", "addmm", "layer_norm"),
    *("index_copy", "index_add", "index_put"),
}


@dataclass(frozen=True)
class Exemption:
    reason: str
    node: fx.Node
    has_rules: bool = False  # Whether patterns are looked for in the rest of the graph.
    has_inductor: bool = False

    def to_dict(self) -> dict[str, Any]:
        return {"reason": self.reason, "source": source_of(self.node)}


def exemption_of(module: fx.GraphModule) -> Exemption | None:
    """Why eager must run this graph, if it must. Also marks the nodes that rules must pass over."""
    transformed = mark_transformed(module)
    if in_forward_mode():
        reason = "it is called under forward-mode differentiation, so eager PyTorch runs it"
        return Exemption(reason, _first_call(module))
    if node := _sharing_a_lazy_input(module):
        reason = "it writes or returns an input with a lazy sign, so eager PyTorch runs it"
        return Exemption(reason, node)
    if node := first_aliased_write(module):
        reason = "it writes through a view whose elements share memory, so eager PyTorch runs it"
        return Exemption(reason, node)
    if node := _refused_call(module):
        return Exemption("eager PyTorch refuses the dtypes of one of its calls", node)
    if node := first_differentiable_gradient(module):
        reason = "it may take a second derivative, which fused kernels do not have"
        return Exemption(reason, node, has_inductor=True)
    # Masks are often made under vmap, from integers alone, and no pattern is lost there.
    if node := next(filter(_has_floats, transformed), None):
        reason = "it uses vmap, grad or jvp, and no pattern is looked for inside those"
        return Exemption(reason, node, has_rules=True, has_inductor=True)
    return None


def _first_call(module: fx.GraphModule) -> fx.Node:
    first: fx.Node = next(node for node in module.graph.nodes if node.op != "placeholder")
    return first


def _has_floats(node: fx.Node) -> bool:
    return any(x.is_floating_point() for x in tensors_in(value_of(node)))


def _sharing_a_lazy_input(module: fx.GraphModule) -> fx.Node | None:
    """The node, if any, for which a plain copy of such an input would not do."""
    graph = module.graph
    lazy = storages(x for x in graph.find_nodes(op="placeholder") if has_lazy_sign(value_of(x)))
    for node in graph.nodes if lazy else ():
        operands = [value_of(x) for x in node.all_input_nodes if storages([x]) & lazy]
        results = tensors_in(value_of(node))
        # A write gives back its operand, or like the graph's output gives no tensor.
        shares = not results or any(x is y for x in operands for y in results)
        if operands and shares and not is_arithmetic(node):
            return node  # type: ignore[no-any-return]
    return None


def _refused_call(module: fx.GraphModule) -> fx.Node | None:
    suspects = {}  # One call stands for all with its name and dtypes.
    # A checkpoint's body does not show whether it is called under autocast.
    enters_autocast = module.graph.find_nodes(op="call_function", target=enter_autocast)
    bodies = [module] if enters_autocast else graphs_in(module)
    for node in (node for body in bodies for node in body.graph.nodes):
        name = str(getattr(node.target, "__name__", node.target)).split(".")[0].strip("_")
        operands = node.all_input_nodes
        is_choosy = name in _CHOOSY or (name == "setitem" and len(operands) > 2)  # With an index.
        if is_choosy and node.op.startswith("call") and all(map(is_tensor, operands)):
            dtypes = tuple(x.dtype for x in value_of(operands))
            if len({x for x in dtypes if x.is_floating_point}) > 1 and not under_autocast(node):
                suspects[name, dtypes] = node
    return next(filter(_fails_on_examples, suspects.values()), None)


def _fails_on_examples(node: fx.Node) -> bool:
    """Which mixtures eager takes depends on the device and the layout, so it is asked."""

    def example_for(operand: fx.Node) -> Tensor:
        x = value_of(operand)
        layout = ([example_size(n) or 1 for n in sizes] for sizes in (x.shape, x.stride()))
        room = torch.empty_strided(*layout, dtype=x.dtype, device=x.device)
        return room if x.is_floating_point() else room.zero_()

    args, kwargs = fx.map_arg((node.args, node.kwargs), example_for)
    try:
        with without_autocast():
            function_of(node)(*args, **kwargs)
    except RuntimeError:
        return True
    return False
