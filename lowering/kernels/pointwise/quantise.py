"""Plans for portable/quantise_rows.cu and quantise_tiles.cu."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.codegen.source import Constant
from fusedk.lowering.expression.ir import IDENTITY
from fusedk.lowering.kernels.epilogue import activation_of
from fusedk.lowering.kernels.epilogue_params import activation_constants
from fusedk.lowering.kernels.layouts import as_rows, is_vectorised, power_of_two_above
from fusedk.lowering.kernels.pointwise.expressions import plan_reduce
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.table import Kernel, enter
from fusedk.lowering.ops.blocks import FP4
from fusedk.lowering.ops.quantisation import LEAST_AMAX, ROW_BLOCK
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.shapes import ceil_div

QUANTISERS = (ops.quantise, ops.quantise_rows)
NO_SCALING = {"least_peak": 0.0, "given": None, "rounding": 0}
_ROUNDINGS = (torch.float32, torch.bfloat16, torch.float16)
_VECTOR = 8
_TILE = 128
_THREADS = 256
_MOST_THREADS = 1024
_MOST_ITEMS = 4  # The vectors that one thread holds.


@dataclass(frozen=True)
class Quantising:
    """Where a matrix's numbers and scales go, and how the scales are found."""

    values: Tensor
    scales: Tensor
    block: Sequence[int]
    power_of_two: bool = False
    least_peak: float = LEAST_AMAX
    given_scale: Tensor | None = None
    rounding: torch.dtype = torch.float32  # Of its scales.
    shares_scale: bool = False  # Among all rows.
    stores_values: bool = True

    @staticmethod
    def of(step: Step) -> "Quantising":
        values, scales = step.results
        if step.op is ops.quantise:
            return Quantising(values, scales, step["block"] or ROW_BLOCK, step["power_of_two"])
        block = (1, step["width"] or values.shape[-1])
        rounding = step["x"].dtype if step["rounds_scale"] else torch.float32
        shares = step["shares_scale"] and scales.numel() > 1
        least = float(step["least_peak"])
        return Quantising(values, scales, block, False, least, step["scale"], rounding, shares)

    @property
    def constants(self) -> dict[str, Constant]:
        return {"FP4": self.values.dtype == FP4, "POWER_OF_TWO": self.power_of_two}

    @property
    def scaling(self) -> dict[str, Any]:
        rounding = _ROUNDINGS.index(self.rounding)
        return {"least_peak": self.least_peak, "given": self.given_scale, "rounding": rounding}

    @property
    def is_aligned(self) -> bool:
        return is_vectorised(self.values, _VECTOR // 2 if self.values.dtype == FP4 else _VECTOR)


def in_passes(
    plan: Callable[[Quantising], list[Launch]], to: Quantising, device: Device
) -> list[Launch]:
    """Plan one pass, or two where rows share a scale: the first then finds each row's own."""
    if not to.shares_scale:
        return plan(to)
    own, largest = to.scales.new_empty(to.scales.shape), to.scales.new_empty(())
    given = IDENTITY.serialised(), [own.flatten()], torch.float32, "amax", [0], False
    choosing = Step(ops.reduce_expression, ops.reduce_expression.bind(*given), largest)
    first = plan(replace(to, scales=own, stores_values=False)) + plan_reduce(choosing, device)
    return [*(replace(x, auxiliary=True) for x in first), *plan(replace(to, given_scale=largest))]


def plan_quantise(step: Step, device: Device) -> list[Launch]:
    gate = step.arguments.get("up"), step.arguments.get("activation")
    return in_passes(
        lambda to: plan_pass(step["x"], to, device, *gate), Quantising.of(step), device
    )


def plan_pass(
    x: Tensor, to: Quantising, device: Device, up: Tensor | None = None, activation: Any = None
) -> list[Launch]:
    """Plan one pass that quantises `x`, or `activation(x) * up`, into tensors of any strides."""
    if not x.numel():
        return []
    if to.block[0] == 1:
        return [_plan_rows(x, up, activation, to, device)]
    return [_plan_tiles(x, to)]


def _plan_rows(
    x: Tensor, up: Tensor | None, activation: str | None, to: Quantising, device: Device
) -> Launch:
    width = x.shape[-1]
    block = min(to.block[1], width)
    supported(block == width or block % _VECTOR == 0, f"a block is no multiple of {_VECTOR} wide")
    values = to.values if to.stores_values else None
    rank, rows = as_rows(x=x, up=up, values=values, scales=to.scales)
    blocks, vectors = ceil_div(width, block), ceil_div(block, _VECTOR)
    teams = rows["shape"]["rows"] * blocks
    # With little work only latency counts. Otherwise a thread keeps several loads in flight, as
    # long as its team still stores 64 bytes at a time.
    busy = teams * vectors >= _MOST_THREADS * device.multiprocessors
    wanted = min(ceil_div(vectors, 8), _MOST_ITEMS) if busy else 1
    team = min(power_of_two_above(ceil_div(vectors, wanted)), _MOST_THREADS)
    items, most = ceil_div(vectors, team), _VECTOR * _MOST_ITEMS * _MOST_THREADS
    supported(items <= _MOST_ITEMS, f"a block is over {most} wide")
    threads = team if team > 32 else _THREADS
    vectorised = all(is_vectorised(y, _VECTOR) for y in (x, up) if y is not None)
    constants: dict[str, Constant] = to.constants | {
        "Out": x.dtype,
        "GATED": up is not None,
        **activation_constants(activation_of(activation, x.dtype)),
        "ALIGNED": vectorised and to.is_aligned,
        "RANK": rank,
        "BLOCK": block,
        "BLOCKS": blocks,
        "ITEMS": items,
        "TEAM": team,
        "THREADS": threads,
    }
    params = rows | {"width": width, "scaling": to.scaling}
    grid = ceil_div(teams, threads // team)
    return Launch("portable/quantise_rows", constants, params, grid, threads, auxiliary=True)


def _plan_tiles(x: Tensor, to: Quantising) -> Launch:
    known = tuple(to.block) in ((_TILE, _TILE), (_TILE, 1))
    supported(known, f"a block of several rows is not {_TILE} by {_TILE} or {_TILE} by 1")
    matrices = {"x": x, "values": to.values, "scales": to.scales}
    rank, params = as_rows(**{name: y.select(-2, 0) for name, y in matrices.items()})
    params |= {f"{name}_stride": y.stride(-2) for name, y in matrices.items()}
    height, width = x.shape[-2:]
    params |= {"height": height, "width": width, "scaling": to.scaling}
    transposed = x.stride(-2) == 1 != x.stride(-1)
    vectorised = is_vectorised(x.mT if transposed else x, _VECTOR)
    constants: dict[str, Constant] = to.constants | {
        "In": x.dtype,
        "BY_COLUMN": to.block[1] == 1,
        "TRANSPOSED": transposed,
        "ALIGNED": vectorised and to.is_aligned,
        "RANK": rank,
    }
    tiles = params["shape"]["rows"] * ceil_div(height, _TILE) * ceil_div(width, _TILE)
    return Launch("portable/quantise_tiles", constants, params, tiles, _THREADS, auxiliary=True)


enter(QUANTISERS, Kernel(plan_quantise))
