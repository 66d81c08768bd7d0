"""Other spellings for the calls that Inductor's rewrites, or its code for a GPU, get wrong."""

import operator

import torch
from torch import fx

from fusedk.handover.functional import (
    CAST,
    SNAPSHOT,
    base_of,
    insert_call,
    interpose,
    is_tensor,
    value_of,
)
from fusedk.lowering.graph.nodes import aten, has_lazy_sign, named_arguments
from fusedk.lowering.ops.definition import LIBRARY

# A `clone` that Inductor leaves to torch.
LIBRARY.define("resolved(Tensor x) -> Tensor", tags=[torch.Tag.flexible_layout])
LIBRARY.impl("resolved", torch.clone, "CompositeExplicitAutograd")
_RESOLVED = torch.ops.fusedk.resolved.default
_REDUCTIONS = {aten.sum.dim_IntList, aten.prod.dim_int, aten.amax.default, aten.amin.default}
_EXTREMES = {aten.amax.default, aten.amin.default, aten.max.default, aten.min.default}
_EXTREMES |= {aten.max.dim, aten.min.dim}
_COMPARISONS = {getattr(aten, name).Tensor for name in ("eq", "ne", "ge", "gt", "le", "lt")}
# What may stand between a value and its extreme, or its comparison with that.
_EXACT = {CAST, SNAPSHOT, aten.abs.default, aten.neg.default, aten.clone.default, operator.getitem}


def respell_for_inductor(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if node.op == "placeholder" and has_lazy_sign(value_of(node)):
            _resolve_sign(node)
        elif node.target in (aten.add.Tensor, aten.sub.Tensor):
            _spell_alpha(node)
        elif node.target is aten.cat.default:
            _copy_parts(node)
        elif node.target in _COMPARISONS and len(node.all_input_nodes) == 2:
            _round_what_meets_its_extreme(*node.all_input_nodes)


def _resolve_sign(given: fx.Node) -> None:
    """Inductor's kernels would read the view's memory, and miss its sign."""
    if given.users:
        interpose(_RESOLVED, given, min(given.users))


def _round_what_meets_its_extreme(a: fx.Node, b: fx.Node) -> None:
    """Inductor skips the rounding of 16-bit values within a kernel, but not that of their maximum.

    So `x == x.amax()` would hold nowhere, and the gradient of `amax` would divide 0 by 0.
    """
    for values, bound in ((a, b), (b, a)):
        if (extreme := _sources_of(bound)[-1]).target not in _EXTREMES:
            continue
        reduced = _sources_of(extreme.all_input_nodes[0])
        shared = [x for x in _sources_of(values) if x in reduced and _is_16_bit(x)]
        if shared and shared[-1].op == "call_function" and shared[-1].target is not _RESOLVED:
            interpose(_RESOLVED, shared[-1], shared[-1].next)


def _sources_of(node: fx.Node) -> list[fx.Node]:
    """The node, and those that it follows from by views and exact ops."""
    is_unit_power = node.target is aten.pow.Tensor_Scalar and node.args[1] == 1
    is_exact = node.target in _EXACT or is_unit_power or base_of(node) is not node
    return [node, *(_sources_of(node.all_input_nodes[0]) if is_exact else ())]


def _is_16_bit(node: fx.Node) -> bool:
    return is_tensor(node) and value_of(node).dtype in (torch.float16, torch.bfloat16)


def _spell_alpha(node: fx.Node) -> None:
    """The rewrite of a GEMM and a sum into `addmm` forgets `alpha`."""
    left, right, alpha = named_arguments(node).values()
    if alpha == 1 or not (is_tensor(right) and value_of(node).is_floating_point()):
        return
    if value_of(right).dtype != value_of(node).dtype:
        right = insert_call(node, node, CAST, right, value_of(node).dtype)
    node.args, node.kwargs = (left, insert_call(node, node, aten.mul.Tensor, right, alpha)), {}


def _copy_parts(cat: fx.Node) -> None:
    """Inductor has parts written straight into the result, or the result be what was split.

    A sum over rows that shares its kernel with a sum over columns is then never written. And
    a result that is its operand's memory changes when that is written.
    """
    parts: list[fx.Node] = list(cat.args[0])  # type: ignore[arg-type]
    for place, part in enumerate(parts):
        if _is_gpu_reduction(base_of(part)) or (place == 0 and _are_one_split(parts)):
            parts[place] = insert_call(cat, cat, SNAPSHOT, part)
    cat.update_arg(0, parts)


def _is_gpu_reduction(node: fx.Node) -> bool:
    return node.target in _REDUCTIONS and not value_of(node).is_cpu


def _are_one_split(parts: list[fx.Node]) -> bool:
    splits = {part.args[0] if part.target is operator.getitem else None for part in parts}
    return [getattr(x, "target", None) for x in splits] == [aten.split_with_sizes.default]
