"""Selecting for each op fusedk's kernel, or stock ops for the vendor's libraries and Inductor."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from fusedk.lowering import ops
from fusedk.lowering.graph.effects import all_writes
from fusedk.lowering.graph.nodes import (
    VALUE,
    aten,
    base_of,
    is_tensor,
    named_arguments,
    readers_of,
    storages,
    tensors_in,
    value_of,
)
from fusedk.lowering.graph.sites import fused_sites, origin_of, set_fused_sites
from fusedk.lowering.kernels.records import main_kernel, supported
from fusedk.lowering.library.user import UserOp, uncached
from fusedk.lowering.ops.definition import OPS
from fusedk.lowering.ops.policy import Policy, weighs_stock
from fusedk.lowering.passes.gradients import plan_training, split_mlp
from fusedk.lowering.passes.losses import select_chunks
from fusedk.lowering.passes.op_nodes import (
    LEFT_OUT,
    PLATFORM,
    device_of,
    dissolve,
    example_key,
    is_intact,
    needs_gradient,
    note_kernel,
    step_of,
    tensors_device,
)
from fusedk.lowering.passes.precompile import note_launches
from fusedk.lowering.passes.stored_weights import dequantise_weights, reads_stored_weights
from fusedk.lowering.regions.epilogues import NORMS
from fusedk.lowering.regions.planner import plan
from fusedk.lowering.runtime.platform import Unsupported
from fusedk.lowering.runtime.targets import platform_named, platform_of
from fusedk.lowering.training import FORMULAS

ALONE = "away from fusedk's products and attention, Inductor fuses it better"
_CASTS_AND_MODULATIONS, _MOST_STEPS_TO_A_LAYER = (
    (aten.to.dtype, aten.mul.Tensor, aten.add.Tensor),
    4,
)
# A model repeats its layers, and each is planned once.
_KERNELS: WeakKeyDictionary[fx.Graph, dict[Any, str]] = WeakKeyDictionary()


def select(
    graph: fx.Graph, policy: Policy, platform: str | None = None, draws_masks: bool = True
) -> None:
    written = all_writes(graph.nodes)
    # In training, a norm goes with the layers that read it.
    for node in sorted(graph.nodes, key=lambda x: OPS.get(x.target) in NORMS):
        if node.target in OPS:
            node.meta[PLATFORM] = platform
            if is_tensor(node) and needs_gradient(node) and written & storages([node]):
                _hand_out_a_copy(node)
            if OPS[node.target] is ops.linear_cross_entropy:
                select_chunks(node, policy)
            elif OPS[node.target] is ops.attention_with_dropout:
                _select_dropout(node, policy, written, draws_masks)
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
    node.meta[PLATFORM] = neighbour.meta[PLATFORM]
    _select(node, policy)


def accept_like(node: fx.Node, core: fx.Node, policy: Policy) -> None:
    """Accept an op, made after its graph's selection, that this core's kernel will do."""
    node.meta[PLATFORM] = core.meta[PLATFORM]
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
    if isinstance(op, UserOp):
        return False
    for site in fused_sites(node):
        site.op = op.name
    values = value_of(named_arguments(node))
    wanted = [name for name, x in values.items() if isinstance(x, Tensor) and x.requires_grad]
    try:
        # Its gradient may need tensors that the model's own spelling did not keep.
        intact = is_intact(node, written)
        supported(intact, "its gradient needs a tensor that is written")
        if weighs_stock(policy) and op in NORMS:
            supported(_feeds_a_layer(node), ALONE)
        if weighs_stock(policy) and op is ops.apply_gate:
            adapted = FORMULAS[ops.add_low_rank].with_policy[policy]
            supported(all(x.target is adapted for x in node.all_input_nodes), ALONE)
        launches, backward = plan_training(step_of(node), wanted, device_of(node), policy)
        supported(launches, "its tensors are empty")
    except Unsupported as reason:
        if (weighs_stock(policy) or not intact) and not reads_stored_weights(node):
            dissolve(node, str(reason))
        return node.target not in OPS
    node.target = FORMULAS[op].with_policy[policy]
    note_kernel(node, main_kernel(launches))
    note_launches(node, launches, backward)
    return True


def _feeds_a_layer(node: fx.Node) -> bool:
    """Whether a GEMM of fusedk's reads it, perhaps after pointwise work, in both of its passes."""
    layers = (ops.linear, ops.scaled_linear, ops.gated_mlp)
    ours = {overload for op in layers for overload in FORMULAS[op].with_policy.values()}
    readers = readers_of(node)
    for _ in range(_MOST_STEPS_TO_A_LAYER):
        if any(reader.target in ours for reader in readers):
            return True
        pointwise = (x for x in readers if x.target in _CASTS_AND_MODULATIONS)
        readers = [later for reader in pointwise for later in readers_of(reader)]
    return False


def _select_dropout(node: fx.Node, policy: Policy, written: set[int], draws_masks: bool) -> None:
    """Give the op seeds from torch's generator, if fusedk's kernels take it."""
    for site in fused_sites(node):
        site.op = ops.attention.name
    if not (draws_masks and needs_gradient(node)) or _has_size_from_data(node):
        return dissolve(node, "its dropout is left to torch, outside training or on request")
    given = named_arguments(node)
    with node.graph.inserting_before(node):
        heads = [node.graph.call_method("size", (given["query"], axis)) for axis in (0, 1)]
    for axis, size in enumerate(heads):
        size.meta[VALUE] = value_of(given["query"]).shape[axis]
    with node.graph.inserting_before(node):
        options: dict[str, Any] = {"device": tensors_device(node)}
        seeds = node.graph.call_function(aten.randint.default, (2**63 - 1, heads), options)
    with value_of(node).fake_mode:
        seeds.meta[VALUE] = torch.empty(value_of(heads), dtype=torch.int64, **options)
    node.args, node.kwargs = tuple((given | {"seeds": seeds}).values()), {}
    _select_formula(node, policy, written)
    if node.target is not FORMULAS[ops.attention_with_dropout].with_policy[policy]:
        if node.target in OPS:
            dissolve(node, "no kernel takes its gradient")
        node.args = tuple(given.values())
        for unused in (seeds, *heads):
            node.graph.erase_node(unused)
    for site in fused_sites(node):
        site.op = ops.attention.name


def _has_size_from_data(node: fx.Node) -> bool:
    return has_free_unbacked_symbols(tensors_in(value_of(node.all_input_nodes)))


def _select_at_run_time(node: fx.Node, policy: Policy) -> None:
    """Let each call pick a kernel: Inductor cannot compile attention for sizes that may be 1."""
    op = OPS[node.target]
    for site in fused_sites(node):
        site.op, site.reason = op.name, "a size depends on the data, so each call picks a kernel"
    node.target = (FORMULAS[op] if needs_gradient(node) else op).with_policy[policy]


def _select_plain_layer(node: fx.Node, policy: Policy, reason: str) -> None:
    """Let only the dequantisation fall back: the layer itself may still have a kernel."""
    sites = fused_sites(node)
    for site in sites:
        if site.pattern == "dequantise":
            site.reason = reason
    set_fused_sites(node, tuple(site for site in sites if site.pattern != "dequantise"))
    dequantise_weights(node)
    _select(node, policy)


def leave_out_if_refused(node: fx.Node, policy: Policy) -> None:
    """Keep an op that can no longer dissolve out of the launch lists, if no GPU kernel takes it."""
    node.meta[PLATFORM] = None
    try:
        supported(device_of(node).architecture.is_gpu, "a CPU gains nothing by that")
        _kernel_for(node, policy)
    except Unsupported:
        node.meta[LEFT_OUT] = True


def _kernel_for(node: fx.Node, policy: Policy) -> str:
    if weighs_stock(policy):
        supported(not needs_gradient(node), "Inductor is faster where a gradient is needed")
    kernels = _KERNELS.setdefault(node.graph, {})
    key = (node.target, example_key(value_of([*named_arguments(node).values()])), device_of(node))
    if key not in kernels:
        step = step_of(node)
        launches = plan([step], step.results, device_of(node), policy)
        supported(launches, "its tensors are empty")
        kernels[key] = main_kernel(launches)
    is_einsum = OPS[node.target] is ops.einsum
    if weighs_stock(policy) and is_einsum and kernels[key] == "portable/map_expression":
        # Such as the angles of a RoPE table, whose readers would then cut the list.
        follows = any(base_of(x).target in OPS for x in node.all_input_nodes)
        supported(follows, "it has no sum, so Inductor fuses it with its neighbours")
    return kernels[key]


def _select_user_kernel(node: fx.Node, op: UserOp[..., Any]) -> None:
    platform = platform_named(node.meta[PLATFORM] or platform_of(tensors_device(node)))
    if kernel := op.kernels.get(platform):
        node.target = uncached(op.external)
        note_kernel(node, f"user/{kernel.__name__}")
    else:
        dissolve(node, f"{op.name} has no {platform} kernel")
        node.target = uncached(op.inline)
