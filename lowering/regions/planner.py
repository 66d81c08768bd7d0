"""From steps to launches: a pure function of shapes, strides, dtypes, alignment and device."""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

from torch import Tensor

from fusedk.lowering import kernels
from fusedk.lowering.kernels import table
from fusedk.lowering.kernels.cache.writes import with_reports
from fusedk.lowering.kernels.records import Launch, Reusable, Step, StockCall, supported
from fusedk.lowering.kernels.table import load_entries
from fusedk.lowering.ops.policy import Policy
from fusedk.lowering.regions import contests
from fusedk.lowering.regions.adapters import merge_adapters
from fusedk.lowering.regions.dataflow import Dataflow
from fusedk.lowering.regions.epilogues import merge_epilogues
from fusedk.lowering.regions.fusion import fusions_of
from fusedk.lowering.regions.sharing import Fusion
from fusedk.lowering.runtime.platform import Device, Unsupported
from fusedk.lowering.torch_internals import storage_of

load_entries(kernels)


def plan(
    steps: Sequence[Step],
    outputs: Collection[Tensor],
    device: Device,
    policy: Policy,
    with_stock: bool = False,
) -> list[Launch]:
    """The launches that do these steps. Results that are not `outputs` may never be stored.

    A step that no kernel takes raises `Unsupported`, or `with_stock` becomes a `StockCall`.
    One that the vendor does faster on this very GPU always becomes that.
    """
    device = device.under(policy)
    if contests.are_held(device, policy):
        steps = contests.with_verdicts(steps, device, policy)
    flow = merge_adapters(Dataflow(steps, outputs), device, policy)
    flow = merge_epilogues(flow, device, policy)
    for step in flow.steps:
        with suppress(Unsupported):
            _check_overlap(step)
            flow.kernels[step] = table.cheapest(step, device, policy)
    fused = _fusions(flow, device)

    launches: list[Launch] = []
    reusable: Reusable = {}
    readers = Counter(storage for step in flow.steps for storage in step.reads)
    for step in flow.steps:
        step.readers = readers
        step.reusable = {sources: dict(work) for sources, work in reusable.items()}
        try:
            fusion = fused.get(step) or Fusion([step], _plan_alone(step, device, policy))
            reusable = step.reusable
        except Unsupported as refusal:
            if not (with_stock or step.is_stock):
                raise
            fusion = Fusion([step], [StockCall.of(step, str(refusal))])
        if step is fusion.steps[0]:
            originals = [original for part in fusion.steps for original in part.originals]
            launches += [replace(launch, steps=originals) for launch in fusion.launches]
        reusable = {key: work for key, work in reusable.items() if key.isdisjoint(step.writes)}
    launches = with_reports(launches)
    if device.architecture.dependent_launch:
        _mark_dependent(launches)
    return launches


def _fusions(flow: Dataflow, device: Device) -> dict[Step, Fusion]:
    """The fusion of each step that has one. This makes a fusion's steps consecutive in `flow`."""
    fused: dict[Step, Fusion] = {}
    for step in list(flow.kernels):
        for fusion in () if step in fused else fusions_of(step, flow, device):
            free = all(other in flow.kernels and other not in fused for other in fusion.steps)
            if free and _fit(fusion.launches, device) and flow.gather(fusion.steps):
                fused |= dict.fromkeys(fusion.steps, fusion)
                break
    return fused


def _check_overlap(step: Step) -> None:
    supported(not step.reads_what_it_writes(), "an operand shares memory with what is written")


def _plan_alone(step: Step, device: Device, policy: Policy) -> list[Launch]:
    _check_overlap(step)
    if not (step.op.writes or any(x.numel() for x in step.results)):
        return []
    launches = table.plan(step, device, policy)
    supported(_fit(launches, device), "the tensors are too large")
    return launches


def _fit(launches: Sequence[Launch], device: Device) -> bool:
    limits = device.architecture
    return all(
        len(set(map(storage_of, launch.tensors))) <= limits.most_buffers
        and launch.blocks * launch.threads <= limits.most_threads
        for launch in launches
    )


def _mark_dependent(launches: list[Launch]) -> None:
    """Let each launch start early (PDL), unless it would then read what is still being written."""
    in_flight: set[int] = set()
    for index, launch in enumerate(launches):
        early = (storage_of(x) for x in launch.early if x is not None)
        follows_a_kernel = index > 0 and not isinstance(launches[index - 1], StockCall)
        launch.dependent = follows_a_kernel and in_flight.isdisjoint(early)
        if launch.waits_first or not launch.dependent:
            in_flight.clear()
        operands = {storage for step in launch.steps for storage in step.reads}
        in_flight.update(set(map(storage_of, launch.tensors)) - operands)  # Its temporaries.
        in_flight.update(storage for step in launch.steps for storage in step.writes)
