"""Names for the modules that a callable runs. Dynamo's own tell how it reached them."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch import fx, nn

from fusedk.lowering.graph.nodes import between
from fusedk.lowering.graph.sites import module_of, set_module
from fusedk.repeats import expand_repeats, repeat_layer

_MOST_WRAPPERS = 4


def module_paths(fn: object) -> dict[int, str]:
    """By the module's id. Paths start with a model's variable only if `fn` holds several."""
    found = {id(model): (name, model) for name, model in _models("", fn, _MOST_WRAPPERS)}
    inner = {id(x) for _, model in found.values() for x in model.modules() if x is not model}
    models = [named for identity, named in found.items() if identity not in inner]
    return {
        id(module): path
        for name, model in models
        for path, module in model.named_modules(prefix=name if len(models) > 1 else "")
    }


def expand_and_name_repeats(module: fx.GraphModule) -> None:
    """A repeated layer is a copy of the first, and would have the paths of that one's modules."""
    graph, spans = module.graph, []
    for repeat in graph.find_nodes(op="call_function", target=repeat_layer):
        with graph.inserting_before(repeat):
            start = graph.call_function(tuple)
        with graph.inserting_after(repeat):
            end = graph.call_function(tuple)
        spans.append(((module_of(repeat) or "").split("."), start, end))
    expand_repeats(module)
    for layer, start, end in spans:
        for node in between(start, end):
            own = (module_of(node) or "").split(".")[len(layer) :]
            set_module(node, ".".join([*layer, *own]))
        graph.erase_node(start)
        graph.erase_node(end)


def _models(name: str, value: object, depth: int) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(value, nn.Module):
        yield name, getattr(value, "_orig_mod", value)
    elif depth:
        for inner_name, held in _held_by(name, value).items():
            yield from _models(inner_name, held, depth - 1)


def _held_by(name: str, value: object) -> dict[str, Any]:
    if isinstance(value, partial):
        return {name: value.func, **value.keywords}
    if isinstance(value, MethodType):
        owner = value.__self__
        return {name: owner} if isinstance(owner, nn.Module) else getattr(owner, "__dict__", {})
    if isinstance(value, FunctionType):
        with suppress(ValueError):  # A variable of its closure is not assigned yet.
            variables = inspect.getclosurevars(value)
            return {**variables.globals, **variables.nonlocals}
    return {}
