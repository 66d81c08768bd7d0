"""The table's entries for linear layers: the GEMV, a tiled GEMM, and the vendor's library."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.kernels import table
from fusedk.lowering.kernels.copies import as_matrix
from fusedk.lowering.kernels.epilogue_params import as_sequences
from fusedk.lowering.kernels.gemm import gemv_layer, narrow, vendor
from fusedk.lowering.kernels.gemm.cache_slots import CacheSlots
from fusedk.lowering.kernels.gemm.formats import epilogue_of, layer_of, rounding_of, with_outputs
from fusedk.lowering.kernels.gemm.head_rotation import RopeEpilogue
from fusedk.lowering.kernels.gemm.head_segments import HeadSegment
from fusedk.lowering.kernels.gemm.problem import (
    Gemm,
    as_matrices,
    expanding_gemm_of,
    gemm_of,
    with_epilogue_inlined,
)
from fusedk.lowering.kernels.gemm.prologue import ScaledLast
from fusedk.lowering.kernels.gemm.tiled import MOST_PARTS
from fusedk.lowering.kernels.layouts import (
    VECTOR_BYTES,
    fits_tma,
    is_vectorised,
    viewed,
    viewed_as_matrix,
)
from fusedk.lowering.kernels.norm.rows import NormRows
from fusedk.lowering.kernels.pointwise.quantise import Quantising
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.table import Kernel, Stock, enter, on_untimed_gpus
from fusedk.lowering.ops.blocks import FP8, Scaled
from fusedk.lowering.ops.quantisation import ROW_BLOCK
from fusedk.lowering.ops.scaled_layers import as_scaled
from fusedk.lowering.runtime.platform import Device, Unsupported

_LEAST_SEQUENCE_ROWS = 64


def _rows_of(step: Step, copies: list[Launch]) -> Tensor | Scaled:
    x, scales = step["x"], step.arguments.get("x_scales")
    if scales is None:
        return as_matrix(x, copies)
    scales = viewed_as_matrix(scales.expand(*x.shape[:-1], -1), "the scales")
    return as_scaled("x_scales", viewed_as_matrix(x, "x"), scales)


def _sequences_in(tensors: Iterable[Tensor]) -> int:
    return max((len(as_sequences(x, x.shape[-1])) for x in tensors), default=1)


def _have_even_rows(steps: Sequence[Step]) -> bool:
    return _sequences_in(step.result for step in steps if not step.result.is_contiguous()) == 1


def _row_operands(step: Step) -> list[Tensor]:
    return [x for x in (step["x"], step.arguments.get("residual")) if x is not None]


def _by_sequence(steps: Sequence[Step]) -> Gemm:
    """A GEMM for each sequence, where some tensors are slices along the rows of larger ones."""
    step, x = steps[0], steps[0]["x"]
    plain = step.op is not ops.scaled_linear and layer_of(step).weights[0].data.dtype == x.dtype
    supported(plain, "the rows of the result are not evenly spaced")
    sequences = _sequences_in([*_row_operands(step), *(part.result for part in steps)])
    rows = x.numel() // x.shape[-1] // sequences
    supported(rows >= _LEAST_SEQUENCE_ROWS, "the result's sequences would leave tiles empty")

    def batched(y: Tensor) -> Tensor:
        shape = sequences, 1, 1, rows, -1
        return viewed(y, shape, "the tensors' rows come in different sequences")

    layer = replace(layer_of(step), weights=[w for part in steps for w in layer_of(part).weights])
    epilogue = epilogue_of(step, step.arguments.get("residual"))
    supported(epilogue.kept is None, "a value is stored on the way")
    one = gemm_of(batched(x)[0, 0, 0], layer, [], [])
    return replace(
        one,
        a=batched(x),
        bs=[b.expand(sequences, -1, -1, -1, -1) for b in one.bs],
        ys=[batched(part.result) for part in steps],
        biases=[None if b is None else b.expand(sequences, -1, -1, -1, -1) for b in one.biases],
        epilogue=epilogue.viewed(batched),
    )


def as_gemm(steps: Sequence[Step], device: Device | None = None) -> tuple[Gemm, list[Launch]]:
    """Describe layers with one input as one GEMM, and plan the copies that must come first.

    Those also expand narrow weights, unless the GEMM of this `device` does that itself.
    """
    weights = [weight for step in steps for weight in layer_of(step).weights]
    if any(weight.adapters for weight in weights):
        suits = rounding_of(steps[0]).itemsize == 2 and _have_even_rows(steps)
        supported(suits, "adapters join only one 16-bit matrix")
    if not _have_even_rows(steps):
        return _by_sequence(steps), []
    copies: list[Launch] = []
    residual = steps[0].arguments.get("residual")
    x, layer = _rows_of(steps[0], copies), replace(layer_of(steps[0]), weights=weights)
    ys = [viewed_as_matrix(step.result, "the result") for step in steps]
    epilogue = epilogue_of(steps[0], None if residual is None else as_matrix(residual, copies))
    if device and isinstance(x, Tensor) and narrow.pays_to_expand(x, weights, len(x), device):
        return expanding_gemm_of(x, layer, ys, epilogue), copies
    return gemm_of(x, layer, ys, copies, epilogue), copies


def _plan_after(
    gemm: Gemm, copies: list[Launch], prologue: NormRows | None, device: Device
) -> list[Launch]:
    if prologue:
        supported(not (copies or gemm.scaling), "an operand is converted first")
        all_rows = prologue.count == gemm.a.shape[:4].numel()  # A pooler reads only some.
        supported(gemm.has_few_rows and all_rows, "a pass of its own is as fast")
    if isinstance(prologue, ScaledLast):
        supported(gemm.batches == 1, "the result's rows come in sequences")
        gemm = replace(gemm, a=as_matrices(viewed_as_matrix(prologue.x, "x")))
        supported(fits_tma(gemm.a), "the norm's rows are strided or not aligned")
    return [*copies, *table.plan(replace(gemm, prologue=prologue), device)]


def plan_tiled(
    steps: Sequence[Step], device: Device, prologue: NormRows | None = None
) -> list[Launch]:
    return _plan_after(*as_gemm(steps, device), prologue, device)


def _as_lone_gemm(step: Step, device: Device) -> tuple[Gemm, list[Launch]]:
    """Read a slice of each sequence in place, as after attention to two joined sequences."""
    operands = _row_operands(step)
    is_plain = not any(weight.adapters for weight in layer_of(step).weights)
    if is_plain and all(fits_tma(x) and x.stride(-1) == 1 for x in operands):
        with suppress(Unsupported):
            if _sequences_in(operands) > 1:
                return _by_sequence([step]), []
    return as_gemm([step], device)


def _plan_alone(step: Step, device: Device) -> list[Launch]:
    gemm, copies = _as_lone_gemm(step, device)
    return [*copies, *table.plan(replace(gemm, reusable=step.reusable), device)]


def plan_with_sums(step: Step, summed: Tensor, sums: Tensor, device: Device) -> list[Launch]:
    """Plan a layer that also sums each row of `summed`, which is its `x` or its weight.

    Those are the gradients of a weight and of its bias.
    """
    gemm, copies = as_gemm([step])
    supported(not copies and sums.is_contiguous(), "an operand is converted first")
    if summed is not step["x"]:
        bare = step["bias"] is None and not (gemm.epilogue.tensors or gemm.adapters)
        supported(bare, "its epilogue's tensors would be transposed")
        gemm = replace(gemm, a=gemm.bs[0], bs=[gemm.a], ys=[gemm.ys[0].mT])
    return table.plan(replace(gemm, row_sums=sums), device)


def plan_quantising(step: Step, to: Quantising, device: Device) -> list[Launch]:
    """Plan a layer whose result is stored only in fp8, with a scale for each 128 of a row."""
    gemm, copies = as_gemm([step])
    values, scales = (viewed_as_matrix(x, "the result") for x in (to.values, to.scales))
    blocks = tuple(to.block) == ROW_BLOCK and values.shape[1] % ROW_BLOCK[1] == 0
    stored = values.dtype == FP8 and is_vectorised(values, VECTOR_BYTES) and to.given_scale is None
    plain = with_epilogue_inlined(gemm).epilogue.is_empty and step.result.dtype == gemm.a.dtype
    supported(
        blocks and stored and plain and not to.shares_scale,
        "the blocks are not those of the product's tiles",
    )
    gemm = replace(gemm, quantising=replace(to, values=values, scales=scales))
    return [*copies, *table.plan(gemm, device)]


def plan_by_head(
    steps: Sequence[Step],
    segments: Sequence[HeadSegment],
    device: Device,
    prologue: NormRows | None = None,
) -> list[Launch]:
    """Plan layers with one input as one GEMM, with the stages of `segments` in its epilogue."""
    whole = [step for step in steps if all(x.linear is not step for x in segments)]
    segments = list(map(_with_a_layer_of_its_own, segments))
    layers = [*(segment.linear for segment in segments), *whole]
    supported(len(layers) <= MOST_PARTS, "the layers have too many parts")
    gemm, copies = as_gemm(layers, device)
    rotated = [segment for segment in segments if segment.stages.keys() - {ops.cache_write}]
    rotation = RopeEpilogue.of(layers, rotated) if rotated else None
    slots = CacheSlots.of(layers, segments)
    return _plan_after(replace(gemm, rotation=rotation, slots=slots), copies, prologue, device)


def _with_a_layer_of_its_own(segment: HeadSegment) -> HeadSegment:
    """Give the segment a layer of only its rows of the weight, which stores where it does."""
    step, source = segment.linear, segment.source
    start, count = int(source.storage_offset()), source.shape[2] * source.shape[3]
    is_whole = count == step.result.shape[-1]
    supported(
        source[0, 0].is_contiguous() and (is_whole or step.op is ops.linear),
        "its heads are scattered, or share scales",
    )
    arguments = step.arguments if is_whole else with_outputs(step, slice(start, start + count))
    shape = *step.result.shape[:-1], count
    if ops.cache_write in segment.stages:  # What goes to a cache is never stored as a matrix.
        result = step.result.new_empty(shape)
    else:
        result = viewed(segment.y, shape, "the heads are stored in another order")
    return replace(segment, linear=Step(step.op, arguments, result))


def plan_accumulation(step: Step, device: Device) -> list[Launch]:
    y = step["y"]
    arguments = ops.linear.bind(step["x"], step["weight"], step["bias"], residual=y)
    return table.plan(Step(ops.linear, arguments, y), device) if y.numel() else []


def _tiled_cost(step: Step, device: Device) -> float:
    gemm, copies = _as_lone_gemm(step, device)
    costs, cost = device.architecture.costs, table.cost(gemm, device)
    if cost == costs.mma_gemm and (gemm.narrow or vendor.can_multiply(step)):
        cost = costs.contested_gemm
    # Inductor fuses such a copy with whatever makes the operand, unless it widens a weight.
    mixed = layer_of(step).weights[0].data.dtype != rounding_of(step)
    return cost + (costs.one_pass if copies and not mixed else 0)


def _plain_cost(step: Step, device: Device) -> float:
    """The vendor's cost for a layer that one call of its library does whole."""
    supported(not step["activation"] and step.epilogue.is_empty, "the layer is not plain")
    return vendor.cost_if_large(step.result.numel() * step["x"].shape[-1], device)


GEMV = Kernel(
    gemv_layer.plan_layer, gemv_layer.cost, anchors=True, takes_epilogue=True, stores_anywhere=True
)
TILED = Kernel(_plan_alone, _tiled_cost, anchors=True, takes_epilogue=True, stores_anywhere=True)
_SLOWER = "the vendor's product is faster for these sizes, strides and dtypes"
enter([ops.linear, ops.gated_linear, ops.scaled_linear], GEMV, TILED, Stock(_SLOWER, vendor.cost))
enter([ops.linear], Stock(vendor.LARGE_AND_PLAIN, _plain_cost, on_untimed_gpus))
enter([ops.accumulate_linear], Kernel(plan_accumulation, anchors=True))
