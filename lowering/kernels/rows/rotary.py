"""Plans for portable/rotary.cu."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fusedk.lowering.codegen.source import Constant
from fusedk.lowering.kernels.layouts import (
    as_rows,
    ceil_div,
    power_of_two_above,
    viewed_alike,
    widest_vector,
)
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.rows.copies import slot_params, slot_targets
from fusedk.lowering.kernels.rows.norm import affine_params, affine_tensors, affine_type
from fusedk.lowering.ops.rotation import PAIRINGS
from fusedk.lowering.runtime.platform import Device

_THREADS = 128


def rotated_width(rotary: Step) -> int:
    return int(rotary["width"] or rotary["x"].shape[-1])


def rotation_constants(rotary: Step) -> dict[str, Constant]:
    supported(rotary["cos"].dtype == rotary["sin"].dtype, "the two tables have different dtypes")
    adjacent_in, adjacent_out = PAIRINGS[rotary["pairing"]]
    return {
        "Table": rotary["cos"].dtype,
        "ROTATED": rotated_width(rotary),
        "ADJACENT_IN": adjacent_in,
        "ADJACENT_OUT": adjacent_out,
        "FULL_TABLES": rotary["cos"].shape[-1] == rotated_width(rotary),
    }


def broadcast_tables(rotary: Step) -> tuple[Tensor, Tensor]:
    """The cosines and sines, with a row for each row of `x`."""
    shape = (*rotary["x"].shape[:-1], -1)
    return rotary["cos"].expand(shape), rotary["sin"].expand(shape)


@dataclass(frozen=True)
class Rotation:
    """A rotary step, with the norm that feeds it and the cache write that it feeds."""

    rotary: Step
    norm: Step | None = None
    write: Step | None = None

    @property
    def steps(self) -> list[Step]:
        return [step for step in (self.norm, self.rotary, self.write) if step]

    def rows(self) -> dict[str, Tensor | None]:
        x, y, positions = self.rotary["x"], self.rotary.result, None
        if self.norm:
            x = viewed_alike(self.norm["x"], self.norm.result, x)
        if self.write:
            values = self.write["values"]
            y, positions = (viewed_alike(t, values, y) for t in slot_targets(self.write))
            supported(not positions.stride(-1), "the slots lie along the channels")
        cos, sin = broadcast_tables(self.rotary)
        return {"x": x, "cos": cos, "sin": sin, "positions": positions, "y": y}


def plan_rotary(step: Step, device: Device) -> list[Launch]:
    return [plan_rotations([Rotation(step)])]


def _constants(rotation: Rotation) -> dict[str, Constant]:
    return rotation_constants(rotation.rotary) | {
        "In": rotation.steps[0]["x"].dtype,
        "Out": rotation.rotary.result.dtype,
        "HEAD_NORM": rotation.norm is not None,
        "HeadAffine": affine_type(rotation.norm),
        "WIDTH": rotation.rotary["x"].shape[-1],
    }


def plan_rotations(rotations: Sequence[Rotation]) -> Launch:
    first, constants = rotations[0], _constants(rotations[0])
    supported(all(_constants(r) == constants for r in rotations), "the rotations differ")
    writes = [r.write for r in rotations if r.write]
    supported(len(writes) < 2, "two writes may overlap")
    tensors = [rotation.rows() for rotation in rotations]
    moved = [x for rows in tensors for name, x in rows.items() if name != "positions"]
    moved += [x for rotation in rotations for x in affine_tensors(rotation.norm)]
    width, pairs = first.rotary["x"].shape[-1], rotated_width(first.rotary) // 2
    vector = widest_vector([*moved, *(write["cache"] for write in writes)], divides=pairs)
    team = (width - pairs) // vector
    if first.norm:
        team = power_of_two_above(team)
        supported(team <= 32, "a normalised head does not fit one warp")

    rank = max(as_rows(**rows)[0] for rows in tensors)
    blocks, segments = 0, []
    for rotation, rows in zip(rotations, tensors, strict=True):
        params = as_rows(rank, **rows)[1] | slot_params(rotation.write)
        segments.append(params | {"affine": affine_params(rotation.norm), "first_block": blocks})
        blocks += ceil_div(params["shape"]["rows"] * team, _THREADS)
    constants |= {
        "Position": writes[0]["positions"].dtype if writes else torch.int64,
        "SEGMENTS": len(segments),
        "RANK": rank,
        "VECTOR": vector,
        "TEAM": team,
        "THREADS": _THREADS,
    }
    return Launch("portable/rotary", constants, {"segments": segments}, blocks, _THREADS)
