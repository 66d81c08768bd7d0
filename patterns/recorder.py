"""Turning PyTorch calls on example values into graph nodes, one for each pre-dispatch op."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from fusedk.lowering.graph.effects import erase_unused
from fusedk.lowering.graph.nodes import SYMBOLIC, VALUE, is_view, value_of
from fusedk.lowering.graph.sites import origin_of
from fusedk.lowering.graph.sizes import Inexpressible, Sizes


@dataclass(frozen=True)
class Recorded:
    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


class _Recorder(TorchDispatchMode):
    def __init__(self, known: Any) -> None:
        super().__init__()
        self.known = known
        self.calls: list[Recorded] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":
            return func(*args, **kwargs)
        if self.known is not None and self.calls:
            raise Inexpressible("the call is more than one op")
        result = func(*args, **kwargs) if self.known is None else self.known
        self.calls.append(Recorded(func, args, kwargs, result))
        return result


@contextmanager
def below_autograd(mode: FakeTensorMode) -> Iterator[None]:
    """Run on fake tensors where composite ops, such as `linear`, have not yet been taken apart."""
    with mode, torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
        yield


def record(
    call: Callable[[], Any], mode: FakeTensorMode, known: Any = None
) -> tuple[Any, list[Recorded]]:
    """The result of `call` and the ops it ran. The `known` result of a single op saves time."""
    with below_autograd(mode), _Recorder(known) as recorder:
        return call(), recorder.calls


def emit(
    calls: list[Recorded], operands: Iterable[fx.Node], before: fx.Node, sizes: Sizes
) -> list[fx.Node]:
    """Add a node for each call. Their inputs are `operands`, sizes, and each other."""
    nodes = {_key(value_of(node)): node for node in operands}

    def node_for(value: Any) -> Any:
        return nodes[key] if (key := _key(value)) in nodes else sizes.node_for(value)

    added: list[fx.Node] = []
    try:
        with before.graph.inserting_before(before):
            for call in calls:
                arguments = tree_map_only((Tensor, *SYMBOLIC), node_for, (call.args, call.kwargs))
                node = before.graph.call_function(call.target, *arguments)
                node.meta = origin_of(before) | {VALUE: call.result}
                nodes.setdefault(_key(call.result), node)
                added.append(node)
    except Inexpressible:
        for node in reversed(added):
            before.graph.erase_node(node)
        raise
    return added


def _key(value: Any) -> Any:
    return value.node.expr if isinstance(value, SYMBOLIC) else id(value)


def replay(node: fx.Node, mode: FakeTensorMode, changed: dict[fx.Node, Any] | None = None) -> Any:
    """The node's example value, worked out again, with other values for some of its inputs."""
    changed = changed or {}
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda n: changed.get(n, value_of(n)))
    assert callable(node.target)
    with below_autograd(mode):
        return node.target(*args, **kwargs)  # type: ignore[arg-type, misc]


def bypass(node: fx.Node, source: fx.Node) -> None:
    """Let the users of `node` read `source`, which has the same elements in the same layout."""
    mode = value_of(source).fake_mode
    stale = [node]
    for earlier in stale:
        stale += [user for user in earlier.users if is_view(user) and user.args[0] is earlier]
    node.replace_all_uses_with(source)
    for view in stale[1:]:
        view.meta[VALUE] = replay(view, mode)
    erase_unused([node])
