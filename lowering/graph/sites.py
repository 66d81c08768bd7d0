"""Sites: the places in a model where a pattern stands. They travel in the nodes' metadata."""

import re
from dataclasses import dataclass
from pathlib import PurePath

from torch import fx

_FUSED, _MISSED = "fusedk_sites", "fusedk_misses"
_FRAME = re.compile(r'File "(?P<path>.*)", line (?P<line>\d+)')


@dataclass(eq=False)
class Site:
    """One place, and what became of it. A near miss has no `op`."""

    pattern: str
    module: str | None
    source: str | None
    op: str | None = None
    kernel: str | None = None
    reason: str | None = None


def site_at(node: fx.Node, pattern: str, reason: str | None = None) -> Site:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    source = f"{PurePath(frames[-1][0]).name}:{frames[-1][1]}" if frames else None
    return Site(pattern, _module_path(node), source, reason=reason)


def _module_path(node: fx.Node) -> str | None:
    """Dynamo's `L['self'].layers[0].norm` as `layers.0.norm`."""
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    if not stack:
        return None
    _variable, *names = re.findall(r"\w+", re.sub(r"\b(getattr|_modules)\b", "", stack[-1][0]))[1:]
    return ".".join(names)


def fused_sites(node: fx.Node) -> tuple[Site, ...]:
    """The sites that this op stands for."""
    return tuple(node.meta.get(_FUSED, ()))


def set_fused_sites(node: fx.Node, sites: tuple[Site, ...]) -> None:
    node.meta[_FUSED] = sites


def missed_sites(node: fx.Node) -> dict[str, Site]:
    """The near misses that end in this node, by pattern."""
    misses: dict[str, Site] = node.meta.setdefault(_MISSED, {})
    return misses


def origin_of(node: fx.Node) -> dict[str, object]:
    """The metadata that a node made in place of this one inherits."""
    return {key: item for key, item in node.meta.items() if key not in (_FUSED, _MISSED)}
