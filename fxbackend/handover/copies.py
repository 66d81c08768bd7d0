"""Putting back the copies that a program needs.

Inductor drops each `clone`, and whatever else leaves values as they are. That is sound in a
functional graph. But it then writes in place, and the copy's readers see the new values.
"""

from typing import Any

from torch import fx
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput, TangentAOTInput
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy

from fusedk.handover.functional import (
    LAYOUT_ONLY,
    SNAPSHOT,
    base_of,
    bypass,
    home_of,
    insert_call,
    is_tensor,
    overwritten_by,
    value_of,
    write_backs,
)
from fusedk.lowering.shapes import same, same_layout

_FOR_BACKWARD = "fusedk_for_backward"


def snapshot_inputs(joint: fx.Graph) -> None:
    """Keep the backward pass from computing anything again from an input that has been written.

    The partitioner has to save the snapshot, or whatever it finds smaller that follows from it.
    """
    inputs = joint.find_nodes(op="placeholder")
    if not any(isinstance(_unwrapped(node.meta.get("desc")), TangentAOTInput) for node in inputs):
        return
    copies = write_backs(joint)
    # An input that needs a gradient is returned, and AOTAutograd writes it after the graph.
    outputs = map(_unwrapped, joint.output_node().meta.get("desc", ()))
    returned = [x.mutated_input for x in outputs if isinstance(x, InputMutationAOTOutput)]
    first_call = next(node for node in joint.nodes if node.op != "placeholder")
    for node in filter(is_tensor, inputs):
        copy = copies.get(node)
        in_forward = copy is not None and "backward" not in copy.meta.get("partitioner_tag", "")
        if in_forward or _unwrapped(node.meta.get("desc")) in returned:
            snapshot = insert_call(first_call, node, SNAPSHOT, node)
            snapshot.meta |= {"recompute": CheckpointPolicy.MUST_SAVE, _FOR_BACKWARD: True}
            for user in [x for x in node.users if x not in (snapshot, copy) and _reads(x)]:
                user.replace_input_with(node, snapshot)


def _unwrapped(description: Any) -> Any:
    """AOTAutograd describes a part of a tensor subclass by its `base`."""
    while hasattr(description, "base"):
        description = description.base
    return description


def _reads(user: fx.Node) -> bool:
    """Whether the user wants its operand's values, and not a size or the tensor itself."""
    gives_tensors = any(hasattr(x, "shape") for x in tree_leaves(value_of(user)))
    return gives_tensors and not user.is_impure() and LAYOUT_ONLY not in user.meta


def copy_what_is_overwritten(module: fx.GraphModule) -> None:
    """Make a forward or a backward graph right however many of its writes are done in place."""
    graph = module.graph
    copies = write_backs(graph)
    _drop_unsaved_snapshots(graph, copies)
    for node in list(graph.nodes):
        _copy_overlapping_operands(node)
    if copies:
        _copy_late_reads(graph, copies)
    module.recompile()


def _drop_unsaved_snapshots(graph: fx.Graph, copies: dict[fx.Node, fx.Node]) -> None:
    output = graph.output_node()
    late = {base_of(output.args[0][place]) for place in _hidden_outputs(output)}  # type: ignore[index, arg-type]
    node = next(iter(copies.values()), output)
    while node is not output:  # The partitioner may leave work behind the first write.
        late.update(map(base_of, node.all_input_nodes))
        node = node.next
    for snapshot in graph.find_nodes(op="call_function", target=SNAPSHOT):
        if snapshot.meta.get(_FOR_BACKWARD) and snapshot not in late:
            bypass(snapshot)


def _hidden_outputs(output: fx.Node) -> list[int]:
    """The places of the tensors that are not for the caller: those saved for the backward pass."""
    visible = output.meta.get("user_visible_output_idxs", ())
    return [i for i, x in enumerate(output.args[0]) if is_tensor(x) and i not in visible]  # type: ignore[arg-type]


def _copy_overlapping_operands(write: fx.Node) -> None:
    """As in `x[1:] = x[:-1].clone()`."""
    targets = overwritten_by(write)
    bases = set(map(base_of, targets))
    if not bases:
        return

    def copied(operand: fx.Node) -> fx.Node:
        overlaps = is_tensor(operand) and base_of(operand) in bases
        return insert_call(write, write, SNAPSHOT, operand) if overlaps else operand

    # The first argument is what is written, or else the op that writes `_all_bases`.
    write.args = (write.args[0], *fx.map_arg(write.args[1:], copied))
    write.kwargs = {
        name: item if name == "_all_bases" else fx.map_arg(item, copied)
        for name, item in write.kwargs.items()
    }


def _copy_late_reads(graph: fx.Graph, copies: dict[fx.Node, fx.Node]) -> None:
    """What is read after the inputs are updated must not lie in one of them."""
    first, output = next(iter(copies.values())), graph.output_node()
    for target, copy in copies.items():
        source: Any = copy.args[1]
        home = home_of(source, copies)
        if home in copies and not (home is target and _is_whole(source, target)):
            copy.update_arg(1, _snapshot_before(first, source))
    results: Any = list(output.args[0])  # type: ignore[arg-type]
    for place in _hidden_outputs(output):
        if home_of(results[place], copies) in copies:
            results[place] = _snapshot_before(first, results[place])
    output.args = (tuple(results),)


def _is_whole(source: fx.Node, target: fx.Node) -> bool:
    """Whether each element of the source would lie where it is to be written."""
    a, b = value_of(source), value_of(target)
    in_place = same_layout(a, b) and same(a.storage_offset(), b.storage_offset())
    return in_place or base_of(source) is source


def _snapshot_before(write: fx.Node, node: fx.Node) -> fx.Node:
    return insert_call(max(write, node.next), node, SNAPSHOT, node)
