"""The report's dictionary as sentences and tables, which every form of the report shows."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fusedk.lowering.graph.sites import Site
from fusedk.lowering.passes.expression_calls import POINTWISE
from fusedk.report.lists import alike_cuts
from fusedk.report.wording import (
    alike,
    amount,
    counted,
    folded,
    grouped,
    percent,
    place,
    printable,
)

Data = dict[str, Any]
_FIGURES = {
    *("fused", "native", "missed", "sites", "calls", "cuts", "FLOPs", "memory traffic"),
    *("first call", "median", "speed-up", "tried", "before", "after"),
}


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    alarming: bool = False

    @property
    def is_figure(self) -> list[bool]:
        return [column in _FIGURES for column in self.columns]

    @property
    def widths(self) -> list[int]:
        return [max(map(len, column)) for column in zip(self.columns, *self.rows, strict=True)]


def headlines(data: Data) -> list[str]:
    flops, total = data["flops"], data["flops"]["total"]
    fused = sum(counts["fused"] for counts in data["patterns"].values())
    lines = [
        f"{data['target']}: {data['workload']}" if "target" in data else None,
        data.get("quantisation") and _on_quantisation(**data["quantisation"]),
        *data.get("advice", ()),  # A report that 0.1.0 saved lacks the keys that have defaults.
        *(f"Note: {remark}." for remark in data.get("remarks", ())),
        f"Device {data.get('gpu') or data['device']}, {counted(data['graphs'], 'graph')}, "
        f"{counted(len(data['graph_breaks']), 'graph break')}. "
        f"{fused} of {counted(len(data['sites']), 'site')} fused.",
        total
        and f"Of {amount(total, 'FLOP')}, {percent(flops['fused'] / total)} run in fusedk ops "
        f"and {percent(flops['native'] / total)} on its own kernels.",
        "launches" in data
        and f"One call runs {counted(data['launch_lists'], 'launch list')}, and "
        f"{counted(data['launches'], 'launch', 'es')} of fusedk's kernels in all.",
        (backward := data.get("backward"))
        and f"Its backward pass runs {counted(backward['launch_lists'], 'launch list')}, and "
        f"{counted(backward['launches'], 'launch', 'es')}.",
        flops["uncompiled"]
        and f"{amount(flops['uncompiled'], 'FLOP')} run outside any graph, in eager PyTorch.",
        data["disabled"] and f"Switched off: {', '.join(data['disabled'])}.",
        data["precision"] == "fp8" and "Precision fp8: large layers are quantised on each call.",
        data["verification"] and verdict(data["verification"]),
    ]
    return [printable(line) for line in lines if line]


def _on_quantisation(method: str, planned: bool, detail: str) -> str:
    if planned:
        return f"The checkpoint is quantised ({method}): {detail}."
    return (
        f"The checkpoint is quantised ({method}) and cannot be planned, so all below is of the "
        f"model before quantising: {detail}."
    )


def verdict(verification: Data) -> str:
    if found := verification["first_difference"]:
        what = f"{found['pattern']} at" if found["pattern"] else "the result of the graph ending at"
        return (
            f"First to differ from eager: {what} {place(found['module'], found['source'])}: "
            f"{found['detail']}."
        )
    skipped = verification["skipped"]
    return (
        f"Verified: {counted(verification['compared'], 'site')} and the graphs' results agree with "
        f"eager; a site's largest relative error is {verification['largest_error']:.1e}."
        + (f" {counted(skipped, 'site')} could not be compared alone." if skipped else "")
    )


def tables_of(data: Data) -> list[Table]:
    return [table for table in _all_tables(data) if table.rows]


def make_table(
    title: str, columns: str, rows: Iterable[Iterable[Any]], alarming: bool = False
) -> Table:
    cells = [["-" if x in (None, "") else printable(str(x)) for x in row] for row in rows]
    return Table(title, columns.split(", "), cells, alarming)


def _all_tables(data: Data) -> Iterator[Table]:
    sites = [Site(**site) for site in data["sites"]]
    yield make_table(
        "Patterns",
        "pattern, fused, native, missed, kernels",
        (
            [name, *counts.values(), _listed(s.kernel for s in sites if s.pattern == name)]
            for name, counts in data["patterns"].items()
            if any(counts.values())
        ),
    )
    yield make_table(
        "Missed",
        "pattern, sites, module, source, reason",
        (
            [g[0].pattern, len(g), folded(site.module for site in g), g[0].source, g[0].reason]
            for g in alike(site for site in sites if site.op is None)
        ),
        alarming=True,
    )
    for title, key in (("Graph breaks", "graph_breaks"), ("Graphs left alone", "untouched_graphs")):
        causes = ([each["source"], each["reason"]] for each in data[key])
        yield make_table(title, "source, cause", causes, alarming=True)
    yield make_table(
        "Ops of unknown cost",
        "op, calls, module, source",
        (
            [op[key] for key in ("op", "calls", "module", "source")]
            for op in data.get("unknown_costs", ())
        ),
        alarming=True,
    )
    yield from _list_tables(data.get("layer"), data.get("cuts", ()))
    fallbacks = (s for s in sites if s.op and not s.kernel and s.pattern != POINTWISE)
    yield make_table(
        "Fused, but not on fusedk's kernels",
        "patterns, sites, reason",
        (
            [_listed(site.pattern for site in group), len(group), group[0].reason]
            for group in grouped(fallbacks, lambda site: site.reason)
        ),
    )
    yield from _pointwise_tables([site for site in sites if site.pattern == POINTWISE])
    yield make_table(
        "Costliest ops left over",
        "op, calls, module, source, FLOPs, memory traffic",
        (
            [
                *(op[key] for key in ("op", "calls", "module", "source")),
                amount(op["flops"], "").rstrip(),
                amount(op["bytes"], "B"),
            ]
            for op in data["leftovers"]
        ),
    )
    if bench := data.get("bench"):
        eager = bench["timings"]["eager"]["median_seconds"]
        yield make_table(
            printable(f"Time for one call on {bench['hardware']}"),
            "backend, first call, median, speed-up",
            (
                [
                    name,
                    f"{timing['first_call_seconds']:.2f} s",
                    f"{timing['median_seconds'] * 1000:.3f} ms",
                    f"{eager / timing['median_seconds']:.2f}x",
                ]
                for name, timing in bench["timings"].items()
            ),
        )


def _list_tables(layer: Data | None, cuts: Iterable[Data]) -> Iterator[Table]:
    if layer:
        rows = ([launch["kernel"], ", ".join(launch["ops"])] for launch in layer["launches"])
        yield make_table(printable(f"The launches of {layer['module']}"), "kernel, ops", rows)
    yield make_table(
        "Where a launch list is cut",
        "by, cuts, module, source, reason",
        (
            [g[0]["op"], len(g), folded(cut["module"] for cut in g), g[0]["source"], g[0]["reason"]]
            for g in alike_cuts(cuts)
        ),
    )


def _pointwise_tables(sites: Sequence[Site]) -> Iterator[Table]:
    rows = [(g[0], [len(g), folded(site.module for site in g), g[0].source]) for g in alike(sites)]
    yield make_table(
        "Pointwise work on fusedk's kernels",
        "sites, module, source, kernel, expression",
        ([*where, site.kernel, site.expression] for site, where in rows if site.kernel),
    )
    yield make_table(
        "Pointwise work left to Inductor",
        "sites, module, source, reason, expression",
        ([*where, site.reason, site.expression] for site, where in rows if not site.kernel),
    )


def _listed(names: Iterable[str | None]) -> str:
    return ", ".join(dict.fromkeys(filter(None, names)))


def plain_text(sentences: Iterable[str], shown: Iterable[Table]) -> str:
    """The report as text for logs and `print`: no colour, and no line is wrapped."""
    lines = list(sentences)
    for table in shown:
        rows = [table.columns, *table.rows]
        template = "".join(
            f"  {{:{'>' if is_figure else '<'}{width}}}"
            for is_figure, width in zip(table.is_figure, table.widths, strict=True)
        )
        lines += ["", table.title, *(template.format(*row).rstrip() for row in rows)]
    return "\n".join(lines)
