"""Stock pointwise and reduction nodes as the expression ops, whose formulas are text."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from fusedk.lowering import ops
from fusedk.lowering.codegen.expression import FORMULAS
from fusedk.lowering.graph.nodes import aten, is_tensor, named_arguments, storages, value_of
from fusedk.lowering.kernels.pointwise.expressions import Kinds, expression_of, kinds_of
from fusedk.lowering.kernels.records import supported
from fusedk.lowering.ops.checks import FLOATS, ArgumentError
from fusedk.lowering.ops.definition import OPS
from fusedk.lowering.ops.expressions import REDUCTIONS
from fusedk.lowering.ops.shapes import axis_order, same_layout

_MOST_OPERANDS = 16
_COPIES = {aten.to.dtype, aten.clone.default, aten.contiguous.default}
_COMPOSITES = {aten.square.default, aten.clip.default, aten.min.other, aten.relu6.default}
# These do more than compute values, or take their shape from a tensor that they do not read.
_NOT_POINTWISE = {"alias", "detach", "_to_copy", "full_like", "zeros_like", "ones_like"}


def is_reduction(node: fx.Node) -> bool:
    return _name(node) in REDUCTIONS


def is_expressible(node: fx.Node) -> bool:
    """Whether a formula can give the node's very values and dtype, in a new tensor."""
    pointwise = _name(node) in FORMULAS and _name(node) not in _NOT_POINTWISE
    known = node.target in _COPIES or node.target in _COMPOSITES or OPS.get(node.target) is ops.add
    operands = node.all_input_nodes
    if not (pointwise or known or is_reduction(node)) or not operands:
        return False
    if not all(map(is_tensor, (node, *operands))) or storages([node]) & storages(operands):
        return False
    result, values = value_of(node), value_of(operands)
    # A comparison needs no gradient, but a launch list that is given such a tensor would.
    tracked = [result, *values] if result.dtype == torch.bool else [result]
    if any(x.requires_grad for x in tracked) or any(x.device != result.device for x in values):
        return False
    if is_reduction(node):  # A narrower `dtype` would round each term.
        kept = result.dtype in (values[0].dtype, torch.float32)
        return bool(kept and values[0].dtype in FLOATS and values[0].ndim)
    try:
        return _dtype_of(_formula([node], operands), kinds_of(values)) is result.dtype
    except TypeError:  # JSON cannot hold an argument.
        return False


def as_op(nodes: Sequence[fx.Node]) -> tuple[Any, tuple[Any, ...]]:
    """The target and arguments for expressible nodes in order, which all lead to the last."""
    last, result = nodes[-1], value_of(nodes[-1])
    operands = list(dict.fromkeys(x for n in nodes for x in n.all_input_nodes if x not in nodes))
    supported(len(operands) <= _MOST_OPERANDS, "it has too many operands")
    floats = all(x.dtype in FLOATS for x in (result, *value_of(operands)))
    supported(floats, "only floats are read and stored")
    if is_reduction(last):
        given, rank = named_arguments(last), value_of(last.args[0]).ndim
        named = [dim for dim in tree_leaves(given.get("dim")) if dim is not None]
        dims = sorted(dim % rank for dim in named or range(rank))
        op, nodes = ops.reduce_expression, nodes[:-1]
        rest: tuple[Any, ...] = (_name(last), dims, given.get("keepdim", False))
    else:
        op, rest = ops.map_expression, (axis_order(result),)  # type: ignore[assignment]
    arguments = (_formula(nodes, operands), operands, result.dtype, *rest)
    layout = op.layout(op.bind(*value_of(arguments)))
    supported(same_layout(layout, result), "its result is laid out in another way")
    return op, arguments


def _name(node: fx.Node) -> str | None:
    stock = isinstance(node.target, OpOverload) and node.target.namespace == "aten"
    return node.target.overloadpacket.__name__ if stock else None  # type: ignore[union-attr]


def _formula(nodes: Sequence[fx.Node], operands: Sequence[fx.Node]) -> str:
    names = {node: f"${index}" for index, node in enumerate([*operands, *nodes])}
    calls = [
        (overload, {key: names[x] if isinstance(x, fx.Node) else x for key, x in given.items()})
        for overload, given in map(_call, nodes)
    ]
    return json.dumps(calls, separators=(",", ":"))


def _call(node: fx.Node) -> tuple[str, dict[str, Any]]:
    if node.target in _COPIES:
        dtype = str(value_of(node).dtype).removeprefix("torch.")
        return "to.dtype", {"self": node.args[0], "dtype": dtype}
    if node.target in OPS:
        return "add.Tensor", dict(
            zip(("self", "other"), named_arguments(node).values(), strict=True)
        )
    return str(node.target).removeprefix("aten."), named_arguments(node)


@lru_cache(1024)
def _dtype_of(formula: str, kinds: Kinds) -> torch.dtype | None:
    """Under autocast a node has another. None if the generator refuses the formula."""
    try:
        return expression_of(formula, kinds)[1]
    except (ArgumentError, RuntimeError):
        return None
