"""The report's first lines: what to expect, and what to change."""

from collections import Counter
from collections.abc import Iterator, Sequence

from fusedk.report.operations import Operation
from fusedk.report.wording import counted, percent, place

# Shares of the FLOPs that run on fusedk's kernels.
_MOST, _LITTLE = 0.9, 0.1


def advice(calls: Sequence[Operation], graph_breaks: int) -> Iterator[str]:
    """`calls` are all that run, in graphs or not. No gain is estimated: only a timing can tell."""
    total = sum(op.cost.flops for op in calls)
    native = sum(op.cost.flops for op in calls if op.kernel)
    if not any(op.sites for op in calls):
        yield "Expect no gain: fusedk found nothing to fuse."
    elif any(not op.cost.is_known for op in calls):
        yield "What to expect depends on ops whose cost is unknown. No share below counts them."
    elif native >= _MOST * total:
        yield "Nearly all of the arithmetic runs on fusedk's kernels."
    else:
        is_little = native < _LITTLE * total
        outlook = "Expect about Inductor's speed: little" if is_little else "Only part"
        yield f"{outlook} of the arithmetic runs on fusedk's kernels."
        yield _largest_rest(calls, total)
    if graph_breaks:
        yield f"Remove the {counted(graph_breaks, 'graph break')} below: each ends a launch list."
    for op in calls:
        if op.name == "cross_entropy":
            yield (
                f"The loss at {place(op.module, op.source)} holds its logits whole. It runs in "
                "chunks if a linear layer gives them, and only the loss's mean or sum is used."
            )
            break


def _largest_rest(calls: Sequence[Operation], total: int) -> str:
    flops: Counter[str] = Counter()
    for op in (op for op in calls if not op.kernel):
        reason = next((site.reason for site in op.sites if site.reason), None)
        flops[reason or f"no pattern takes {op.name}"] += op.cost.flops
    [(reason, most)] = flops.most_common(1)
    return f"For {percent(most / total)} of it, {reason}."
