"""Compiling the example's kernels in the background, while Inductor is at work."""

from collections.abc import Sequence

from torch import fx

from fusedk.lowering.graph.nodes import graphs_in, tensors_in, value_of
from fusedk.lowering.kernels.records import Launch
from fusedk.lowering.regions.executable import start_loading
from fusedk.lowering.runtime.platform import runtime_for

_LAUNCHES, _BACKWARD = "fusedk_launches", "fusedk_backward_launches"


def note_launches(
    node: fx.Node, launches: Sequence[Launch], backward: Sequence[Launch] = ()
) -> None:
    """Note the launches that the node will make, if its tensors are like the example's."""
    node.meta[_LAUNCHES], node.meta[_BACKWARD] = launches, backward


def noted_launches(node: fx.Node) -> list[Launch]:
    """The launches of the node's forward pass. `precompile` takes them off the node."""
    return list(node.meta.get(_LAUNCHES, ()))


def precompile(module: fx.GraphModule) -> None:
    for node in (node for body in graphs_in(module) for node in body.graph.nodes):
        if launches := [*node.meta.pop(_LAUNCHES, ()), *node.meta.pop(_BACKWARD, ())]:
            device = tensors_in(value_of(node.all_input_nodes))[0].device
            start_loading(launches, runtime_for(device))
