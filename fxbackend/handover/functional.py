"""Reading and editing AOTAutograd's graphs.

They are functional: a write gives a new value, and each input that was written is updated by a
`copy_` at the end. Inductor then turns such values back into writes wherever it can.
"""

import operator
from collections.abc import Collection
from typing import Any, cast

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch._guards import detect_fake_mode
from torch._inductor.lowering import lowerings, register_lowering
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from fusedk.lowering.graph.nodes import aten
from fusedk.lowering.ops.definition import LIBRARY

# A `clone` that no pass takes for a no-op. It fuses with its neighbours as a `clone` does.
LIBRARY.define("snapshot(Tensor x) -> Tensor", tags=[torch.Tag.flexible_layout])
LIBRARY.impl("snapshot", torch.clone, "CompositeExplicitAutograd")
SNAPSHOT = torch.ops.fusedk.snapshot.default
register_lowering(SNAPSHOT, type_promotion_kind=None)(lowerings[aten.clone.default])

CAST = torch.ops.prims.convert_element_type.default
_WRITING_CALL = torch.ops.higher_order.auto_functionalized_v2
_SCATTERS = {
    aten.index_put.default,
    aten._unsafe_index_put.default,
    aten.as_strided_scatter.default,
    aten.diagonal_scatter.default,
    aten.select_scatter.default,
    aten.slice_scatter.default,
}
LAYOUT_ONLY = "fusedk_layout_only"  # Marks a view whose values nothing reads.
# What a new node shares with its neighbour: the pass that it is in, its stream and its origin.
_INHERITED = ("partitioner_tag", "recompute", "ac_graph_id", "custom", "stack_trace")


def value_of(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, fx.Node) else node


def is_tensor(node: Any) -> bool:
    return isinstance(node, fx.Node) and isinstance(value_of(node), Tensor)


def base_of(node: fx.Node) -> fx.Node:
    """The node that `node` is a view of, or itself.

    The example values cannot tell, since Inductor does not update them when it drops a copy.
    """
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    is_op = isinstance(node.target, OpOverload)
    return is_op and (node.target.is_view or node.target is aten._unsafe_view.default)  # type: ignore[union-attr]


def overwritten_by(node: fx.Node) -> list[fx.Node]:
    """The operands in whose memory Inductor may leave the node's results."""
    if node.target is _WRITING_CALL:
        return list(node.kwargs["_all_bases"])  # type: ignore[arg-type]
    name = getattr(node.target, "__name__", "")
    if node.target in _SCATTERS or name.startswith("_foreach_"):
        return list(filter(is_tensor, tree_leaves(node.args[0])))
    return []


def home_of(node: fx.Node, written_inputs: Collection[fx.Node]) -> fx.Node:
    """The written input in whose memory the value may come to lie, or else its base."""
    base = earlier = base_of(node)
    while operand := _earlier_version(earlier):
        earlier = base_of(operand)
    return earlier if earlier in written_inputs else base


def _earlier_version(node: fx.Node) -> fx.Node | None:
    if node.target is not operator.getitem:
        return node.all_input_nodes[0] if node.target in _SCATTERS else None
    call, index = node.all_input_nodes[0], cast(int, node.args[1])
    if not (operands := overwritten_by(call)):
        return None
    # A writing op's own results come before the new values of its operands.
    place = index - (len(value_of(call)) - len(operands))
    return operands[place] if place >= 0 else None


def write_backs(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """The `copy_` that updates each written input, in the graph's order."""
    copies = sorted(graph.find_nodes(op="call_function", target=aten.copy_.default))
    return {node.args[0]: node for node in copies if node.args[0].op == "placeholder"}


def new_values_of_inputs(joint: fx.Graph) -> dict[fx.Node, fx.Node]:
    """What each written input becomes. One that needs a gradient is written after the graph."""
    found: dict[fx.Node, Any] = {x: copy.args[1] for x, copy in write_backs(joint).items()}
    output, inputs = joint.output_node(), joint.find_nodes(op="placeholder")
    for result, description in zip(output.args[0], output.meta.get("desc", ()), strict=False):  # type: ignore[arg-type]
        if isinstance(description, InputMutationAOTOutput):
            written = (x for x in inputs if x.meta.get("desc") == description.mutated_input)
            found |= dict.fromkeys(written, result)
    return found


def insert_call(before: fx.Node, like: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """A new node with its example value, in the same pass and stream as `like`."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    node.meta = {key: like.meta[key] for key in _INHERITED if key in like.meta}
    values = fx.map_arg(args, value_of)
    with detect_fake_mode(values), enable_python_dispatcher():  # type: ignore[union-attr]
        node.meta["val"] = target(*values, **fx.map_arg(kwargs, value_of))
    return node


def interpose(target: Any, operand: fx.Node, before: fx.Node) -> fx.Node:
    """A new call of `target` on the operand, which all the operand's users read in its place."""
    node = insert_call(before, operand, target, operand)
    operand.replace_all_uses_with(node, lambda user: user is not node)
    return node


def bypass(snapshot: fx.Node) -> None:
    snapshot.replace_all_uses_with(snapshot.all_input_nodes[0])
    snapshot.graph.erase_node(snapshot)
