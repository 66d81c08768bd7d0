"""The node of one of fusedk's ops: its device, its step at the example's sizes, and its fate."""

import operator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from fusedk.lowering.graph.nodes import (
    SYMBOLIC,
    base_of,
    is_tensor,
    named_arguments,
    storages,
    value_of,
)
from fusedk.lowering.graph.sites import Site, fused_sites
from fusedk.lowering.kernels.records import STOCK, Step, supported
from fusedk.lowering.ops.definition import OPS, results_in
from fusedk.lowering.regions.program import stand_in, traced_signature
from fusedk.lowering.runtime.controls import allows_tf32
from fusedk.lowering.runtime.platform import Device, runtime_for
from fusedk.lowering.runtime.targets import description_of
from fusedk.lowering.shapes import example_size
from fusedk.lowering.torch_internals import tree_leaves, tree_map_only

PLATFORM, LEFT_OUT = "fusedk_platform", "fusedk_left_out"  # Keys of a node's metadata.


def dissolve(node: fx.Node, reason: str) -> None:
    """Let the op become stock ops: an opaque op that gains nothing blocks Inductor's fusion."""
    node.target = OPS[node.target].inline
    for site in fused_sites(node):
        site.kernel, site.reason = None, reason


def note_kernel(node: fx.Node, kernel: str) -> None:
    for site in fused_sites(node):
        note_site(site, kernel)


def note_site(site: Site, kernel: str) -> None:
    site.kernel = None if kernel == STOCK else kernel
    if kernel == STOCK:
        site.reason = "the vendor's kernel runs in its list, unless fusedk's is timed faster here"


def needs_gradient(node: fx.Node) -> bool:
    return not OPS[node.target].writes and any(x.requires_grad for x in results_in(value_of(node)))


def is_joinable(node: fx.Node) -> bool:
    """Whether the node is an op that a launch list may hold."""
    return node.target in OPS and not needs_gradient(node) and LEFT_OUT not in node.meta


def is_result(node: fx.Node) -> bool:
    """Whether the node takes one of an op's several results."""
    picks = node.target is operator.getitem and not is_tensor(node.args[0])
    return picks and node.all_input_nodes[0].target in OPS


def maker_of(operand: fx.Node) -> fx.Node:
    """The node that computes what the operand is a view of."""
    base = base_of(operand)
    return base.all_input_nodes[0] if is_result(base) else base


def stream_of(node: fx.Node) -> Any:
    """The stream that Dynamo noted for the node, if any."""
    return node.meta.get("custom", {}).get("stream")


def is_intact(node: fx.Node, written: set[int]) -> bool:
    """Whether neither its result nor any of its operands lies in the `written` storages."""
    return written.isdisjoint(storages([node, *node.all_input_nodes]))


def device_of(node: fx.Node) -> Device:
    """The device that the op is planned for."""
    platform = node.meta.get(PLATFORM)
    device = description_of(platform) if platform else runtime_for(tensors_device(node)).device
    return replace(device, allows_tf32=True) if allows_tf32() else device


def tensors_device(node: fx.Node) -> torch.device:
    return next(x.device for x in tree_leaves(value_of(node.args)) if isinstance(x, Tensor))


def in_example(value: Any) -> Any:
    """What planning would be given for this traced value, if it were the example's."""
    if isinstance(value, Tensor):
        return stand_in(traced_signature(value))
    size = example_size(value)
    supported(size is not None, "a size depends on the data")
    return size


def step_of(node: fx.Node) -> Step:
    """The node as a step, at the example's sizes. Each new size is judged again when it is run."""
    op, arguments = OPS[node.target], in_examples(named_arguments(node))
    return Step(op, arguments, op.layout(arguments))


def in_examples(arguments: dict[str, Any]) -> Any:
    return tree_map_only((Tensor, *SYMBOLIC), in_example, value_of(arguments))


def example_key(value: Any) -> Any:
    if isinstance(value, Tensor):
        value = traced_signature(value)
    if isinstance(value, list | tuple):
        return tuple(map(example_key, value))
    return in_example(value) if isinstance(value, SYMBOLIC) else value
