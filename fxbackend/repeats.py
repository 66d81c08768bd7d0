"""Tracing equal layers once.

Dynamo traces the first of them between two markers. Each later one is a single call in its graph,
which `expand_repeats` replaces with a copy of what lies between those markers. Whoever makes these
calls vouches that the layers compute the same from their operands.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from fusedk.lowering.graph.nodes import SYMBOLIC, VALUE, storages, tensors_in, value_of
from fusedk.lowering.shapes import example_size
from fusedk.lowering.torch_internals import (
    TracingContext,
    enable_python_dispatcher,
    storage_of,
    without_autocast,
)


@dataclass
class _Trace:
    """What the markers have seen while Dynamo traces one graph, by a layer's kind and form."""

    sizes: dict[Any, list[Any]] = field(default_factory=dict)
    results: dict[Any, Sequence[Tensor]] = field(default_factory=dict)
    current: Any = None
    operands: Sequence[Any] = ()


_TRACES: WeakKeyDictionary[object, _Trace] = WeakKeyDictionary()


def _trace() -> _Trace:
    """Outside Dynamo, as after a graph break, nothing is remembered and so nothing repeats."""
    context = TracingContext.try_get()
    return _Trace() if context is None else _TRACES.setdefault(context, _Trace())


def _sizes_of(x: Any) -> list[Any]:
    if isinstance(x, Tensor):
        return [*x.shape, *x.stride(), x.storage_offset()]
    return [x] if isinstance(x, int | torch.SymInt) else []


def _form_of(operands: Sequence[Any]) -> tuple[Any, ...]:
    """Their layouts in the example, and which of them are the same or share memory."""
    firsts: dict[int, int] = {}

    def described(place: int, x: Any) -> Any:
        sizes = tuple(map(example_size, _sizes_of(x)))
        if not isinstance(x, Tensor):
            return sizes or x
        twins = firsts.setdefault(id(x), place), firsts.setdefault(storage_of(x), place)
        return type(x), x.dtype, x.device, sizes, twins

    return tuple(described(place, x) for place, x in enumerate(operands))


def begin_layer(kind: int, *operands: Any) -> None:
    """`operands` are all that may differ between the layers of this kind."""
    trace, tensors = _trace(), tensors_in(operands)
    casts = any(torch.is_autocast_enabled(x.device.type) for x in tensors)
    trace.current, trace.operands = None, operands
    if not (casts or torch.is_grad_enabled() or has_free_unbacked_symbols(tensors)):
        trace.current = kind, _form_of(operands)
        sizes = [size for x in operands for size in _sizes_of(x)]
        # Comparing symbolic sizes has Dynamo guard that they stay equal.
        if sizes != trace.sizes.setdefault(trace.current, sizes):
            trace.current = None


def is_repeat() -> bool:
    """Whether `repeat_layer` can stand for the layer that has just begun."""
    return _trace().current in _trace().results


def end_layer(*results: Tensor) -> None:
    trace = _trace()
    taken = set(map(storage_of, tensors_in(trace.operands)))
    are_fresh = len(set(map(storage_of, results)) - taken) == len(results)
    if trace.current is not None and are_fresh:
        trace.results[trace.current] = results


def repeat_layer() -> tuple[Tensor, ...]:
    trace = _trace()
    return tuple(x.new_empty_strided(x.shape, x.stride()) for x in trace.results[trace.current])


torch.compiler.allow_in_graph([begin_layer, end_layer, repeat_layer])
torch.compiler.assume_constant_result(is_repeat)


def expand_repeats(module: fx.GraphModule) -> None:
    """Replace each repeat with the layer that it stands for, and drop the markers."""
    markers = [x for x in module.graph.nodes if x.target in (begin_layer, end_layer, repeat_layer)]
    traced: dict[Any, tuple[fx.Node, fx.Node]] = {}
    begun = form = None
    for marker in markers:
        if marker.target is begin_layer:
            begun, form = marker, (marker.args[0], _form_of(value_of(marker.args[1:])))
        elif marker.target is end_layer and begun:
            traced[form] = begun, marker
        elif marker.target is repeat_layer and begun:
            with torch.no_grad(), without_autocast():
                _copy_layer(*traced[form], begun, marker)
    for marker in markers:
        module.graph.erase_node(marker)


def _copy_layer(first: fx.Node, last: fx.Node, begun: fx.Node, repeat: fx.Node) -> None:
    pairs = zip(first.args, begun.args, strict=True)
    copies: Any = {old: new for old, new in pairs if isinstance(old, fx.Node)}
    node = first.next
    with repeat.graph.inserting_before(repeat):
        while node is not last:
            if node.op.startswith("call") and not isinstance(node.meta.get(VALUE), SYMBOLIC):
                copies[node] = repeat.graph.node_copy(node, lambda x: copies.get(x, x))
                _run(copies[node], value_of(repeat)[0].fake_mode)
            node = node.next
    for item in list(repeat.users):
        assert item.target is operator.getitem and isinstance(item.args[1], int)
        _replace(item, copies[last.args[item.args[1]]])


def _replace(old: fx.Node, new: fx.Node) -> None:
    """Passes tell aliases by their examples, so those of its views are made again."""
    stale, pending = storages([old]), old.replace_all_uses_with(new)
    old.graph.erase_node(old)
    while pending:
        node = min(pending)
        pending = [x for x in pending if x is not node]
        if node.op != "output" and storages([node]) & stale:
            _run(node, value_of(new).fake_mode)
            pending += node.users


def _run(node: fx.Node, mode: Any) -> None:
    args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
    target: Any = node.target
    with mode, enable_python_dispatcher():  # As Dynamo has it, for symbolic sizes.
        if node.op == "call_method":
            node.meta[VALUE] = getattr(args[0], target)(*args[1:], **kwargs)
        else:
            node.meta[VALUE] = target(*args, **kwargs)
