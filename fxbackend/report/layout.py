"""Places for the nodes of a directed graph, drawn from top to bottom."""

from collections.abc import Hashable, Mapping
from itertools import accumulate, pairwise
from statistics import fmean

import networkx as nx

_GAP = 18
_SWEEPS = 8

Point = tuple[float, int]  # A centre, and the number of a row.


def arrange(
    graph: "nx.DiGraph[Hashable]", widths: Mapping[Hashable, float]
) -> tuple[dict[Hashable, Point], list[list[Point]]]:
    """A point for each node, and for each edge one point in every row that it touches."""
    # Counted from the end, so that a side input stands just above its use.
    rows = list(nx.topological_generations(graph.reverse()))[::-1]
    row_of = {node: index for index, row in enumerate(rows) for node in row}
    routes = []
    for start, end in graph.edges:
        waypoints = {(start, index): index for index in range(row_of[start] + 1, row_of[end])}
        for waypoint in (new for new in waypoints if new not in row_of):
            rows[waypoints[waypoint]].append(waypoint)
        row_of |= waypoints
        routes.append([start, *waypoints, end])
    routed = nx.DiGraph([edge for route in routes for edge in pairwise(route)])
    routed.add_nodes_from(graph)

    x = dict.fromkeys(row_of, 0.0)
    for sweep in range(_SWEEPS):
        neighbours = routed.pred if sweep % 2 == 0 else routed.succ
        if sweep >= _SWEEPS - 2:
            neighbours = routed.to_undirected(as_view=True).adj
        for row in rows if sweep % 2 == 0 else reversed(rows):
            wanted = {n: fmean([x[m] for m in neighbours[n]] or [x[n]]) for n in row}
            row.sort(key=wanted.__getitem__)
            places = _spread([wanted[n] for n in row], [widths.get(n, 0) for n in row])
            x.update(zip(row, places, strict=True))

    left = min(x[node] - widths.get(node, 0) / 2 for node in x)
    points = {node: (x[node] - left, row_of[node]) for node in x}
    return {n: points[n] for n in graph}, [[points[n] for n in route] for route in routes]


def _spread(wanted: list[float], widths: list[float]) -> list[float]:
    """The centres nearest to those wanted that leave no overlap: an isotonic regression."""
    offsets = list(accumulate(((a + b) / 2 + _GAP for a, b in pairwise(widths)), initial=0.0))
    blocks: list[list[float]] = []
    for centre, offset in zip(wanted, offsets, strict=True):
        blocks.append([centre - offset])
        while len(blocks) > 1 and fmean(blocks[-2]) > fmean(blocks[-1]):
            blocks[-2:] = [blocks[-2] + blocks[-1]]
    starts = [fmean(block) for block in blocks for _ in block]
    return [start + offset for start, offset in zip(starts, offsets, strict=True)]
