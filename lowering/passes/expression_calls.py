"""Stock pointwise and reduction nodes as the expression ops."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import fx

from fusedk.lowering import ops
from fusedk.lowering.checks import FLOATS, ArgumentError
from fusedk.lowering.expression.ir import Expression, inputs, term
from fusedk.lowering.expression.text import as_text
from fusedk.lowering.expression.tracing import example_of, is_pointwise, trace
from fusedk.lowering.graph.effects import erase_unused
from fusedk.lowering.graph.nodes import aten, is_tensor, named_arguments, storages, value_of
from fusedk.lowering.graph.sites import Site, fused_sites, set_fused_sites, site_at
from fusedk.lowering.kernels.records import supported
from fusedk.lowering.ops.definition import Op
from fusedk.lowering.ops.expressions import READABLE, REDUCTIONS
from fusedk.lowering.shapes import axis_order, same, same_layout
from fusedk.lowering.torch_internals import OpOverload, tree_leaves

POINTWISE = "pointwise"
_MOST_OPERANDS, _MOST_NODES = 16, 256
CASTS = (aten.to.dtype, torch.ops.prims.convert_element_type.default)
_COPIES = {*CASTS, aten.clone.default, aten.contiguous.default}
# Other names for pointwise ops, and functions that torch writes in them.
_COMPOSITES = {
    *("absolute", "arccos", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "clip", "divide"),
    *("fix", "greater", "greater_equal", "isfinite", "less", "less_equal", "multiply", "negative"),
    *("not_equal", "relu6", "selu", "special_erf", "special_erfc", "special_expit", "special_ndtr"),
    *("square", "subtract", "true_divide"),
}
# These give another view, or may give another shape or device.
_NOT_POINTWISE = {"alias", "_to_copy", "new_full", "new_zeros", "new_ones"}
_NOT_POINTWISE |= {"full_like", "zeros_like", "ones_like"}
# Dynamo's own calls of these are not respelt as ATen's.
_FILLS: dict[object, float] = {torch.zeros_like: 0.0, torch.ones_like: 1.0}
_PLACEMENT = ("device", "layout", "pin_memory", "memory_format")  # The traced result shows these.


class ExpressionCall(NamedTuple):
    """An expression op, with its arguments."""

    op: Op[..., Any]
    arguments: tuple[Any, ...]

    @property
    def operands(self) -> list[fx.Node]:
        return list(self.arguments[1])

    @property
    def text(self) -> str:
        expression = Expression.parse(self.arguments[0])
        return as_text(expression, [f"x{index}" for index in range(expression.arity)])


class _Operand(NamedTuple):
    """A node among a call's arguments, with all that type promotion knows of it."""

    place: int
    dtype: torch.dtype
    has_axes: bool


def is_reduction(node: fx.Node) -> bool:
    return _name(node) in REDUCTIONS


def is_expressible(node: fx.Node) -> bool:
    """Whether an expression can give the node's very values and dtype."""
    name, operands = _name(node), node.all_input_nodes
    if node.target in _FILLS and not node.kwargs and all(map(is_tensor, (node, *operands))):
        return value_of(node).dtype in FLOATS and not value_of(operands[0]).requires_grad
    if name is None or name in _NOT_POINTWISE or not operands:
        return False
    if not all(map(is_tensor, (node, *operands))):
        return False
    composite = node.target in _COPIES or name in _COMPOSITES or node.target is aten.min.other
    if not (composite or is_pointwise(node.target) or is_reduction(node) or _is_prelu(node)):
        return False
    if name != "detach" and storages([node]) & storages(operands):
        return False
    result, values = value_of(node), value_of(operands)
    # These need no gradient themselves, but a launch list that is given such a tensor would.
    is_constant = result.dtype == torch.bool or name == "detach"
    tracked = [result, *values] if is_constant else [result]
    if any(x.requires_grad for x in tracked) or any(x.device != result.device for x in values):
        return False
    if any(x.dtype not in READABLE for x in values):
        return False
    if is_reduction(node):  # A narrower `dtype` would round each term.
        kept = result.dtype in (values[0].dtype, torch.float32)
        return bool(kept and values[0].dtype in FLOATS and values[0].ndim)
    return expression_of(node) is not None


def _is_prelu(node: fx.Node) -> bool:
    """Whether the node is a PReLU whose slopes broadcast as other operands do."""
    if node.target is not aten.prelu.default:
        return False
    x, slopes = value_of(node.args)
    return bool(x.ndim == 2 or (x.ndim and same(slopes.numel(), 1)))


def expression_of(node: fx.Node) -> Expression | None:
    """The expression of one node, with an input for each of its `all_input_nodes`."""
    if node.target in _FILLS:
        return Expression.of(term(_FILLS[node.target]), 1)
    places = {x: index for index, x in enumerate(node.all_input_nodes)}
    dtype, given = value_of(node).dtype, named_arguments(node)
    target: Any
    if node.target in _COPIES:
        target, given = aten.to.dtype, {"self": node.args[0], "dtype": dtype, "copy": True}
    else:
        target = aten._prelu_kernel.default if node.target is aten.prelu.default else node.target
        given = {name: x for name, x in given.items() if name not in _PLACEMENT}

    def described(x: Any) -> Any:
        return _Operand(places[x], value_of(x).dtype, value_of(x).ndim > 0) if x in places else x

    if any(isinstance(x, list | tuple) for x in given.values()):
        return None
    arguments = tuple((name, described(x)) for name, x in given.items())
    return _traced(target, arguments, len(places), dtype, repr(arguments))


@lru_cache(4096)
def _traced(
    target: Any, arguments: tuple[tuple[str, Any], ...], arity: int, dtype: torch.dtype, _text: str
) -> Expression | None:
    """Trace one call, or return None if it has no expression of this `dtype`, as under autocast.

    `_text` is for the cache's key, where it tells 0 from -0, and 1 from True.
    """
    kinds = {x.place: x for _, x in arguments if isinstance(x, _Operand)}

    def function(*tensors: torch.Tensor) -> Any:
        return target(
            **{k: tensors[x.place] if isinstance(x, _Operand) else x for k, x in arguments}
        )

    try:
        examples = [example_of(*kinds[place][1:]) for place in range(arity)]
        expression, traced_dtype = trace(function, examples)
    except (ArgumentError, KeyError, RuntimeError, TypeError):
        return None
    return expression if traced_dtype == dtype else None


def expression_call(nodes: Sequence[fx.Node]) -> ExpressionCall:
    """One call that computes these expressible nodes, which are in order and lead to the last."""
    last, result = nodes[-1], value_of(nodes[-1])
    operands = list(dict.fromkeys(x for n in nodes for x in n.all_input_nodes if x not in nodes))
    supported(len(operands) <= _MOST_OPERANDS, f"it reads over {_MOST_OPERANDS} tensors")
    supported(result.dtype in FLOATS, "only floats are stored")
    supported(_name(last) != "detach", "its result is a view")
    terms = dict(zip(operands, inputs(len(operands)), strict=True))
    for node in nodes:
        expression = None if is_reduction(node) else expression_of(node)
        arguments = [terms[x] for x in node.all_input_nodes]
        terms[node] = expression(*arguments) if expression else arguments[0]
    whole = Expression.of(terms[last], len(operands))
    supported(len(whole.nodes) <= _MOST_NODES, f"it has over {_MOST_NODES} operations")
    if is_reduction(last):
        given, rank = named_arguments(last), value_of(last.args[0]).ndim
        named = [dim for dim in tree_leaves(given.get("dim")) if dim is not None]
        dims = sorted(dim % rank for dim in named or range(rank))
        op: Op[..., Any] = ops.reduce_expression
        rest: tuple[Any, ...] = (_name(last), dims, given.get("keepdim", False))
    else:
        op, rest = ops.map_expression, (axis_order(result),)
    call = ExpressionCall(op, (whole.serialised(), operands, result.dtype, *rest))
    layout = op.layout(op.bind(*value_of(call.arguments)))
    supported(same_layout(layout, result), "its result is laid out in another way")
    return call


def new_site(nodes: Sequence[fx.Node], call: ExpressionCall) -> Site:
    """The site that these nodes now belong to."""
    site = site_at(nodes[0], POINTWISE)
    site.op, site.expression = call.op.name, call.text
    for node in nodes:
        set_fused_sites(node, (*fused_sites(node), site))
    return site


def become(last: fx.Node, call: ExpressionCall) -> None:
    """Turn the last of the nodes into the call. The others go, unless more need them."""
    earlier = last.all_input_nodes
    last.target, last.args, last.kwargs = call.op.opaque, call.arguments, {}
    erase_unused(earlier)


def _name(node: fx.Node) -> str | None:
    stock = isinstance(node.target, OpOverload) and node.target.namespace == "aten"
    is_named = stock or node.target in CASTS
    return node.target.overloadpacket.__name__ if is_named else None  # type: ignore[union-attr]
