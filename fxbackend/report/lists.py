"""What a lowered graph's launch lists launch, and what stands between one and the next."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import networkx as nx
from torch import fx

from fusedk.lowering.graph.effects import dependencies, is_barrier
from fusedk.lowering.graph.sites import module_of, name_of, sites_at, source_of
from fusedk.lowering.ops.definition import OPS
from fusedk.lowering.passes.expression_calls import is_expressible
from fusedk.lowering.passes.join import CAUSE, LISTED
from fusedk.lowering.regions.dispatch import RUN
from fusedk.report.operations import does_work
from fusedk.report.wording import INDEX, folded, grouped, unnumbered

_JOINED_APART = "ops that need a gradient are joined apart from those that need none"


@dataclass(frozen=True)
class Listed:
    """A launch, with the names of the ops that it does."""

    kernel: str
    ops: tuple[str, ...]
    module: str | None  # That of its last op.


def listed_launches(graph: fx.Graph) -> list[Listed]:
    return [Listed(*launch) for run in _lists_in(graph) for launch in run.meta[LISTED]]


def typical_layer(launches: Sequence[Listed]) -> dict[str, Any] | None:
    """The launches of most layers. A layer is a module whose path ends in its first number."""
    layers = {
        _layer_of(group[0]): tuple((launch.kernel, launch.ops) for launch in group)
        for group in grouped(filter(_layer_of, launches), _layer_of)
    }
    if not layers:
        return None
    stacks = {path: (INDEX.sub("", path), found) for path, found in layers.items()}
    [(typical, _)] = Counter(stacks.values()).most_common(1)
    return {
        "module": folded(path for path, stack in stacks.items() if stack == typical),
        "launches": [{"kernel": kernel, "ops": list(ops)} for kernel, ops in typical[1]],
    }


def _layer_of(launch: Listed) -> str:
    number = INDEX.search(launch.module or "")
    return number.string[: number.end()] if number else ""


def cuts_in(graph: fx.Graph) -> list[dict[str, Any]]:
    """For each list but the last, the op that keeps it from joining the next, and why."""
    keys = "op", "module", "source", "reason", "deliberate"
    causes = (_cause_between(*pair) for pair in pairwise(_lists_in(graph)))
    return [dict(zip(keys, cause, strict=True)) for cause in causes]


def alike_cuts(cuts: Iterable[dict[str, Any]]) -> list[list[dict[str, Any]]]:
    """Those that differ only in their layer's number."""
    return grouped(cuts, lambda x: (x["op"], unnumbered(x["module"]), x["source"], x["reason"]))


def _cause_between(first: fx.Node, second: fx.Node) -> tuple[Any, ...]:
    nodes = [first]
    while nodes[-1] is not second:
        nodes.append(nodes[-1].next)
    order = dependencies(nodes)
    linking = nx.descendants(order, first) & nx.ancestors(order, second)
    working = [x for x in sorted(linking) if does_work(x)]
    # Pointwise work around another op would have been absorbed, but for that op.
    if node := min(working, key=is_expressible, default=None):
        return name_of(node), module_of(node), source_of(node), _why_unlisted(node), False
    if node := next(filter(is_barrier, nodes[1:-1]), None):
        return name_of(node), module_of(node), source_of(node), "nothing may move across it", False
    *where, reason = second.meta[CAUSE]
    return *where, reason or _JOINED_APART, True


def _why_unlisted(node: fx.Node) -> str:
    if reason := next((site.reason for site in sites_at(node) if site.reason), None):
        return reason
    if node.target in OPS:
        return "it runs by itself, outside any list"
    if is_expressible(node):
        return "no kernel beside it absorbs this pointwise work"
    return "no pattern takes it"


def _lists_in(graph: fx.Graph) -> list[fx.Node]:
    return sorted(graph.find_nodes(op="call_function", target=RUN))
