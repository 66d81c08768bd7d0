"""Plans for portable/norm_rows.cu."""

from functools import partial

from fusedk.lowering import ops
from fusedk.lowering.kernels.layouts import is_coalesced
from fusedk.lowering.kernels.norm.rows import NormRows
from fusedk.lowering.kernels.norm.teams import MOST_THREADS, MOST_VALUES, choose_team, team_choice
from fusedk.lowering.kernels.pointwise.quantise import NO_SCALING, Quantising, in_passes
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.spans import count_to_choose_for
from fusedk.lowering.kernels.table import Kernel, Stock, enter, on_gpus
from fusedk.lowering.ops.blocks import FP8
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.shapes import ceil_div


def plan_norm(
    norm: Step,
    device: Device,
    first: Step | None = None,
    stores_first: bool = False,
    quantising: Quantising | None = None,
    stores_norm: bool = True,
) -> list[Launch]:
    """Plan a norm, with any `first` step that gives its rows and any quantising after it."""
    plan = partial(_plan_pass, NormRows(norm, first, stores_first), device, stores_norm)
    return in_passes(plan, quantising, device) if quantising else plan(None)


def _plan_pass(
    rows: NormRows, device: Device, stores_norm: bool, quantising: Quantising | None
) -> list[Launch]:
    count, width, vector = rows.count, rows.width, rows.vector
    kind = rows.kind | {"quantises": quantising and quantising.block}
    default = choose_team(width // vector, count_to_choose_for(count, device), device)
    choice = team_choice(kind, count, width, default, MOST_THREADS, device)
    team = choice.config.threads
    items = rows.items(team)
    supported(items * vector <= MOST_VALUES, f"rows are over {MOST_VALUES * MOST_THREADS} wide")
    values, scales = (
        (to.view(*rows.x.shape[:-1], -1) for to in (quantising.values, quantising.scales))
        if quantising
        else (None, None)
    )
    values = values if quantising and quantising.stores_values else None
    constants, of_norm, quantised = rows.described(team, stores_norm, values=values, scales=scales)
    threads = team if team > 32 else 128
    constants |= {
        "THREADS": threads,
        "QUANTISED_BLOCK": _quantised_block(quantising, vector, team, items) if quantising else 0,
        "FP4": False,
        "POWER_OF_TWO": quantising is not None and quantising.power_of_two,
    }
    scaling = quantising.scaling if quantising else NO_SCALING
    params = {"norm": of_norm, **quantised, "scaling": scaling}
    blocks = ceil_div(count, threads // team)
    return [Launch("portable/norm_rows", constants, params, blocks, threads, choice=choice)]


def _quantised_block(to: Quantising, vector: int, team: int, items: int) -> int:
    rows, width = to.block
    supported(rows == 1 and to.values.dtype == FP8, "it is not fp8 in blocks of one row")
    supported(vector >= 4 and to.is_aligned, "the rows are not aligned")
    if width >= to.values.shape[-1]:
        return vector * team * items
    supported(width % vector == 0 and min(team, 32) % (width // vector) == 0, "blocks span warps")
    return width


def _inductors_cost(norm: Step, device: Device) -> float:
    """Inductor reads transposed rows side by side, or has their maker store them as it likes."""
    supported(not is_coalesced(norm["x"]), "its rows are contiguous")
    return device.architecture.costs.best


enter(
    [ops.rms_norm, ops.layer_norm],
    Kernel(plan_norm, takes_epilogue=True, stores_anywhere=True),
    Stock("its rows are transposed, which Inductor reads faster", _inductors_cost, on_gpus),
)
