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
from fusedk.lowering.kernels.records import Launch, Step, main_kernel, supported
from fusedk.lowering.library.user import UserOp, uncached
from fusedk.lowering.ops.definition import OPS, results_in
from fusedk.lowering.ops.policy import Policy
from fusedk.lowering.passes.gradients import plan_training, split_mlp
from fusedk.lowering.passes.precompile import note_launches
from fusedk.lowering.passes.stored_weights import dequantise_weights, reads_stored_weights
from fusedk.lowering.regions.epilogues import NORMS
from fusedk.lowering.regions.planner import plan
from fusedk.lowering.regions.program import stand_in, traced_signature
from fusedk.lowering.runtime.platform import Device, Unsupported, runtime_for
from fusedk.lowering.runtime.targets import description_of, platform_named, platform_of
from fusedk.lowering.shapes import example_size
from fusedk.lowering.torch_internals import tree_leaves, tree_map_only
from fusedk.lowering.training import FORMULAS

_PLATFORM, _LEFT_OUT = "fusedk_platform", "fusedk_left_out"
ALONE = "away from fusedk's products and attention, Inductor fuses it better"
_CASTS_AND_MODULATIONS, _MOST_STEPS_TO_A_LAYER = (
    (aten.to.dtype, aten.mul.Tensor, aten.add.Tensor),
    4,
)
_FEW_LOGITS = 2**20  # Cutting so few into chunks costs more than it saves.
_LOOP_FACTOR = 64  # A GPU needs so many times more to keep busy, if the host loops over the chunks.
# A model repeats its layers, and each is planned once.
_KERNELS: WeakKeyDictionary[fx.Graph, dict[Any, str]] = WeakKeyDictionary()


def select(
    graph: fx.Graph, policy: Policy, platform: str | None = None, draws_masks: bool = True
) -> None:
    written = all_writes(graph.nodes)
    # In training, a norm goes with the layers that read it.
    for node in sorted(graph.nodes, key=lambda x: OPS.get(x.target) in NORMS):
        if node.target in OPS:
            node.meta[_PLATFORM] = platform
            if is_tensor(node) and needs_gradient(node) and written & storages([node]):
                _hand_out_a_copy(node)
            if OPS[node.target] is ops.linear_cross_entropy:
                _select_chunks(node, policy)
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
        if policy == "auto" and op in NORMS:
            supported(_feeds_a_layer(node), ALONE)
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


def _feeds_a_layer(node: fx.Node) -> bool:
    """Whether a GEMM of fusedk's reads it, perhaps after pointwise work, in both of its passes."""
    layers = (ops.linear, ops.gated_mlp)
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
        options: dict[str, Any] = {"device": _tensors_device(node)}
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


def _select_chunks(node: fx.Node, policy: Policy) -> None:
    """Select the chunked loss. Even on stock ops, its own loop keeps the logits small."""
    given = value_of(named_arguments(node))
    logits, is_listed = (
        given["x"].shape[0] * given["weight"].shape[0],
        bool(chunked_launches(node, policy)),
    )
    loops_on_gpu = not is_listed and device_of(node).architecture.is_gpu
    for site in fused_sites(node):
        site.op = ops.linear_cross_entropy.name
    if policy == "auto" and statically_known_true(
        logits <= _FEW_LOGITS * (_LOOP_FACTOR if loops_on_gpu else 1)
    ):
        return dissolve(node, "its logits are so few that Inductor's one pass is faster")
    try:
        step, rows = step_of(node), ops.cross_entropy_in_place
        chunk = rows.bind(step["x"].new_empty(1, len(step["weight"])), step["labels"].new_empty(1))
        loss = Step(rows, chunk, rows.layout(chunk))
        kernel, reason = main_kernel(plan([loss], loss.results, device_of(node), policy)), None
    except Unsupported as error:
        kernel, reason = None, f"it runs a chunk at a time on stock ops, since {error}"
    for site in fused_sites(node):
        if site.pattern == "cross_entropy":
            site.kernel, site.reason = kernel, reason
        elif is_listed:
            site.kernel = "hopper/gemm"
        else:
            site.reason = "its products run on torch's library, a chunk at a time"
    node.target = FORMULAS[ops.linear_cross_entropy].with_policy[policy]


def chunked_launches(node: fx.Node, policy: Policy) -> list[Launch]:
    """Those of a chunked loss, or none if its chunks are a loop on the host."""
    op, given = (
        ops.cross_entropy_in_chunks,
        ops.linear_cross_entropy.bind(*node.args, **node.kwargs),
    )
    learned = (value_of(given[name]) for name in ("x", "weight", "bias"))
    wanted = [value_of(node).requires_grad and x is not None and x.requires_grad for x in learned]
    try:
        arguments = op.bind(**_in_examples(given), wanted=wanted)
        step = Step(op, arguments, op.layout(arguments))
        return plan([step], step.results, device_of(node), policy)
    except Unsupported:
        return []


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


def leave_out_if_refused(node: fx.Node, policy: Policy) -> None:
    """Keep an op that can no longer dissolve out of the launch lists, if no GPU kernel takes it."""
    node.meta[_PLATFORM] = None
    try:
        supported(device_of(node).architecture.is_gpu, "a CPU gains nothing by that")
        _kernel_for(node, policy)
    except Unsupported:
        node.meta[_LEFT_OUT] = True


def is_joinable(node: fx.Node) -> bool:
    """Whether the node is an op that a launch list may hold."""
    return node.target in OPS and not needs_gradient(node) and _LEFT_OUT not in node.meta


def is_result(node: fx.Node) -> bool:
    """Whether the node takes one of an op's several results."""
    picks = node.target is operator.getitem and not is_tensor(node.args[0])
    return picks and node.all_input_nodes[0].target in OPS


def maker_of(operand: fx.Node) -> fx.Node:
    """The node that computes what the operand is a view of."""
    base = base_of(operand)
    return base.all_input_nodes[0] if is_result(base) else base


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
    op, arguments = OPS[node.target], _in_examples(named_arguments(node))
    return Step(op, arguments, op.layout(arguments))


def _in_examples(arguments: dict[str, Any]) -> Any:
    return tree_map_only((Tensor, *SYMBOLIC), in_example, value_of(arguments))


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
