"""The report's first lines: what to expect, and what to change."""

from collections import Counter
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

from fusedk.lowering.graph.sites import Site
from fusedk.report.operations import Operation
from fusedk.report.wording import alike, counted, folded, grouped, percent, place

# Shares of the FLOPs that run on fusedk's kernels.
_MOST, _LITTLE = 0.9, 0.1
_FEW_CUTS = 2  # As before and after a model's layers, which cost little.


def advice(
    calls: Sequence[Operation],
    sites: Sequence[Site],
    cuts: Sequence[dict[str, Any]],
    graph_breaks: Sequence[Any],
    is_measured: bool,
) -> Iterator[str]:
    """`calls` are all that run, in graphs or not. No gain is estimated: only a timing can tell."""
    if not sites:
        yield "Expect no gain: fusedk found nothing to fuse."
    else:
        yield from _outlook(calls)
    if sites and not is_measured:
        yield (
            "fusedk has not been timed on this kind of GPU. It times large products against the "
            "vendor's on first use, which may change the kernels below."
        )
    yield from _changes(calls, sites, cuts, len(graph_breaks))


def _outlook(calls: Sequence[Operation]) -> Iterator[str]:
    total = sum(op.cost.flops for op in calls)
    native = sum(op.cost.flops for op in calls if op.kernel)
    if any(not op.cost.is_known for op in calls):
        yield "What to expect depends on ops whose cost is unknown. No share below counts them."
    elif not total:
        yield "Expect about Inductor's speed: there is no arithmetic to count."
    elif native >= _MOST * total:
        yield "Nearly all of the arithmetic runs on fusedk's kernels. Only a timing tells the gain."
    else:
        is_little = native < _LITTLE * total
        outlook = "Expect about Inductor's speed: little" if is_little else "Only part"
        yield f"{outlook} of the arithmetic runs on fusedk's kernels."
        yield _largest_rest(calls, total)


def _largest_rest(calls: Sequence[Operation], total: int) -> str:
    flops: Counter[str] = Counter()
    for op in (op for op in calls if not op.kernel):
        reason = next((site.reason for site in op.sites if site.reason), None)
        if op.is_uncompiled:
            reason = "eager PyTorch runs it outside any graph"
        flops[reason or f"no pattern takes {op.name}"] += op.cost.flops
    [(reason, most)] = flops.most_common(1)
    return f"For {percent(most / total)} of it, {reason}."


def _changes(
    calls: Sequence[Operation], sites: Sequence[Site], cuts: Sequence[dict[str, Any]], breaks: int
) -> Iterator[str]:
    if breaks:
        yield f"Remove the {counted(breaks, 'graph break')} below: each ends a launch list."
    if missed := max(alike(site for site in sites if site.op is None), key=len, default=None):
        where = place(folded(site.module for site in missed), missed[0].source)
        yield f"Look at {where}: {missed[0].pattern} is missed there, since {missed[0].reason}."
    causes = grouped((x for x in cuts if not x["deliberate"]), itemgetter("op", "source", "reason"))
    if len(commonest := max(causes, key=len, default=[])) > _FEW_CUTS:
        cut = commonest[0]
        yield (
            f"{cut['op']} at {place(None, cut['source'])} cuts the launch list "
            f"{len(commonest)} times: {cut['reason']}."
        )
    if loss := next((op for op in calls if op.name == "cross_entropy"), None):
        yield (
            f"The loss at {place(loss.module, loss.source)} holds its logits whole. It runs in "
            "chunks if a linear layer gives them, and only the loss's mean or sum is used."
        )
