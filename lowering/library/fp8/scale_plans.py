"""Plans for the layouts of scales: portable/arrange_scales.cu."""

from fusedk.lowering.codegen.source import Constant
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.table import Kernel, enter
from fusedk.lowering.library.fp8.scale_layouts import (
    column_major_scales,
    pack_grouped_scales,
    pack_scales,
)
from fusedk.lowering.ops.grouped import ALIGNMENT
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.shapes import ceil_div

_THREADS = 256


def plan_scales(step: Step, device: Device) -> list[Launch]:
    scales, result, lengths = step["scales"], step.result, step.arguments.get("lengths")
    if lengths is not None:
        scales, result = scales.T, result.T
    scales = scales if scales.ndim == 3 else scales[None]
    supported(result.numel() < 2**31, "the tensors are too large")
    constants: dict[str, Constant] = {
        "PACKED": result.dtype != scales.dtype,
        "SEGMENTED": lengths is not None,
        "ALIGNMENT": ALIGNMENT,
        "THREADS": _THREADS,
    }
    params = {
        "scales": scales,
        **dict(zip(("group_stride", "row_stride", "block_stride"), scales.stride(), strict=True)),
        "result": result,
        "column_stride": result.stride(-1),
        **dict(zip(("groups", "rows", "blocks"), scales.shape, strict=True)),
        "columns": result.shape[-1],
        "lengths": lengths,
        "step": 0 if lengths is None else lengths.stride(0),
        "segments": 0 if lengths is None else len(lengths),
    }
    blocks = ceil_div(result.numel(), _THREADS)
    return [Launch("portable/arrange_scales", constants, params, blocks, _THREADS)]


enter([column_major_scales, pack_scales], Kernel(plan_scales))
enter([pack_grouped_scales], Kernel(plan_scales, anchors=True))
