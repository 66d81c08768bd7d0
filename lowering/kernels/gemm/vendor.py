"""The costs of the vendor's GEMM library, for its entries in the kernel table."""

from fusedk.lowering.kernels.records import supported
from fusedk.lowering.runtime.platform import Device

LARGE_AND_PLAIN = "a large plain product stays with the vendor"
# Multiplications. Up to here a GEMM takes about as long as a launch, so it stays in its list.
_SMALL = 2**25


def cost(problem: object, device: Device) -> float:
    return device.architecture.costs.vendor_gemm


def cost_if_large(multiplications: int, device: Device) -> float:
    """The vendor's cost. Where nothing is timed, it competes only for large GEMMs."""
    supported(multiplications > _SMALL, "the product is small")
    return device.architecture.costs.vendor_gemm
