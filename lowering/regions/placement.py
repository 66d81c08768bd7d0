"""Storing results straight into the slices of a concatenation, which then copies nothing."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.kernels import table
from fusedk.lowering.kernels.layouts import covers, in_memory_order, shaped_like
from fusedk.lowering.kernels.pointwise.concatenation import slices_of
from fusedk.lowering.kernels.records import Step, supported
from fusedk.lowering.ops.policy import Policy
from fusedk.lowering.regions.dataflow import Dataflow
from fusedk.lowering.runtime.platform import Device, Unsupported
from fusedk.lowering.torch_internals import storage_of


def placed(
    steps: Sequence[Step], outputs: Collection[Tensor], device: Device, policy: Policy
) -> list[Step]:
    """Redirect the steps that give a concatenation's pieces, so that they store in place."""
    joins = [step for step in steps if step.op is ops.concatenate]
    if not joins:
        return list(steps)
    device = device.under(policy)
    flow = Dataflow(steps, outputs)
    changed: dict[Step, Step] = {}
    for join in joins:
        pieces = list(join["pieces"])
        for index, (piece, target) in enumerate(zip(pieces, slices_of(join), strict=True)):
            maker = flow.maker(piece)
            if maker and table.stores_anywhere(maker.op) and flow.sole_reader(piece) is join:
                with suppress(Unsupported):
                    table.plan(
                        moved := _moved(changed.get(maker, maker), piece, target), device, policy
                    )
                    changed[maker], pieces[index] = moved, target
        changed[join] = replace(join, arguments=join.arguments | {"pieces": pieces})
    return [changed.get(step, step) for step in steps]


def _moved(step: Step, piece: Tensor, target: Tensor) -> Step:
    """The step with `target` in the place of the result that is this piece."""
    results = list(step.results)
    place = list(map(storage_of, results)).index(storage_of(piece))
    supported(covers(piece, results[place]), "it is only a part of a result")
    results[place] = shaped_like(in_memory_order(target, piece), results[place])
    result = tuple(results) if len(results) > 1 else results[0]
    return replace(step, result=result, stores_slice=True)
