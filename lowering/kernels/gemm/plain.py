"""On HIP and Metal only large plain products are left to the vendor, whose library is tuned there.

A product is plain if one call of that library does all of it, its bias and residual included.
"""

from collections.abc import Callable
from typing import Any

from fusedk.lowering import ops
from fusedk.lowering.kernels.gemm import gemv
from fusedk.lowering.kernels.gemm.einsum import Contraction
from fusedk.lowering.kernels.records import Step, supported
from fusedk.lowering.ops.definition import Op
from fusedk.lowering.runtime.platform import Device, Unsupported

# Multiplications. Up to here a product takes about as long as a launch, so it stays in its list.
_SMALL = 2**25
_REASON = "a large plain product stays with the vendor"


def _check_linear(step: Step, device: Device) -> None:
    try:
        gemv.check_is_faster(step)
    except Unsupported:
        small = step.result.numel() * step["x"].shape[-1] <= _SMALL
        supported(small or step["activation"], _REASON)


def _check_einsum(step: Step, device: Device) -> None:
    supported(step.result.numel(), "its tensors are empty")
    supported(Contraction(step).multiplications <= _SMALL, _REASON)


CONTESTED: dict[Op[..., Any], Callable[[Step, Device], None]] = {
    ops.einsum: _check_einsum,
    ops.linear: _check_linear,
}
