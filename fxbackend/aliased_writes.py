"""Writes through a view whose elements share memory, such as an expansion.

AOTAutograd undoes each view to find the base's new value, and gets that wrong for these.
"""

from torch import fx

from fusedk.lowering.graph.nodes import graphs_in, is_tensor, storages, value_of
from fusedk.lowering.ops.overlap import overlaps_itself

_OPERATORS = (
    *("setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow"),
    *("iand", "ior", "ixor", "ilshift", "irshift"),
)
# These end as writers' names do, but change no element.
_NO_WRITERS = (
    *("and_", "or_", "not_", "is_", "requires_grad_", "detach_"),
    *("squeeze_", "unsqueeze_", "t_", "transpose_"),
)


def first_aliased_write(module: fx.GraphModule) -> fx.Node | None:
    """In a graph as Dynamo gives it."""
    nodes = (node for body in graphs_in(module) for node in body.graph.nodes)
    return next((node for node in nodes if any(map(_is_aliased, _written_by(node)))), None)


def _written_by(node: fx.Node) -> list[fx.Node]:
    if not node.op.startswith("call"):
        return []
    name = str(getattr(node.target, "__name__", node.target)).split(".")[0].removeprefix("__")
    name = name.removesuffix("__")
    by_name = name in _OPERATORS or (name.endswith("_") and name not in _NO_WRITERS)
    in_place = by_name or _has_inplace_flag(node)
    found: list[fx.Node] = []
    fx.map_arg((node.args[:1] if in_place else (), node.kwargs.get("out")), found.append)
    return found


def _has_inplace_flag(node: fx.Node) -> bool:
    """Whether it is a call such as `F.relu(x, True)`."""
    code = getattr(node.target, "__code__", None)
    given = dict(zip(code.co_varnames if code else (), node.args, strict=False)) | node.kwargs
    return bool(given.get("inplace"))


def _is_aliased(view: fx.Node | None) -> bool:
    while view is not None:
        if is_tensor(view) and overlaps_itself(value_of(view)):
            return True
        memory = storages([view])
        view = next((x for x in view.all_input_nodes if storages([x]) & memory), None)
    return False
