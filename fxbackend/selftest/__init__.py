"""Running each kernel on a device, and comparing with the ops' references on the CPU."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fusedk.lowering.graph.nodes import tensors_in
from fusedk.lowering.ops.policy import Policy
from fusedk.lowering.oracle.reference import stock_ops
from fusedk.lowering.regions.executable import Executable
from fusedk.lowering.runtime.platform import Unsupported, runtime_for
from fusedk.selftest import (
    adapters,
    biases,
    layers,
    mixtures,
    recurrences,
    rotations,
    sampling,
    scaled,
    sparse,
    templates,
    training,
)
from fusedk.selftest.sample import Sample
from fusedk.verification import row_error, site_tolerance

SAMPLES = [
    x
    for module in (
        adapters,
        biases,
        layers,
        mixtures,
        recurrences,
        rotations,
        sampling,
        scaled,
        sparse,
        templates,
        training,
    )
    for x in vars(module).values()
    if isinstance(x, Sample)
]


@dataclass(frozen=True)
class Outcome:
    kernels: Sequence[str] = ()  # Empty if the device has none for this sample.
    error: float | None = None
    failure: str | None = None


def try_sample(sample: Sample, dtype: torch.dtype, device: torch.device, policy: Policy) -> Outcome:
    runtime = runtime_for(device)
    try:
        plan = sample.plan(dtype, runtime.device.under(policy), "own")
    except Unsupported:
        return Outcome()
    kernels = list(dict.fromkeys(launch.kernel for launch in plan.launches))
    buffers = [x.to(device) for x in sample.arguments(dtype)]
    # A result that is never stored must not pass on what its memory held before.
    buffers += [
        x.new_empty_strided(x.shape, x.stride(), device=device).fill_(99) for x in plan.outputs
    ]
    try:
        # The check of a first use would put a wrong result right.
        executable = Executable(plan.launches, [*plan.inputs, *plan.outputs], runtime, trusted=True)
        executable.run(buffers, [x.data_ptr() for x in buffers])
        got = [x.cpu() for x in buffers]
    except RuntimeError as error:
        return Outcome(kernels, failure=str(error))

    # Only what the sample draws is widened: a tensor of its own may need its dtype.
    drawn = zip(sample.arguments(dtype), sample.inputs, strict=True)
    wide = [x if callable(given) else x.float() for x, given in drawn]
    with stock_ops():
        wanted = [*wide, *tensors_in(sample.function(*wide))]
    worst = max(map(row_error, got, wanted))
    failure = None if worst <= site_tolerance(dtype) else f"a row is off by {worst:.2g}"
    return Outcome(kernels, worst, failure)
