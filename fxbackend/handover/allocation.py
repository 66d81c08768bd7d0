"""A launch list's results are allocated only once the loops before it have freed their operands.

On a CPU, Inductor holds loops back to run them in one call, and would allocate in the meantime.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from unittest.mock import patch

from torch._inductor import ir
from torch._inductor.codegen.cpp import CppScheduling
from torch._inductor.scheduler import NopKernelSchedulerNode
from torch._inductor.virtualized import V

_is_ready: Callable[[CppScheduling], bool] = CppScheduling.ready_to_flush


@contextmanager
def late_allocation() -> Iterator[None]:
    with patch.object(CppScheduling, "ready_to_flush", _is_ready_or_allocates_next):
        yield


def _is_ready_or_allocates_next(scheduling: CppScheduling) -> bool:
    nodes, current = V.graph.scheduler.nodes, V.graph.scheduler.current_node
    following = (after for before, after in pairwise(nodes) if before is current)
    # Of the nodes that run no code, an `empty` is a computed buffer, and a `cat` is not.
    idle = (x.node for x in following if isinstance(x, NopKernelSchedulerNode))
    return _is_ready(scheduling) or any(isinstance(x, ir.ComputedBuffer) for x in idle)
