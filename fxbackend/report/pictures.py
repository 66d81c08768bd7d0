"""A drawing of each kind of layer in a model, as boxes and curves."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import networkx as nx

from fusedk.report.layout import Point, arrange
from fusedk.report.operations import Operation
from fusedk.report.wording import INDEX, counted, folded, grouped, printable, unnumbered

_MOST_PICTURES = 4
_MOST_OPERATIONS = 150
_LONGEST_LINE = 44
_CHARACTER_WIDTH, _LINE_HEIGHT, _PADDING, _ROW_GAP = 6.7, 15, 8, 24


@dataclass(frozen=True)
class Box:
    x: float
    y: float
    width: float
    height: float
    lines: list[str]
    kind: str  # fused, stock, missed or outside
    pattern: str | None
    note: str


@dataclass(frozen=True)
class Picture:
    title: str
    boxes: list[Box]
    curves: list[str]
    width: float
    height: float


def pictures(operations: Sequence[Operation]) -> list[Picture]:
    """Kinds of layer with a miss come first, then the largest."""
    layers = grouped(operations, _layer_of)
    if len(layers) > 1:  # What stands outside the layers is drawn only for its misses.
        layers = [ops for ops in layers if _layer_of(ops[0]) or _has_miss(ops)]
    kinds = grouped(layers, _structure)
    kinds.sort(key=lambda kind: (not _has_miss(kind[0]), -len(kind) * len(kind[0])))
    return list(map(_picture, kinds[:_MOST_PICTURES]))


def _layer_of(operation: Operation) -> str:
    """The module's path up to its first number."""
    index = INDEX.search(operation.module or "")
    return index.string[: index.end()] if index else ""


def _structure(layer: list[Operation]) -> Hashable:
    return tuple((op.name, unnumbered(op.module), op.kernel, len(op.misses)) for op in layer)


def _has_miss(operations: list[Operation]) -> bool:
    return any(op.misses for op in operations)


def _picture(kind: list[list[Operation]]) -> Picture:
    layer, path = kind[0], _layer_of(kind[0][0])
    title = "The model, outside any numbered layer"
    if path:
        title = f"{folded(_layer_of(each[0]) for each in kind)} ({counted(len(kind), 'layer')})"
    if len(layer) > _MOST_OPERATIONS:
        title += f": {_MOST_OPERATIONS} of {len(layer)} ops"
        first_miss = next((index for index, op in enumerate(layer) if op.misses), 0)
        layer = layer[max(0, first_miss - _MOST_OPERATIONS // 2) :][:_MOST_OPERATIONS]

    graph: nx.DiGraph[Hashable] = nx.DiGraph()
    graph.add_nodes_from(layer)
    graph.add_edges_from((operand, op) for op in layer for operand in op.operands)
    outside = [operand for op in layer for operand in op.operands if operand not in layer]
    labels = {op: _label(op, path) for op in layer} | {op: _outside_label(op) for op in outside}
    labels = {op: list(map(_shortened, lines)) for op, lines in labels.items()}
    widths: dict[Hashable, float] = {
        op: max(map(len, lines)) * _CHARACTER_WIDTH + 2 * _PADDING for op, lines in labels.items()
    }
    points, routes = arrange(graph, widths)

    heights = [0.0] * (1 + max(row for _, row in points.values()))
    for op, lines in labels.items():
        row = points[op][1]
        heights[row] = max(heights[row], len(lines) * _LINE_HEIGHT + _PADDING)
    tops = list(accumulate((height + _ROW_GAP for height in heights), initial=0.0))
    boxes = []
    for op, lines in labels.items():
        (x, row), style = points[op], "outside" if op in outside else _style(op)
        pattern = op.sites[-1].pattern if style == "fused" and op.sites else None
        place = (x - widths[op] / 2, tops[row], widths[op], heights[row])
        boxes.append(Box(*place, lines, style, pattern, _note(op)))
    right = max([b.x + b.width for b in boxes] + [x for route in routes for x, _ in route])
    curves = [_curve(route, tops) for route in routes]
    return Picture(printable(title), boxes, curves, right, tops[-1] - _ROW_GAP)


def _style(op: Operation) -> str:
    return "missed" if op.misses else "fused" if op.is_fused else "stock"


def _label(op: Operation, layer: str) -> list[str]:
    lines = [" + ".join([op.name, *op.absorbed])]
    if op.sites:
        modules = [site.module for site in op.sites if site.op] or [op.module]
        lines.append((modules[-1] or "").removeprefix(layer).removeprefix("."))
        lines.append(op.kernel or "")
    lines += [f"missed {site.pattern}" for site in op.misses]
    return [line for line in lines if line]


def _outside_label(op: Operation) -> list[str]:
    return [op.name if op.is_input else f"from {op.module or op.name}", op.shape]


def _shortened(line: str) -> str:
    line = printable(line)
    return line if len(line) <= _LONGEST_LINE else f"…{line[1 - _LONGEST_LINE :]}"


def _note(op: Operation) -> str:
    reasons = [f"{site.pattern}: {site.reason}" for site in op.sites if site.reason]
    expressions = [site.expression for site in op.sites]
    lines = [
        f"{op.name} {op.shape}",
        op.module,
        op.source,
        *dict.fromkeys([*expressions, *reasons]),
    ]
    return "\n".join(printable(line) for line in lines if line)


def _curve(route: list[Point], tops: list[float]) -> str:
    """An SVG path that runs straight down through rows, and bends in the gaps between them."""
    path = f"M{route[0][0]:.0f} {tops[route[1][1]] - _ROW_GAP:.0f}"
    for (start, _), (end, row) in pairwise(route):
        y, middle = tops[row], tops[row] - _ROW_GAP / 2
        path += f"V{y - _ROW_GAP:.0f}C{start:.0f} {middle:.0f} {end:.0f} {middle:.0f} "
        path += f"{end:.0f} {y:.0f}"
    return path
