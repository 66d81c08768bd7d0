"""Selecting how a linear layer with its loss runs: as one list, as a loop, or under Inductor."""

import operator

from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusedk.lowering import ops
from fusedk.lowering.graph.building import add_call
from fusedk.lowering.graph.effects import erase_unused
from fusedk.lowering.graph.nodes import VALUE, aten, named_arguments, value_of
from fusedk.lowering.graph.sites import fused_sites
from fusedk.lowering.kernels.loss.cross_entropy import MANY_CLASSES
from fusedk.lowering.kernels.records import Launch, Step, main_kernel
from fusedk.lowering.ops.policy import Policy, weighs_stock
from fusedk.lowering.passes.op_nodes import (
    device_of,
    dissolve,
    in_example,
    in_examples,
    needs_gradient,
    step_of,
)
from fusedk.lowering.regions.planner import plan
from fusedk.lowering.runtime.platform import Unsupported
from fusedk.lowering.training import FORMULAS

_VECTOR = 8
_FEW_LOGITS = 2**20  # Cutting so few into chunks costs more than it saves.
_LOOP_FACTOR = 64  # A GPU needs so many times more to keep busy, if the host loops over the chunks.


def select_chunks(node: fx.Node, policy: Policy) -> None:
    """Even on stock ops, the op's own loop keeps the logits small."""
    is_listed = bool(chunked_launches(node, policy)) or _pad_if_that_lists_it(node, policy)
    for site in fused_sites(node):
        site.op = ops.linear_cross_entropy.name
    if weighs_stock(policy) and _has_few_logits(node, is_listed):
        return dissolve(node, "its logits are so few that Inductor's one pass is faster")
    _note_kernels(node, policy, is_listed)
    if is_listed and not needs_gradient(node):
        _make_joinable(node, policy)
    else:
        node.target = FORMULAS[ops.linear_cross_entropy].with_policy[policy]


def _pad_if_that_lists_it(node: fx.Node, policy: Policy) -> bool:
    """Give both operands rows of whole vectors. A loop on the host costs more than those copies."""
    plain, width = node.args, value_of(node.args[0]).shape[1]
    is_odd = (
        isinstance(width, int)
        and width % _VECTOR
        and device_of(node).under(policy).architecture.wgmma
    )
    if not is_odd or _has_few_logits(node, is_listed=False):
        return False
    pads = [
        add_call(node, node, aten.constant_pad_nd.default, x, [0, -width % _VECTOR])
        for x in plain[:2]
    ]
    for pad in pads:
        value_of(pad).requires_grad_(needs_gradient(node) and value_of(pad.args[0]).requires_grad)
    node.args = (*pads, *plain[2:])
    if chunked_launches(node, policy):
        return True
    node.args = plain
    erase_unused(pads)
    return False


def _has_few_logits(node: fx.Node, is_listed: bool) -> bool:
    tokens, classes = (value_of(operand).shape[0] for operand in node.args[:2])
    if is_listed and in_example(classes) >= MANY_CLASSES:  # Inductor would make more calls.
        return False
    loops_on_gpu = not is_listed and device_of(node).architecture.is_gpu
    most = _FEW_LOGITS * (_LOOP_FACTOR if loops_on_gpu else 1)
    return statically_known_true(tokens * classes <= most)


def _note_kernels(node: fx.Node, policy: Policy, is_listed: bool) -> None:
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


def _make_joinable(node: fx.Node, policy: Policy) -> None:
    """Turn it into the op that its formula would call, which may then join a list."""
    op = ops.cross_entropy_in_chunks
    node.args, node.kwargs = (*named_arguments(node).values(), [False] * 3), {}
    node.target = op.with_policy[policy]
    with value_of(node).fake_mode:
        node.meta[VALUE] = op.layout(value_of(named_arguments(node)))
    total = add_call(node.next, node, operator.getitem, node, 0)
    node.replace_all_uses_with(total, lambda user: user is not total)


def chunked_launches(node: fx.Node, policy: Policy) -> list[Launch]:
    """Those of a chunked loss, or none if its chunks are a loop on the host."""
    op = ops.cross_entropy_in_chunks
    given = ops.linear_cross_entropy.bind(*node.args, **node.kwargs)
    learned = (value_of(given[name]) for name in ("x", "weight", "bias"))
    wanted = [value_of(node).requires_grad and x is not None and x.requires_grad for x in learned]
    try:
        arguments = op.bind(**in_examples(given), wanted=wanted)
        step = Step(op, arguments, op.layout(arguments))
        return plan([step], step.results, device_of(node), policy)
    except Unsupported:
        return []
