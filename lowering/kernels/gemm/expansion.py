"""Plans for portable/expand_weight.cu, which writes a narrow weight out."""

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.codegen.source import Constant
from fusedk.lowering.kernels.gemm.dequantise import as_floats
from fusedk.lowering.kernels.gemm.formats import Weight
from fusedk.lowering.kernels.gemm.weight_rows import (
    layer_params,
    numbers_in_a_vector,
    weight_constants,
)
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.table import Kernel, enter
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.shapes import ceil_div

_THREADS = 256


def _plan(weight: Weight, y: Tensor) -> Launch:
    supported(y.ndim == 2 and y.numel(), "its experts' numbers are packed or shifted")
    (rows, depth), vector = y.shape, numbers_in_a_vector(weight)
    supported(depth % vector == 0 and y.numel() < 2**31 * vector, "its rows are no whole vectors")
    constants: dict[str, Constant] = {
        "T": y.dtype,
        "VECTOR": vector,
        "VECTORS": depth // vector,
        "TENSOR_CORES": False,
        "THREADS": _THREADS,
    }
    params = {"layer": layer_params(weight), "y": y, "rows": rows}
    blocks = ceil_div(y.numel() // vector, _THREADS)
    constants |= weight_constants([weight])
    return Launch("portable/expand_weight", constants, params, blocks, _THREADS, auxiliary=True)


def expanded(weight: Weight, dtype: torch.dtype, launches: list[Launch]) -> Tensor:
    """Add a launch that writes the weight out, and return its result."""
    if weight.narrow.is_symmetric:  # That kernel takes any strides, and experts.
        return as_floats(weight.scaled, dtype, launches)
    launches.append(_plan(weight, y := weight.data.new_empty(weight.narrow.shape, dtype=dtype)))
    return y


def _plan_step(step: Step, device: Device) -> list[Launch]:
    return [_plan(Weight.of(step.arguments), step.result)]


enter([ops.expand_weight], Kernel(_plan_step))
