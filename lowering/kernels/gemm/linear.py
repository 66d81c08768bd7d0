"""Plans for linear layers: the few-row product where it can run, and otherwise a tiled one."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.kernels.copies import as_matrix, viewed_as_matrix
from fusedk.lowering.kernels.gemm import gemv, gemv_layer
from fusedk.lowering.kernels.gemm.formats import Activation, Layer, layer_of
from fusedk.lowering.kernels.gemm.gemv_heads import Segment
from fusedk.lowering.kernels.gemm.head_rotation import Rotation
from fusedk.lowering.kernels.gemm.problem import Gemm, product_of
from fusedk.lowering.kernels.gemm.tiled import plan_gemm, suits_warpgroups
from fusedk.lowering.kernels.layouts import VECTOR_BYTES, is_vectorised
from fusedk.lowering.kernels.pointwise.quantise import Quantising
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.ops.blocks import FP8, Scaled
from fusedk.lowering.ops.quantisation import ROW_BLOCK
from fusedk.lowering.ops.scaled_layers import as_scaled
from fusedk.lowering.runtime.platform import Device, Unsupported


def _rows_of(step: Step, copies: list[Launch]) -> Tensor | Scaled:
    x, scales = step["x"], step.arguments.get("x_scales")
    if scales is None:
        return as_matrix(x, copies)
    scales = viewed_as_matrix(scales.expand(*x.shape[:-1], -1), "the scales")
    return as_scaled("x_scales", viewed_as_matrix(x, "x"), scales)


def as_product(steps: Sequence[Step]) -> tuple[Gemm, list[Launch]]:
    """Layers with one input as one product, and the copies that must come first."""
    copies: list[Launch] = []
    weights = [weight for step in steps for weight in layer_of(step).weights]
    residual = steps[0].arguments.get("residual")
    product = product_of(
        _rows_of(steps[0], copies),
        Layer(weights, Activation(steps[0]["activation"])),
        [viewed_as_matrix(step.result, "the result") for step in steps],
        copies,
        None if residual is None else as_matrix(residual, copies),
    )
    return product, copies


def plan_tiled(steps: Sequence[Step], device: Device) -> list[Launch]:
    product, copies = as_product(steps)
    return [*copies, *plan_gemm(product, device)]


def plan_quantising(step: Step, to: Quantising, device: Device) -> list[Launch]:
    """A layer whose result is only stored in fp8, with a scale for each 128 of a row."""
    product, copies = as_product([step])
    values, scales = (viewed_as_matrix(x, "the result") for x in (to.values, to.scales))
    blocks = tuple(to.block) == ROW_BLOCK and values.shape[1] % ROW_BLOCK[1] == 0
    stored = values.dtype == FP8 and is_vectorised(values, VECTOR_BYTES) and to.given_scale is None
    plain = product.addend is None and step.result.dtype == product.a.dtype
    supported(blocks and stored and plain, "the blocks are not those of the product's tiles")
    product = replace(product, quantising=replace(to, values=values, scales=scales))
    return [*copies, *plan_gemm(product, device)]


def plan_rotated(
    steps: Sequence[Step], segments: Sequence[Segment], device: Device
) -> list[Launch]:
    """Layers with one input. Each segment is all of one of them, and is rotated."""
    product, copies = as_product(steps)
    rotation = Rotation.of(steps, segments)
    results = {segment.linear: segment.y for segment in segments}
    ys = [
        results[step].as_strided(y.shape, y.stride()) if step in results else y
        for step, y in zip(steps, product.ys, strict=True)
    ]
    return [*copies, *plan_gemm(replace(product, ys=ys, rotation=rotation), device)]


def plan_linear(step: Step, device: Device) -> list[Launch]:
    try:
        gemv.check_is_faster(step)
        return gemv_layer.plan_product(step, device)
    except Unsupported:
        return plan_tiled([step], device)


def plan_accumulation(step: Step, device: Device) -> list[Launch]:
    y = step["y"]
    arguments = ops.linear.bind(step["x"], step["weight"], step["bias"], residual=y)
    return plan_linear(Step(ops.linear, arguments, y), device) if y.numel() else []


def check_is_faster(step: Step, device: Device) -> None:
    try:
        gemv.check_is_faster(step)
    except Unsupported:
        product, copies = as_product([step])
        # The vendor would need a wider copy of narrower weights too.
        mixed = layer_of(step).weights[0].data.dtype != step.result.dtype
        supported(
            suits_warpgroups(product, device) and (mixed or not copies),
            "the vendor's product is faster, but for few aligned rows or 16-bit ones on Hopper",
        )
