"""A launch list's results are allocated only once the work before it has freed its operands.

Inductor may put an allocation first, since it waits for nothing. And on a CPU it holds loops back
to run them in one call, and would allocate in the meantime.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any
from unittest.mock import patch

from torch._inductor import ir, memory
from torch._inductor.codegen.cpp import CppScheduling
from torch._inductor.scheduler import BaseSchedulerNode, NopKernelSchedulerNode, Scheduler
from torch._inductor.virtualized import V

_is_ready: Callable[[CppScheduling], bool] = CppScheduling.ready_to_flush
_compute_last_usage = Scheduler.compute_last_usage
_reorder, _estimate_peak = memory.reorder_for_peak_memory, memory.estimate_peak_memory


@contextmanager
def late_allocation() -> Iterator[None]:
    with (
        patch.object(CppScheduling, "ready_to_flush", _is_ready_or_allocates_next),
        patch.object(Scheduler, "compute_last_usage", _after_sinking_allocations),
        patch.object(memory, "reorder_for_peak_memory", _leanest_order),
    ):
        yield


def _only_allocates(node: BaseSchedulerNode) -> bool:
    """Of the nodes that run no code, an `empty` is a computed buffer, and a `cat` is not."""
    return isinstance(node, NopKernelSchedulerNode) and isinstance(node.node, ir.ComputedBuffer)


def _after_sinking_allocations(scheduler: Scheduler) -> None:
    """Inductor works out when to free each buffer once its order is final."""
    scheduler.nodes = _sunk(scheduler.nodes)
    _compute_last_usage(scheduler)


def _leanest_order(*arguments: Any) -> list[BaseSchedulerNode]:
    """Inductor picks among several orders, and must judge each as it will be once it is sunk."""

    def estimate(nodes: list[BaseSchedulerNode], *rest: Any) -> Any:
        return _estimate_peak(_sunk(nodes), *rest)

    with patch.object(memory, "estimate_peak_memory", estimate):
        return _reorder(*arguments)


def _sunk(nodes: list[BaseSchedulerNode]) -> list[BaseSchedulerNode]:
    """The same order, with each allocation just before its first use."""
    waiting: dict[str, BaseSchedulerNode] = {}
    order = []
    for node in nodes:
        needed = (x.name for x in (*node.read_writes.reads, *node.unmet_dependencies))
        order += [waiting.pop(name) for name in needed if name in waiting]
        if _only_allocates(node) and not node.unmet_dependencies:
            waiting[node.get_outputs()[0].get_name()] = node
        else:
            order.append(node)
    return [*order, *waiting.values()]


def _is_ready_or_allocates_next(scheduling: CppScheduling) -> bool:
    nodes, current = V.graph.scheduler.nodes, V.graph.scheduler.current_node
    following = (after for before, after in pairwise(nodes) if before is current)
    return _is_ready(scheduling) or any(map(_only_allocates, following))
