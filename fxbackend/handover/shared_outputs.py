"""Outputs that are views of one value, or of an input, must share its memory.

Inductor stores a value in an order of its own, and then copies each view into the caller's.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

from torch import fx
from torch._inductor import ir
from torch._inductor.graph import GraphLowering

from fusedk.handover.functional import (
    LAYOUT_ONLY,
    base_of,
    insert_call,
    is_tensor,
    is_view,
    new_values_of_inputs,
    value_of,
)
from fusedk.lowering.shapes import axis_order, inverse_order

_lower_node = GraphLowering.run_node


@contextmanager
def shared_outputs_in_order() -> Iterator[None]:
    """Within this, each such value is stored with its axes in the order that they were traced."""
    shared_in = cache(_shared_bases)  # Found late, since Inductor's passes replace nodes.

    def lower_node(lowering: GraphLowering, node: fx.Node) -> Any:
        result = _lower_node(lowering, node)
        if node not in shared_in(node.graph) or not isinstance(result, ir.TensorBox):
            return result
        innermost_first = axis_order(value_of(node))[::-1]
        return ir.ExternKernel.require_stride_order(result, inverse_order(innermost_first))

    with patch.object(GraphLowering, "run_node", lower_node):
        yield


def _shared_bases(graph: fx.Graph) -> set[fx.Node]:
    output = graph.output_node()
    results: Any = output.args[0]
    visible = {results[place] for place in output.meta.get("user_visible_output_idxs", ())}
    views = Counter(map(base_of, filter(is_tensor, visible)))
    return {base for base, count in views.items() if count > 1 and base.op == "call_function"}


def take_views_from_inputs(joint: fx.Graph) -> None:
    """Take an output that is a view of a written input from that input, and not its new value.

    With dynamic shapes AOTAutograd lays such an output's strides over the input, and the new value
    may have others. Only the layout of the output is used.
    """
    output = joint.output_node()
    results: Any = list(output.args[0])  # type: ignore[arg-type]
    new_values = {value: given for given, value in new_values_of_inputs(joint).items()}
    for place, result in enumerate(results):
        views = []
        while isinstance(result, fx.Node) and result not in new_values and is_view(result):
            views.append(result)
            result = result.all_input_nodes[0]
        if views and (taken := new_values.get(result)):
            for view in reversed(views):
                taken = insert_call(output, view, view.target, taken, *view.args[1:], **view.kwargs)
                taken.meta[LAYOUT_ONLY] = True
            results[place] = taken
    output.args = (type(output.args[0])(results),)  # type: ignore[call-arg]
