"""The plan for a concatenation: a copy of each piece that is not in its place already."""

from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.kernels.copies import plan_rearrangement
from fusedk.lowering.kernels.layouts import is_same_view
from fusedk.lowering.kernels.records import Launch, Step
from fusedk.lowering.kernels.table import Kernel, enter
from fusedk.lowering.runtime.platform import Device


def slices_of(step: Step) -> list[Tensor]:
    """The part of the result that each piece becomes."""
    lengths = [x.shape[step["axis"]] for x in step["pieces"]]
    return list(step.result.split(lengths, step["axis"]))


def plan_concatenation(step: Step, device: Device) -> list[Launch]:
    pairs = zip(step["pieces"], slices_of(step), strict=True)
    return [plan_rearrangement(x, y) for x, y in pairs if x.numel() and not is_same_view(x, y)]


enter([ops.concatenate], Kernel(plan_concatenation))
