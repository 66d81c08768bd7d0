"""Counting launch lists, and the launches of fusedk's kernels, by planning each call."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from fusedk.lowering.graph.nodes import SYMBOLIC, graphs_in, tensors_in, value_of
from fusedk.lowering.kernels.records import Launch, Step, StockCall
from fusedk.lowering.ops.definition import OPS
from fusedk.lowering.ops.policy import default_policy
from fusedk.lowering.passes.op_nodes import in_example
from fusedk.lowering.regions.dispatch import RUN
from fusedk.lowering.regions.planner import plan
from fusedk.lowering.regions.program import Program
from fusedk.lowering.runtime.controls import CONTROLS
from fusedk.lowering.runtime.platform import Device, Unsupported, runtime_for
from fusedk.lowering.runtime.targets import description_of
from fusedk.lowering.torch_internals import (
    FakeTensorMode,
    OpOverload,
    TorchDispatchMode,
    is_composite,
    run_composite,
    tree_map_only,
    without_modes,
)
from fusedk.report.operations import runs_of_bodies


@dataclass
class Count:
    lists: int = 0
    kernels: Counter[str] = field(default_factory=Counter)

    def add(self, other: "Count", times: int = 1) -> None:
        self.lists += other.lists * times
        self.kernels += Counter({name: n * times for name, n in other.kernels.items()})

    def to_dict(self) -> dict[str, Any]:
        kernels = dict(self.kernels.most_common())
        return {"launch_lists": self.lists, "launches": self.kernels.total(), "kernels": kernels}


class Planner:
    """Plans calls as the dispatcher would: for the `target`, or else for their tensors' device."""

    def __init__(self, target: str | None) -> None:
        self._target = target
        self._known: dict[str, Count] = {}  # Layers repeat, and so do steps.

    def count_call(self, func: Any, args: Any, kwargs: Any) -> Count:
        if func is not RUN and func not in OPS:
            return Count()
        with without_modes():
            place = next((x.device for x in tensors_in((args, kwargs))), torch.device("cpu"))
            try:
                device = description_of(self._target) if self._target else runtime_for(place).device
                args, kwargs = tree_map_only((Tensor, *SYMBOLIC), in_example, (args, kwargs))
            except Unsupported:  # The device has no kernels, or a size depends on the data.
                return Count()
            key = repr((func, place, tree_map_only(Tensor, _signature, (args, kwargs))))
            if key not in self._known:
                device = CONTROLS.now().applied_to(device)
                self._known[key] = self._count(func, args, kwargs, device, place)
        return self._known[key]

    def count_graph(self, module: fx.GraphModule) -> Count:
        """One run at the example's sizes, in which both branches of a conditional count."""
        count, runs = Count(), runs_of_bodies(module)
        for node in (node for body in graphs_in(module) for node in body.graph.nodes):
            if node.target is RUN or node.target in OPS:
                args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
                count.add(self.count_call(node.target, args, kwargs), runs[node.graph])
        return count

    def _count(
        self, func: Any, args: Any, kwargs: Any, device: Device, place: torch.device
    ) -> Count:
        count = Count(lists=int(func is RUN))
        for launch in (_plan_list if func is RUN else _plan_op)(func, device, *args, **kwargs):
            if isinstance(launch, StockCall):
                is_cpu = place.type == "cpu" and self._target in (None, "cpu")
                count.add(self._count_within(launch.steps[0], "cpu" if is_cpu else "meta"))
            else:
                count.kernels[launch.kernel] += 1
        return count

    def _count_within(self, step: Step, device: str) -> Count:
        """An op that is left to stock ops may call others, as a loss does for each chunk."""

        def faked(x: Tensor) -> Tensor:
            return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)

        count = Count()
        # Some of them read values, and some of torch's refuse tensors that have none.
        with suppress(Exception), FakeTensorMode(), Tally(self, count):
            step.op.fallback(tree_map_only(Tensor, faked, step.arguments))
        return count


def _signature(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.storage_offset(), x.dtype


def _plan_list(
    _: Any,
    device: Device,
    text: str,
    reads: Sequence[Tensor],
    writes: Sequence[Tensor],
    sizes: Sequence[int],
    outputs: Sequence[Tensor],
) -> Iterable[Launch]:
    return Program.parse(text).plan([*reads, *writes], sizes, outputs, device, with_stock=True)[1]


def _plan_op(func: Any, device: Device, /, *args: Any, **kwargs: Any) -> Iterable[Launch]:
    op = OPS[func]
    arguments = op.bind(*args, **kwargs)
    step = Step(op, arguments, op.layout(arguments))
    named = (policy for policy, overload in op.with_policy.items() if overload is func)
    return plan([step], step.results, device, next(named, default_policy()), with_stock=True)


class Tally(TorchDispatchMode):
    """Adds to `count` what each call under it launches, at the sizes that it is given."""

    supports_higher_order_operators = True

    def __init__(self, planner: Planner, count: Count) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._planner, self._count = planner, count

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, OpOverload):  # Torch runs a higher-order op's bodies with no mode.
            return func(*tree_map_only(fx.GraphModule, self.around, args), **kwargs)
        if func.namespace == "fusedk" and is_composite(func):
            with self:  # Under inference mode it arrives whole.
                return run_composite(func, *args, **kwargs)
        result = func(*args, **kwargs)  # First, since a contest may be decided by this call.
        self._count.add(self._planner.count_call(func, args, kwargs))
        return result

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def tallied(*args: Any) -> Any:
            with self:
                return function(*args)

        return tallied
