"""Merging the sums of a layer's adapters into that layer's step, as further terms of its GEMM."""

from contextlib import suppress
from dataclasses import replace

from fusedk.lowering import ops
from fusedk.lowering.kernels import table
from fusedk.lowering.kernels.layouts import is_same_view
from fusedk.lowering.kernels.records import Step
from fusedk.lowering.ops.policy import Policy
from fusedk.lowering.regions.dataflow import Dataflow
from fusedk.lowering.runtime.platform import Device, Unsupported


def merge_adapters(flow: Dataflow, device: Device, policy: Policy) -> Dataflow:
    if not (device.architecture.is_gpu and any(x.op is ops.add_low_rank for x in flow.steps)):
        return flow
    merged: list[Step] = []
    for layer in [step for step in flow.steps if is_bare_layer(step)]:
        sums = _sums_after(layer, flow)
        if sums and sums[-1].result.dtype == layer.result.dtype:
            adapters = [{name: x[name] for name in ("low", "up", "scale")} for x in sums]
            arguments = layer.arguments | {"adapters": adapters}
            step = replace(
                layer, arguments=arguments, result=sums[-1].result, merged=[layer, *sums]
            )
            with suppress(Unsupported):
                table.plan(step, device, policy)
                if flow.gather(step.merged):
                    merged.append(step)
    return flow.with_merged(merged)


def is_bare_layer(step: Step) -> bool:
    """Whether the step is one linear layer, with nothing after its bias and its adapters."""
    extras = map(step.arguments.get, ("activation", "residual", "gate_weight"))
    bare = step.epilogue.is_empty and all(x is None for x in extras)
    return step.op in (ops.linear, ops.scaled_linear) and bare


def _sums_after(step: Step, flow: Dataflow) -> list[Step]:
    reader = flow.sole_reader(step.result)
    if reader and reader.op is ops.add_low_rank and is_same_view(reader["y"], step.result):
        return [reader, *_sums_after(reader, flow)]
    return []
