"""Storing results straight into the slices of a concatenation, which then copies nothing."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.kernels import table
from fusedk.lowering.kernels.concatenation import slices_of
from fusedk.lowering.kernels.layouts import covers, in_memory_order, shaped_like
from fusedk.lowering.kernels.records import Step, supported
from fusedk.lowering.ops.policy import Policy
from fusedk.lowering.regions.dataflow import Dataflow
from fusedk.lowering.runtime.platform import Device, Unsupported


def placed(
    steps: Sequence[Step], outputs: Collection[Tensor], device: Device, policy: Policy
) -> list[Step]:
    """Redirect the steps that give a concatenation's pieces, so that they store in place."""
    joins = [step for step in steps if step.op is ops.concatenate]
    if not joins:
        return list(steps)
    device = device.portable() if policy == "portable" else device
    flow, changed = Dataflow(steps, outputs), {}
    for join in joins:
        pieces = list(join["pieces"])
        for index, (piece, target) in enumerate(zip(pieces, slices_of(join), strict=True)):
            maker = flow.maker(piece)
            if maker and table.stores_anywhere(maker.op) and flow.sole_reader(piece) is join:
                with suppress(Unsupported):
                    supported(covers(piece, maker.result), "it is only a part of a result")
                    result = shaped_like(in_memory_order(target, piece), maker.result)
                    table.plan(
                        moved := replace(maker, result=result, stores_slice=True), device, policy
                    )
                    changed[maker], pieces[index] = moved, target
        changed[join] = replace(join, arguments=join.arguments | {"pieces": pieces})
    return [changed.get(step, step) for step in steps]
