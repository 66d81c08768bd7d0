"""The kernel table. Of the entries that accept a problem, the cheapest is used.

A problem is a `Step`, which is one call of an op, or a part of one such as a `Gemm`. Stock PyTorch
has entries too, and competes under the policy `auto`.
"""

import importlib
import pkgutil
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Generic, Literal, TypeVar

from fusedk.lowering.architectures.architecture import Architecture
from fusedk.lowering.kernels.records import Launch, Step
from fusedk.lowering.ops.policy import Policy, weighs_stock
from fusedk.lowering.runtime.platform import Device, Unsupported

P = TypeVar("P")
Variant = Literal["hopper", "ampere", "portable"]  # The folder of a kernel's source in csrc/.


def on_gpus(architecture: Architecture) -> bool:
    return architecture.is_gpu


def on_cpus(architecture: Architecture) -> bool:
    return not architecture.is_gpu


def with_mma(architecture: Architecture) -> bool:
    return architecture.is_gpu and architecture.tensor_cores


def with_wgmma(architecture: Architecture) -> bool:
    return architecture.wgmma


def with_only_mma(architecture: Architecture) -> bool:
    return with_mma(architecture) and not architecture.wgmma


def on_timed_gpus(architecture: Architecture) -> bool:
    return architecture.is_gpu and architecture.timed


def on_untimed_gpus(architecture: Architecture) -> bool:
    return architecture.is_gpu and not architecture.timed


def _one_pass(problem: object, device: Device) -> float:
    return device.architecture.costs.one_pass


@dataclass(frozen=True, eq=False)
class Kernel(Generic[P]):
    """One way to solve a problem. `cost` and `plan` refuse it by raising `Unsupported`.

    The cost is in the unit of the architecture's `Costs`, and is quick to find. Each launch of the
    plan carries the `Choice` of its configuration.
    """

    plan: Callable[[P, Device], list[Launch]]
    cost: Callable[[P, Device], float] = _one_pass
    runs_on: Callable[[Architecture], bool] = on_gpus
    # Whether it repays a launch list of its own. Inductor fuses the others better.
    anchors: bool = False
    takes_epilogue: bool = False
    stores_anywhere: bool = False  # Into a slice of a larger tensor, or else it refuses.


@dataclass(frozen=True, eq=False)
class Stock(Generic[P]):
    """The vendor's library, or Inductor. The report gives the `reason` where this is cheapest."""

    reason: str
    cost: Callable[[P, Device], float]
    runs_on: Callable[[Architecture], bool] = on_timed_gpus


Entry = Kernel[Any] | Stock[Any]
_ENTRIES: defaultdict[object, list[Entry]] = defaultdict(list)  # By op, or by class of problem.


def enter(kinds: Sequence[object], *entries: Entry) -> None:
    """Add entries for these ops, or classes of problem. Among equals the first wins."""
    for kind in kinds:
        _ENTRIES[kind] += entries


def load_entries(package: ModuleType) -> None:
    """Fill the table by importing each module of `package`, which makes its own entries."""
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)


def is_anchor(op: object) -> bool:
    return any(isinstance(entry, Kernel) and entry.anchors for entry in _ENTRIES[op])


def takes_epilogue(op: object) -> bool:
    return any(isinstance(entry, Kernel) and entry.takes_epilogue for entry in _ENTRIES[op])


def stores_anywhere(op: object) -> bool:
    on_gpu = [x for x in _ENTRIES[op] if isinstance(x, Kernel) and x.runs_on is not on_cpus]
    return bool(on_gpu) and all(entry.stores_anywhere for entry in on_gpu)


def cheapest(problem: object, device: Device, policy: Policy = "own") -> Kernel[Any]:
    """The kernel that `plan` tries first. Raises `Unsupported` if stock ops come before it."""
    entry = _ranked(problem, device, policy)[0][1]
    if isinstance(entry, Stock):
        raise Unsupported(entry.reason)
    return entry


def cost(problem: object, device: Device) -> float:
    """The cost of the cheapest of fusedk's own kernels."""
    return _ranked(problem, device, "own")[0][0]


def plan(problem: object, device: Device, policy: Policy = "own") -> list[Launch]:
    refusals: list[str] = []
    for _, entry in _ranked(problem, device, policy):
        if isinstance(entry, Stock):
            raise Unsupported(refusals[-1] if refusals else entry.reason)
        try:
            return entry.plan(problem, device)
        except Unsupported as refusal:
            refusals.append(str(refusal))
    raise Unsupported(refusals[-1])


def _ranked(problem: object, device: Device, policy: Policy) -> list[tuple[float, Entry]]:
    """The entries that accept, with their costs, cheapest first. There is at least one."""
    kind: Any = problem.op if isinstance(problem, Step) else type(problem)
    if isinstance(problem, Step) and problem.is_stock:
        raise Unsupported("it is left to the vendor")
    refusal = f"fusedk has no kernel for {getattr(kind, 'name', kind)}"
    accepting: list[tuple[float, Entry]] = []
    is_plain = not isinstance(problem, Step) or not problem.merged
    for entry in _ENTRIES[kind]:
        competes = (
            weighs_stock(policy) if isinstance(entry, Stock) else is_plain or entry.takes_epilogue
        )
        if competes and entry.runs_on(device.architecture):
            try:
                accepting.append((entry.cost(problem, device), entry))
            except Unsupported as error:
                refusal = str(error) if isinstance(entry, Kernel) else refusal
    if not any(isinstance(entry, Kernel) for _, entry in accepting):
        raise Unsupported(refusal)
    return sorted(accepting, key=lambda pair: pair[0])
