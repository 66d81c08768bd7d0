"""Turning PyTorch calls on example values into graph nodes, one for each pre-dispatch op."""

import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import Tensor, fx
from torch.fx.node import map_aggregate

from fusedk.lowering.graph.effects import erase_unused
from fusedk.lowering.graph.nodes import (
    SYMBOLIC,
    VALUE,
    aten,
    function_of,
    is_tensor,
    is_view,
    tensors_in,
    value_of,
)
from fusedk.lowering.graph.sites import origin_of
from fusedk.lowering.graph.sizes import Inexpressible, Sizes
from fusedk.lowering.torch_internals import (
    FakeTensorMode,
    TorchDispatchMode,
    below_view_tracking,
    enable_python_dispatcher,
    schema_of,
    storage_of,
    without_autocast,
)
from fusedk.patterns.examples import example_result


@dataclass(frozen=True)
class Recorded:
    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


class _Recorder(TorchDispatchMode):
    def __init__(self, known: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.known = known
        self.calls: list[Recorded] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is aten._local_scalar_dense.default or func is aten.item.default:
            raise Inexpressible("the call reads a number out of a tensor")
        if func.namespace == "prim" or _is_query(func):
            return func(*args, **kwargs)
        if self.known is not None and self.calls:
            raise Inexpressible("the call is more than one op")
        result = example_result(func, args, kwargs) if self.known is None else self.known
        self.calls.append(Recorded(func, args, kwargs, result))
        return result


@cache
def _is_query(op: Any) -> bool:
    """Whether the op only answers a question, as `promote_types` and `sym_size` do."""
    results = schema_of(op).returns
    return bool(results) and not any("Tensor" in str(result.type) for result in results)


@contextmanager
def below_autograd(mode: FakeTensorMode) -> Iterator[None]:
    """Run on fake tensors where composite ops, such as `linear`, have not yet been taken apart."""
    with (
        mode,
        enable_python_dispatcher(),
        below_view_tracking(),
        without_autocast(),
    ):
        yield


def record(
    call: Callable[[], Any], mode: FakeTensorMode, known: Any = None
) -> tuple[Any, list[Recorded]]:
    """The result of `call` and the ops it ran. The `known` result of a single op saves time."""
    with below_autograd(mode), _Recorder(known) as recorder:
        return call(), recorder.calls


def emit(
    calls: list[Recorded],
    operands: Iterable[fx.Node],
    before: fx.Node,
    sizes: Sizes,
    unpacks_last: bool = False,
) -> list[fx.Node]:
    """Add a node for each call. Their inputs are `operands`, sizes, and each other."""
    nodes = {_key(value_of(node)): node for node in operands}

    added: list[fx.Node] = []
    # Recording happens below autograd, so the flag that lowering reads is worked out here.
    differentiable = _requires_grad(
        [before] if value_of(before) is not None else before.all_input_nodes
    )

    def node_for(value: Any) -> Any:
        if not isinstance(value, (Tensor, *SYMBOLIC)):
            return value
        return nodes[key] if (key := _key(value)) in nodes else sizes.node_for(value)

    def add(target: Any, args: Any, kwargs: Any, result: Any) -> fx.Node:
        node = before.graph.call_function(target, args, kwargs)
        node.meta = origin_of(before) | {VALUE: result}
        if result is not value_of(before) and _key(result) not in nodes:
            set_requires_grad(result, differentiable and _requires_grad(node.all_input_nodes))
        nodes.setdefault(_key(result), node)
        added.append(node)
        return node

    try:
        with before.graph.inserting_before(before):
            for call in calls:
                args, kwargs = map_aggregate((call.args, call.kwargs), node_for)
                node = add(call.target, args, kwargs, call.result)
                if isinstance(call.result, list | tuple) and (
                    unpacks_last or call is not calls[-1]
                ):
                    for index, part in enumerate(call.result):
                        add(operator.getitem, (node, index), {}, part)
    except Inexpressible:
        for node in reversed(added):
            before.graph.erase_node(node)
        raise
    return added


def _key(value: Any) -> Any:
    return value.node.expr if isinstance(value, SYMBOLIC) else id(value)


def _requires_grad(nodes: Iterable[fx.Node]) -> bool:
    return any(x.requires_grad for node in nodes for x in tensors_in(value_of(node)))


def set_requires_grad(value: Any, wanted: bool) -> None:
    for x in tensors_in(value) if wanted else ():
        if (x.is_floating_point() or x.is_complex()) and x.is_leaf:
            x.requires_grad_()


def adopt(added: Iterable[fx.Node], last: fx.Node, old: Tensor) -> None:
    """Let `last` have the value `old`, and its bases that storage, which later values share."""
    memory = storage_of(value_of(last))
    for node in filter(is_tensor, added):
        value = value_of(node)
        if node is not last and storage_of(value) == memory:
            with old.fake_mode:  # type: ignore[attr-defined]
                base = old.detach().as_strided(value.shape, value.stride(), old.storage_offset())
            node.meta[VALUE] = base.detach().requires_grad_(old.requires_grad)
    last.meta[VALUE] = old


def replay(node: fx.Node, mode: FakeTensorMode, changed: dict[fx.Node, Any] | None = None) -> Any:
    """The node's example value, worked out again, with other values for some of its inputs."""
    changed = changed or {}
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda n: changed.get(n, value_of(n)))
    with below_autograd(mode):
        result = function_of(node)(*args, **kwargs)
    set_requires_grad(result, _requires_grad([node]))
    return result


def bypass(node: fx.Node, source: fx.Node) -> None:
    """Let the users of `node` read `source`, which has the same elements in the same layout."""
    redirect(node, source)
    erase_unused([node])


def redirect(node: fx.Node, source: fx.Node) -> None:
    """`bypass` that leaves the node in the graph."""
    mode = value_of(source).fake_mode
    stale = [node]
    for earlier in stale:
        stale += [user for user in earlier.users if is_view(user) and user.args[0] is earlier]
    node.replace_all_uses_with(source)
    for view in stale[1:]:
        view.meta[VALUE] = replay(view, mode)
