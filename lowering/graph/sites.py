"""Sites: the places in a model where a pattern stands. They travel in the nodes' metadata."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePath

import torch
from torch import fx

from fusedk.lowering.graph.nodes import graphs_in
from fusedk.lowering.torch_internals import OpOverload

_FUSED, _MISSED, _MODULE = "fusedk_sites", "fusedk_misses", "fusedk_module"
_FRAME = re.compile(r'File "(?P<path>.*)", line (?P<line>\d+)')
_TORCH = os.path.dirname(torch.__file__) + os.sep
# The variable, and the closures and bound methods through which it leads to a model.
_VARIABLE = re.compile(r"^(getattr\()*[LG]\['\w+'\](.*\.(cell_contents|__self__))?")
_SUBSCRIPT = re.compile(r"""(?:\._modules)?\[(['"]?)(.*?)\1\]|, '(.*?)'\)""")


@dataclass(eq=False)
class Site:
    """One place, and what became of it. A near miss has no `op`."""

    pattern: str
    module: str | None
    source: str | None
    op: str | None = None
    kernel: str | None = None
    reason: str | None = None
    expression: str | None = None  # The expression of pointwise work, as text.


def site_at(node: fx.Node, pattern: str, reason: str | None = None) -> Site:
    return Site(pattern, module_of(node), source_of(node), reason=reason)


def name_of(node: fx.Node) -> str:
    target = node.target.overloadpacket if isinstance(node.target, OpOverload) else node.target
    return str(getattr(target, "__name__", target))


def source_of(node: fx.Node) -> str | None:
    return source_in(node.meta.get("stack_trace") or "")


def source_in(traceback: str) -> str | None:
    """The innermost line that is the model's own: one inside `nn.Linear` would tell nothing."""
    frames = _FRAME.findall(traceback)
    frames = [frame for frame in frames if not frame[0].startswith(_TORCH)] or frames
    return f"{PurePath(frames[-1][0]).name}:{frames[-1][1]}" if frames else None


def module_of(node: fx.Node) -> str | None:
    """The path of the module that ran the node: `L['self'].layers[0].norm` is `layers.0.norm`."""
    if _MODULE in node.meta:
        return str(node.meta[_MODULE]) or None
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    if not stack:
        return None
    path = _SUBSCRIPT.sub(lambda key: f".{key[2] or key[3]}", _VARIABLE.sub("", stack[-1][0]))
    return path.removeprefix(".") or None


def set_module(node: fx.Node, path: str) -> None:
    node.meta[_MODULE] = path


def name_modules(graph: fx.Graph, paths: Mapping[int, str], owner: object) -> None:
    """Give nodes their modules' `paths`, by id. Dynamo's own start from the frame's `owner`."""
    for node in graph.nodes:
        stack = node.meta.get("nn_module_stack") or {str(id(owner)): ("",)}
        for key, (route, *_) in reversed(stack.items()):
            identity = key.partition("@")[0]
            if identity.isdigit() and int(identity) in paths:
                set_module(node, paths[int(identity)])
                break
            if not route.startswith("G["):  # A global that no model holds goes by its caller.
                break


def fused_sites(node: fx.Node) -> tuple[Site, ...]:
    """The sites that this op stands for."""
    return tuple(node.meta.get(_FUSED, ()))


def set_fused_sites(node: fx.Node, sites: tuple[Site, ...]) -> None:
    node.meta[_FUSED] = sites


def missed_sites(node: fx.Node) -> dict[str, Site]:
    """The near misses that end in this node, by pattern."""
    misses: dict[str, Site] = node.meta.setdefault(_MISSED, {})
    return misses


def sites_at(node: fx.Node) -> list[Site]:
    return [*fused_sites(node), *missed_sites(node).values()]


def sites_in(module: fx.GraphModule) -> list[Site]:
    nodes = (node for body in graphs_in(module) for node in body.graph.nodes)
    return [site for node in nodes for site in sites_at(node)]


def origin_of(node: fx.Node) -> dict[str, object]:
    """The metadata that a node made in place of this one inherits."""
    return {key: item for key, item in node.meta.items() if key not in (_FUSED, _MISSED)}
