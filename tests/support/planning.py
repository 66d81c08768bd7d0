"""Launches of one op, planned without data or a GPU."""

import torch

from fusedk.lowering.kernels.records import Step
from fusedk.lowering.regions.planner import plan


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def planner_of(op, *args, **kwargs):
    arguments = op.bind(*args, **kwargs)
    step = Step(op, arguments, op.layout(arguments))
    return lambda device: plan([step], step.results, device, "own")
