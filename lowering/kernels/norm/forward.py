"""Plans for portable/norm_rows.cu and norm_gradients.cu."""

from dataclasses import dataclass
from typing import Any

import torch

from fusedk.lowering import ops
from fusedk.lowering.codegen.source import Enumerator, Template
from fusedk.lowering.configs.choice import Choice, Rules, powers_of_two
from fusedk.lowering.kernels.layouts import as_rows, ceil_div, power_of_two_above, widest_vector
from fusedk.lowering.kernels.pointwise.partials import plan_sum_of_partials
from fusedk.lowering.kernels.pointwise.quantise import Quantising
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.spans import count_to_choose_for
from fusedk.lowering.kernels.table import Kernel, enter
from fusedk.lowering.ops.blocks import FP8
from fusedk.lowering.runtime.platform import Device

_MOST_THREADS = 1024
_MOST_VALUES = 32  # That one thread holds.


@dataclass(frozen=True)
class Team:
    threads: int  # That share a row.


def norm_kind(norm: Step | None) -> Enumerator:
    return Enumerator(
        "Norm", "none" if norm is None else "rms" if norm.op is ops.rms_norm else "layer"
    )


def affine_tensors(norm: Step | None) -> list[torch.Tensor]:
    return (
        []
        if norm is None
        else [x for name, x in norm.operands.items() if name in ("weight", "bias")]
    )


def affine_type(norm: Step | None) -> Template:
    """The `Affine` of portable/common.h that serves this norm."""
    tensors = affine_tensors(norm)
    supported(len({x.dtype for x in tensors}) < 2, "the weight and the bias have different dtypes")
    supported(all(x.is_contiguous() for x in tensors), "the weight or the bias is strided")
    given = {} if norm is None else norm.arguments
    dtypes = (
        tensors[0].dtype if tensors else torch.float32,
        given.get("rounding") or torch.float32,
    )
    return Template(
        "Affine", (*dtypes, *(given.get(name) is not None for name in ("weight", "bias")))
    )


def affine_params(norm: Step | None) -> dict[str, Any]:
    given = {} if norm is None else norm.arguments
    return {
        "weight": given.get("weight"),
        "bias": given.get("bias"),
        "eps": float(given.get("eps", 0)),
        "offset": float(given.get("weight_offset", 0)),
    }


def plan_norm(step: Step, device: Device) -> list[Launch]:
    return [plan_rows(None, None, step, True, device)]


def plan_rows(
    first: Step | None,
    add: Step | None,
    norm: Step | None,
    stores_sum: bool,
    device: Device,
    quantising: Quantising | None = None,
    stores_norm: bool = True,
) -> Launch:
    """`norm(first(x) + addend)`, and that quantised. Each step has the whole of the one before."""
    source = first or add or norm
    assert source is not None
    x, addend = source["x"], None
    if add:
        addend = add["x"] if first and add["y"] is first.result else add["y"]
    total, y = add.result if add and stores_sum else None, norm.result if norm else None
    width = x.shape[-1]
    vector = widest_vector([x, addend, total, y, *affine_tensors(first), *affine_tensors(norm)])
    values, scales = (
        (to.view(*x.shape[:-1], -1) for to in (quantising.values, quantising.scales))
        if quantising
        else (None, None)
    )
    stored = {"sum": total, "y": y if stores_norm else None, "values": values, "scales": scales}
    rank, rows = as_rows(x=x, addend=addend, **stored)
    count = rows["shape"]["rows"]
    kind = {"reads": x.dtype, "vector": vector, "adds": add is not None}
    kind |= {"norms": bool(first) + bool(norm), "quantises": quantising and quantising.block}
    default = choose_team(width // vector, count_to_choose_for(count, device), device)
    choice = _team_choice(kind, count, width, default, _MOST_THREADS, device)
    team = choice.config.threads
    items = ceil_div(width, vector * team)
    supported(items * vector <= _MOST_VALUES, f"rows are over {_MOST_VALUES * _MOST_THREADS} wide")
    threads = team if team > 32 else 128
    constants = {
        "In": x.dtype,
        "Out": (x if y is None else y).dtype,
        "FIRST_NORM": norm_kind(first),
        "FirstAffine": affine_type(first),
        "ADDS": add is not None,
        "NORM": norm_kind(norm),
        "NormAffine": affine_type(norm),
        "RANK": rank,
        "VECTOR": vector,
        "ITEMS": items,
        "TEAM": team,
        "THREADS": threads,
        "QUANTISED_BLOCK": _quantised_block(quantising, vector, team, items) if quantising else 0,
        "FP4": False,
        "POWER_OF_TWO": quantising is not None and quantising.power_of_two,
    }
    params = rows | {"width": width, "first_affine": affine_params(first)}
    params["affine"] = affine_params(norm)
    params["scaling"] = quantising.scaling if quantising else {"least_peak": 0.0, "given": None}
    blocks = ceil_div(count, threads // team)
    return Launch("portable/norm_rows", constants, params, blocks, threads, choice=choice)


def _quantised_block(to: Quantising, vector: int, team: int, items: int) -> int:
    rows, width = to.block
    supported(rows == 1 and to.values.dtype == FP8, "it is not fp8 in blocks of one row")
    supported(vector >= 4 and to.is_aligned, "the rows are not aligned")
    if width >= to.values.shape[-1]:
        return vector * team * items
    supported(width % vector == 0 and min(team, 32) % (width // vector) == 0, "blocks span warps")
    return width


def choose_team(vectors: int, rows: int, device: Device) -> int:
    """With few rows only latency counts; with many, a thread needs several loads in flight."""
    items = 1 if rows < 2 * device.multiprocessors else 4
    return min(power_of_two_above(ceil_div(vectors, items)), _MOST_THREADS)


def _team_choice(
    kind: dict[str, Any], rows: int, width: int, default: int, most: int, device: Device
) -> Choice[Team]:
    def rules(team: Team) -> Rules:
        values = ceil_div(width, kind["vector"] * team.threads) * kind["vector"]
        yield values <= _MOST_VALUES, f"a thread would hold over {_MOST_VALUES} values"

    return Choice(
        *("norm", kind, {"rows": rows, "width": width}, device, Team(default)),
        space={"threads": powers_of_two(min(default, 32), most)},
        rules=rules,
        is_sensible=lambda team: team.threads * kind["vector"] < 2 * width,
    )


def plan_norm_gradients(step: Step, device: Device) -> list[Launch]:
    x, incoming, (of_x, *sums) = step["x"], step["incoming"], step.results
    supported(x.numel(), "its tensors are empty")
    width, vector = x.shape[-1], widest_vector([x, incoming, of_x, *affine_tensors(step)])
    most, kind = _MOST_THREADS // 2, {"gradients": True, "reads": x.dtype, "vector": vector}
    default = min(power_of_two_above(ceil_div(width, 2 * vector)), most)
    choice = _team_choice(kind, x.numel() // width, width, default, most, device)
    team = choice.config.threads
    items, threads = ceil_div(width, vector * team), team if team > 32 else 128
    supported(items * vector <= _MOST_VALUES, "the rows are too wide for their gradient")
    rank, params = as_rows(x=x, incoming=incoming, of_x=of_x)
    resident = device.multiprocessors * (most // threads)
    blocks = min(ceil_div(params["shape"]["rows"], threads // team), resident)
    pieces = [total.new_empty(blocks * threads // team, width) for total in sums]
    constants = {
        "T": x.dtype,
        "Incoming": incoming.dtype,
        "CENTRED": step["centred"],
        "NormAffine": affine_type(step),
        "RANK": rank,
        "VECTOR": vector,
        "ITEMS": items,
        "TEAM": team,
        "THREADS": threads,
    }
    params |= {"of_weight": pieces[0], "of_bias": pieces[1], "width": width}
    params["affine"] = affine_params(step)
    first = Launch("portable/norm_gradients", constants, params, blocks, threads, choice=choice)
    return [first, plan_sum_of_partials(pieces, sums, 1, len(pieces[0]))]


enter([ops.rms_norm, ops.layer_norm], Kernel(plan_norm))
enter([ops.norm_gradients], Kernel(plan_norm_gradients))
