"""Selecting for each op fusedk's kernel, or stock ops for the vendor's libraries and Inductor."""

import operator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

from fusedk.lowering import ops
from fusedk.lowering.graph.effects import all_writes
from fusedk.lowering.graph.nodes import (
    SYMBOLIC,
    base_of,
    is_tensor,
    named_arguments,
    storages,
    tensors_in,
    value_of,
)
from fusedk.lowering.graph.sites import fused_sites, origin_of, set_fused_sites
from fusedk.lowering.kernels.records import Step, main_kernel, supported
from fusedk.lowering.library.user import UserOp, uncached
from fusedk.lowering.ops.definition import OPS, results_in
from fusedk.lowering.ops.policy import Policy
from fusedk.lowering.passes.gradients import plan_training, split_mlp
from fusedk.lowering.passes.precompile import note_launches
from fusedk.lowering.passes.stored_weights import dequantise_weights, reads_stored_weights
from fusedk.lowering.regions.planner import plan
from fusedk.lowering.regions.program import stand_in, traced_signature
from fusedk.lowering.runtime.platform import Device, Unsupported, runtime_for
from fusedk.lowering.runtime.targets import description_of, platform_named, platform_of
from fusedk.lowering.shapes import example_size
from fusedk.lowering.torch_internals import tree_leaves, tree_map_only
from fusedk.lowering.training import FORMULAS

_PLATFORM = "fusedk_platform"
_FEW_LOGITS = 2**20  # Cutting so few into chunks costs more than it saves.
# A model repeats its layers, and each is planned once.
_KERNELS: WeakKeyDictionary[fx.Graph, dict[Any, str]] = WeakKeyDictionary()


def select(graph: fx.Graph, policy: Policy, platform: str | None = None) -> None:
    written = all_writes(graph.nodes)
    for node in graph.nodes:
        if node.target in OPS:
            node.meta[_PLATFORM] = platform
            if is_tensor(node) and needs_gradient(node) and written & storages([node]):
                _hand_out_a_copy(node)
            if OPS[node.target] is ops.linear_cross_entropy:
                _select_chunks(node, policy)
            elif OPS[node.target] is ops.attention and _has_size_from_data(node):
                _select_at_run_time(node, policy)
            elif not (needs_gradient(node) and _select_formula(node, policy, written)):
                if OPS[node.target] is ops.gated_mlp:  # It has a formula, and no kernel.
                    _select(split_mlp(node), policy)
                _select(node, policy)


def _hand_out_a_copy(node: fx.Node) -> None:
    """Copy the result, which torch's attention keeps for the gradient and the model may write."""
    with node.graph.inserting_after(node):
        copy = node.graph.call_function(torch.clone, (node,))
    copy.meta = origin_of(node)
    node.replace_all_uses_with(copy, lambda user: user is not copy)


def select_like(node: fx.Node, neighbour: fx.Node, policy: Policy) -> None:
    """Select a kernel for an op that is made after its graph's selection."""
    node.meta[_PLATFORM] = neighbour.meta[_PLATFORM]
    _select(node, policy)


def accept_like(node: fx.Node, core: fx.Node, policy: Policy) -> None:
    """Accept an op, made after its graph's selection, that this core's kernel will do."""
    node.meta[_PLATFORM] = core.meta[_PLATFORM]
    node.target = OPS[node.target].with_policy[policy]


def _select(node: fx.Node, policy: Policy) -> None:
    op = OPS[node.target]
    for site in fused_sites(node):
        site.op = op.name
    if isinstance(op, UserOp):
        return _select_user_kernel(node, op)
    try:
        kernel = _kernel_for(node, policy)
    except Unsupported as reason:
        if reads_stored_weights(node):
            _select_plain_layer(node, policy, str(reason))
        else:
            dissolve(node, str(reason))
    else:
        node.target = op.with_policy[policy]
        note_kernel(node, kernel)


def _select_formula(node: fx.Node, policy: Policy, written: set[int]) -> bool:
    """Settle an op that needs a gradient, unless its forward pass alone may have a kernel."""
    op = OPS[node.target]
    if isinstance(op, UserOp) or reads_stored_weights(node):
        return False
    for site in fused_sites(node):
        site.op = op.name
    values = value_of(named_arguments(node))
    wanted = [name for name, x in values.items() if isinstance(x, Tensor) and x.requires_grad]
    try:
        # Its gradient may need tensors that the model's own spelling did not keep.
        intact = written.isdisjoint(storages([node, *node.all_input_nodes]))
        supported(intact, "its gradient needs a tensor that is written")
        launches, backward = plan_training(step_of(node), wanted, device_of(node), policy)
        supported(launches, "its tensors are empty")
    except Unsupported as reason:
        if policy == "auto" or not intact:
            dissolve(node, str(reason))
        return node.target not in OPS
    node.target = FORMULAS[op].with_policy[policy]
    note_kernel(node, main_kernel(launches))
    note_launches(node, launches, backward)
    return True


def _has_size_from_data(node: fx.Node) -> bool:
    return has_free_unbacked_symbols(tensors_in(value_of(node.all_input_nodes)))


def _select_at_run_time(node: fx.Node, policy: Policy) -> None:
    """Let each call pick a kernel: Inductor cannot compile attention for sizes that may be 1."""
    op = OPS[node.target]
    for site in fused_sites(node):
        site.op, site.reason = op.name, "a size depends on the data, so each call picks a kernel"
    node.target = (FORMULAS[op] if needs_gradient(node) else op).with_policy[policy]


def _select_chunks(node: fx.Node, policy: Policy) -> None:
    """Select the chunked loss. Even on stock ops, its own loop keeps the logits small."""
    given = value_of(named_arguments(node))
    logits = given["x"].shape[0] * given["weight"].shape[0]
    if policy == "auto" and statically_known_true(logits <= _FEW_LOGITS):
        for site in fused_sites(node):
            site.op = ops.linear_cross_entropy.name
        return dissolve(node, "its logits are so few that Inductor's one pass is faster")
    try:
        step, rows = step_of(node), ops.cross_entropy_in_place
        chunk = rows.bind(step["x"].new_empty(1, len(step["weight"])), step["labels"].new_empty(1))
        loss = Step(rows, chunk, rows.layout(chunk))
        kernel, reason = main_kernel(plan([loss], loss.results, device_of(node), policy)), None
    except Unsupported as error:
        kernel, reason = None, f"it runs a chunk at a time on stock ops, since {error}"
    for site in fused_sites(node):
        site.op = ops.linear_cross_entropy.name
        if site.pattern == "cross_entropy":
            site.kernel, site.reason = kernel, reason
        else:
            site.reason = "its products run on torch's library, a chunk at a time"
    node.target = FORMULAS[ops.linear_cross_entropy].with_policy[policy]


def _select_plain_layer(node: fx.Node, policy: Policy, reason: str) -> None:
    """Let only the dequantisation fall back: the layer itself may still have a kernel."""
    sites = fused_sites(node)
    for site in sites:
        if site.pattern == "dequantise":
            site.reason = reason
    set_fused_sites(node, tuple(site for site in sites if site.pattern != "dequantise"))
    dequantise_weights(node)
    _select(node, policy)


def dissolve(node: fx.Node, reason: str) -> None:
    """Let the op become stock ops: an opaque op that gains nothing blocks Inductor's fusion."""
    node.target = OPS[node.target].inline
    for site in fused_sites(node):
        site.kernel, site.reason = None, reason


def note_kernel(node: fx.Node, kernel: str) -> None:
    for site in fused_sites(node):
        site.kernel = kernel


def needs_gradient(node: fx.Node) -> bool:
    return not OPS[node.target].writes and any(x.requires_grad for x in results_in(value_of(node)))


def is_result(node: fx.Node) -> bool:
    """Whether the node takes one of an op's several results."""
    picks = node.target is operator.getitem and not is_tensor(node.args[0])
    return picks and node.all_input_nodes[0].target in OPS


def device_of(node: fx.Node) -> Device:
    """The device that the op is planned for."""
    if platform := node.meta.get(_PLATFORM):
        return description_of(platform)
    return runtime_for(_tensors_device(node)).device


def _tensors_device(node: fx.Node) -> torch.device:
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
    op = OPS[node.target]
    arguments = tree_map_only((Tensor, *SYMBOLIC), in_example, value_of(named_arguments(node)))
    return Step(op, arguments, op.layout(arguments))


def _kernel_for(node: fx.Node, policy: Policy) -> str:
    if policy == "auto":
        supported(not needs_gradient(node), "Inductor is faster where a gradient is needed")
    kernels = _KERNELS.setdefault(node.graph, {})
    key = (node.target, example_key(value_of([*named_arguments(node).values()])), device_of(node))
    if key not in kernels:
        step = step_of(node)
        launches = plan([step], step.results, device_of(node), policy)
        supported(launches, "its tensors are empty")
        kernels[key] = main_kernel(launches)
    is_einsum = OPS[node.target] is ops.einsum
    if policy == "auto" and is_einsum and kernels[key] == "portable/map_expression":
        # Such as the angles of a RoPE table, whose readers would then cut the list.
        follows = any(base_of(x).target in OPS for x in node.all_input_nodes)
        supported(follows, "it has no sum, so Inductor fuses it with its neighbours")
    return kernels[key]


def example_key(value: Any) -> Any:
    if isinstance(value, Tensor):
        value = traced_signature(value)
    if isinstance(value, list | tuple):
        return tuple(map(example_key, value))
    return in_example(value) if isinstance(value, SYMBOLIC) else value


def _select_user_kernel(node: fx.Node, op: UserOp[..., Any]) -> None:
    platform = platform_named(node.meta[_PLATFORM] or platform_of(_tensors_device(node)))
    if kernel := op.kernels.get(platform):
        node.target = uncached(op.external)
        note_kernel(node, f"user/{kernel.__name__}")
    else:
        dissolve(node, f"{op.name} has no {platform} kernel")
        node.target = uncached(op.inline)
