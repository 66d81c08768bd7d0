"""What was found, reduced to the dictionary that docs/report.md defines."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from fusedk.lowering.graph.sites import Site
from fusedk.lowering.passes.expression_calls import POINTWISE
from fusedk.registry import pattern_names
from fusedk.report.advice import advice
from fusedk.report.costs import Cost
from fusedk.report.launches import Count
from fusedk.report.lists import Listed, typical_layer
from fusedk.report.operations import Operation
from fusedk.report.wording import folded, grouped, unnumbered

FORMAT_VERSION = 1
_LEFTOVERS_LISTED = 10


@dataclass
class Graph:
    """A compiled graph. After a graph break, one graph may serve many layers."""

    sites: list[Site]
    operations: list[Operation]
    why_untouched: dict[str, Any] | None
    runs: int = 0
    forward: Count = field(default_factory=Count)  # Over all runs.
    backward: Count | None = None
    cuts: list[dict[str, Any]] = field(default_factory=list)
    listed: list[Listed] = field(default_factory=list)


@dataclass
class Findings:
    device: str = "cpu"
    disabled: Sequence[str] = ()
    precision: str = "default"
    graphs: list[Graph] = field(default_factory=list)
    graph_breaks: list[dict[str, Any]] = field(default_factory=list)
    uncompiled: list[Operation] = field(default_factory=list)
    verification: dict[str, Any] | None = None
    remarks: Sequence[str] = ()
    gpu: str | None = None
    direct: Count = field(default_factory=Count)  # Of the ops that are called outside any graph.
    is_measured: bool = True  # Whether fusedk's kernels have been timed on such a device.


def summarise(findings: Findings) -> dict[str, Any]:
    sites = [site for graph in findings.graphs for site in graph.sites]
    calls = [op for graph in findings.graphs for op in graph.operations * graph.runs]
    flops = {
        "total": _flops([*calls, *findings.uncompiled]),
        "fused": _flops(op for op in calls if op.is_fused),
        "native": _flops(op for op in calls if op.kernel),
        "uncompiled": _flops(findings.uncompiled),
    }
    # Pointwise work is never missed, so it would only dilute the misses.
    patterns = [site for site in sites if site.pattern != POINTWISE]
    eager = [
        replace(op, name=f"{op.name} (uncompiled)", is_uncompiled=True)
        for op in findings.uncompiled
    ]
    cuts = [cut for graph in findings.graphs for cut in graph.cuts]
    backward = [graph.backward for graph in findings.graphs if graph.backward]
    return {
        "version": FORMAT_VERSION,
        "device": findings.device,
        "gpu": findings.gpu,
        "advice": list(
            advice([*calls, *eager], sites, cuts, findings.graph_breaks, findings.is_measured)
        ),
        "remarks": list(findings.remarks),
        "graphs": len(findings.graphs),
        "graph_breaks": findings.graph_breaks,
        **_summed([findings.direct, *(graph.forward for graph in findings.graphs)]),
        "backward": _summed(backward) if backward else None,
        "layer": typical_layer(_busiest_lists(findings.graphs)),
        "cuts": cuts,
        "patterns": {
            name: _counts([site for site in sites if site.pattern == name])
            for name in pattern_names()
        },
        "sites": list(map(asdict, sites)),
        "untouched_graphs": [g.why_untouched for g in findings.graphs if g.why_untouched],
        "disabled": list(findings.disabled),
        "precision": findings.precision,
        "flops": flops,
        "coverage": {
            "sites": _counts(patterns)["fused"] / len(patterns) if patterns else None,
            "flops": flops["fused"] / flops["total"] if flops["total"] else None,
        },
        "leftovers": _costliest([op for op in calls if not op.is_fused] + eager),
        "unknown_costs": [
            _described(group) for group in _alike(x for x in calls + eager if not x.cost.is_known)
        ],
        "verification": findings.verification,
    }


def _summed(counts: Iterable[Count]) -> dict[str, Any]:
    total = Count()
    for count in counts:
        total.add(count)
    return total.to_dict()


def _busiest_lists(graphs: Sequence[Graph]) -> list[Listed]:
    """A graph break parts a layer into graphs that run equally often. A prompt runs less often."""
    alike = grouped(graphs, lambda graph: graph.runs)
    busiest = max(alike, key=lambda x: sum(len(g.listed) * g.runs for g in x), default=[])
    return [launch for graph in busiest for launch in graph.listed]


def _counts(sites: Sequence[Site]) -> dict[str, int]:
    return {
        "fused": sum(site.op is not None for site in sites),
        "native": sum(site.kernel is not None for site in sites),
        "missed": sum(site.op is None for site in sites),
    }


def _total(operations: Iterable[Operation]) -> Cost:
    return sum((op.cost for op in operations), Cost())


def _flops(operations: Iterable[Operation]) -> int:
    return _total(operations).flops


def _alike(calls: Iterable[Operation]) -> list[list[Operation]]:
    return grouped(calls, lambda op: (op.name, unnumbered(op.module), op.source))


def _described(group: Sequence[Operation]) -> dict[str, Any]:
    module = folded(op.module for op in group) or None
    return {"op": group[0].name, "module": module, "source": group[0].source, "calls": len(group)}


def _costliest(calls: Iterable[Operation]) -> list[dict[str, Any]]:
    groups = _alike(op for op in calls if op.cost.weight and op.cost.is_known)
    groups.sort(key=lambda group: -_total(group).weight)
    return [
        _described(group) | {"flops": _flops(group), "bytes": _total(group).bytes}
        for group in groups[:_LEFTOVERS_LISTED]
    ]
