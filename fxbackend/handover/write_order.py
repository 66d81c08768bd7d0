"""Making Inductor finish reading a buffer before it writes there."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from torch import SymInt, fx
from torch._inductor import ir, lowering, pattern_matcher
from torch._inductor.codegen.cpp import CppScheduling
from torch._inductor.dependencies import Dep, MemoryDep, StarDep, WeakDep
from torch._inductor.graph import GraphLowering
from torch._inductor.scheduler import BaseSchedulerNode, Scheduler, SchedulerNode
from torch._library.utils import zip_schema
from torch._ops import OpOverload
from torch.utils._ordered_set import OrderedSet
from torch.utils._pytree import tree_leaves

_trace = pattern_matcher.fwd_only
_lower_call = GraphLowering.call_function
_overwrite: Callable[..., Any] = lowering.mutate_to
_may_share_loop: Callable[..., bool] = CppScheduling.can_fuse_vertical_outer_loop
_reshape_loops = SchedulerNode.recompute_size_and_body
_may_fuse = Scheduler.fusable_weak_dep


@contextmanager
def reads_before_writes() -> Iterator[None]:
    with (
        patch.object(pattern_matcher, "fwd_only", _trace_without_idle_sizes),
        patch.object(GraphLowering, "call_function", _lower_after_readers),
        patch.object(lowering, "mutate_to", _overwrite_where_it_lies),
        patch.object(Scheduler, "fusable_weak_dep", _may_fuse_read_and_write),
        patch.object(SchedulerNode, "recompute_size_and_body", _reshape_loops_in_order),
        patch.object(CppScheduling, "can_fuse_vertical_outer_loop", _may_share_outer_loop),
    ):
        yield


def _trace_without_idle_sizes(*args: Any, **kwargs: Any) -> fx.GraphModule:
    """Where an op's operand is read later, the op writes a copy of it.

    Inductor traces that twice, and fails if only one trace has unused arithmetic on its sizes.
    """
    module: fx.GraphModule = _trace(*args, **kwargs)
    module.graph.eliminate_dead_code(
        lambda node: node.op != "call_function" or not isinstance(node.meta.get("val"), SymInt)
    )
    module.recompile()
    return module


def _lower_after_readers(graph: GraphLowering, target: Any, args: Any, kwargs: Any) -> Any:
    """Store the values that still have to be computed from what the call writes.

    Inductor computes a cheap value wherever it is used, and stores it only when its source is
    about to change. For a custom op, such as a launch list, it does so just after the call; for an
    indexed write, after it has taken the expression of the new values.
    """
    if isinstance(target, OpOverload) and target._schema.is_mutable:
        for parameter, argument in zip_schema(target._schema, args, kwargs):
            for x in tree_leaves(argument) if parameter.is_write else ():
                if isinstance(x, ir.TensorBox) and (name := x.maybe_get_name()):
                    graph.mark_buffer_mutated(name)
    return _lower_call(graph, target, args, kwargs)


def _overwrite_where_it_lies(target: Any, values: Any, *args: Any, **kwargs: Any) -> Any:
    """Write into a temporary that may have views, which all have a fixed layout.

    Inductor would make the temporary's name stand for the new values. Views that were taken
    earlier would then read those, and with the old strides.
    """
    storage = getattr(target, "data", None)
    stored = storage.data if isinstance(storage, ir.StorageBox) else None
    is_temporary = isinstance(stored, ir.OperationBuffer) and not isinstance(stored, ir.NopKernel)
    if not (is_temporary and isinstance(stored.maybe_get_layout(), ir.FixedLayout)):  # type: ignore[union-attr]
        return _overwrite(target, values, *args, **kwargs)
    ir.MutationLayoutSHOULDREMOVE.realize_into(values, storage)  # type: ignore[arg-type]
    return target


def _may_fuse_read_and_write(
    scheduler: Scheduler, order: WeakDep, reader: BaseSchedulerNode, writer: BaseSchedulerNode
) -> bool:
    """A read may share a kernel with a later write only if both are of the same element.

    Inductor looks for such reads under the buffer's first name, but each write renames it.
    """
    if not _may_fuse(scheduler, order, reader, writer):
        return False
    first_names = scheduler.mutation_real_name
    [write] = (x for x in writer.read_writes.writes if x.name == order.mutating_buf)
    assert isinstance(write, MemoryDep)
    return all(
        isinstance(read, MemoryDep) and (read.index, read.size) == (write.index, write.size)
        for read in reader.read_writes.reads
        if first_names.get(read.name) == first_names[write.name] and not isinstance(read, WeakDep)
    )


def _reshape_loops_in_order(node: SchedulerNode, *args: Any, **kwargs: Any) -> None:
    """On a CPU, Inductor then forgets which writes the node must follow, such as a list's."""
    orders = OrderedSet[Dep](x for x in node.read_writes.reads if isinstance(x, WeakDep | StarDep))
    _reshape_loops(node, *args, **kwargs)
    node.set_read_writes(node.read_writes.with_read(orders).rename(node.mutation_renames))


def _may_share_outer_loop(scheduling: CppScheduling, *nodes: BaseSchedulerNode) -> bool:
    """On a CPU. The code for such a loop takes a write that only waits for a value to read it."""
    writes = any(buffer.get_mutations() for node in nodes for buffer in node.get_outputs())
    return not writes and _may_share_loop(scheduling, *nodes)
