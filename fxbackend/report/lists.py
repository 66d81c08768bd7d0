"""What a lowered graph's launch lists launch, and what stands between one and the next."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import networkx as nx
from torch import fx

from fusedk.lowering.graph.effects import dependencies, is_barrier
from fusedk.lowering.graph.nodes import is_view, tensors_in, value_of
from fusedk.lowering.graph.sites import module_of, source_of
from fusedk.lowering.passes.join import MODULES
from fusedk.lowering.passes.precompile import noted_launches
from fusedk.lowering.regions.dispatch import RUN
from fusedk.report.operations import name_of
from fusedk.report.wording import INDEX, folded, grouped


@dataclass(frozen=True)
class Listed:
    """A launch, with the names of the ops that it does."""

    kernel: str
    ops: tuple[str, ...]
    module: str | None  # That of its last op.


def listed_launches(graph: fx.Graph) -> list[Listed]:
    return [
        Listed(launch.kernel, tuple(step.op.name for step in launch.steps), module)
        for run in _lists_in(graph)
        for launch, module in zip(noted_launches(run), run.meta[MODULES], strict=True)
    ]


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
    """For each list but the last, the first node that keeps it from joining the next."""
    causes = (_cause_between(*pair) for pair in pairwise(_lists_in(graph)))
    return [
        {"op": x and name_of(x), "module": x and module_of(x), "source": x and source_of(x)}
        for x in causes
    ]


def _cause_between(first: fx.Node, second: fx.Node) -> fx.Node | None:
    """None if they are parted for their sizes, or to save memory."""
    nodes = [first]
    while nodes[-1] is not second:
        nodes.append(nodes[-1].next)
    order = dependencies(nodes)
    linking = nx.descendants(order, first) & nx.ancestors(order, second)
    working = (x for x in linking if tensors_in(value_of(x)) and not is_view(x))
    return min(working, default=None) or next(filter(is_barrier, nodes[1:-1]), None)


def _lists_in(graph: fx.Graph) -> list[fx.Node]:
    return sorted(graph.find_nodes(op="call_function", target=RUN))
