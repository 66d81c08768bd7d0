"""Outputs that are views of one value must share its memory.

Inductor stores the value in an order of its own, and then copies each view into the caller's.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from torch import fx
from torch._inductor import ir
from torch._inductor.graph import GraphLowering

from fusedk.handover.functional import base_of, is_tensor, value_of
from fusedk.lowering.shapes import axis_order, inverse_order

_lower_node = GraphLowering.run_node


@contextmanager
def shared_outputs_in_order(graph: fx.Graph) -> Iterator[None]:
    """Within this, each such value is stored with its axes in the order that they were traced."""
    output = graph.output_node()
    results: Any = output.args[0]
    visible = {results[place] for place in output.meta.get("user_visible_output_idxs", ())}
    views = Counter(map(base_of, filter(is_tensor, visible)))
    shared = {base for base, count in views.items() if count > 1 and base.op == "call_function"}

    def lower_node(lowering: GraphLowering, node: fx.Node) -> Any:
        result = _lower_node(lowering, node)
        if node not in shared or not isinstance(result, ir.TensorBox):
            return result
        innermost_first = axis_order(value_of(node))[::-1]
        return ir.ExternKernel.require_stride_order(result, inverse_order(innermost_first))

    with patch.object(GraphLowering, "run_node", lower_node):
        yield
