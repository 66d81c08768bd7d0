"""The launch of portable/rotary.cu, from a description of each tensor that it passes over."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.codegen.source import Constant
from fusedk.lowering.kernels.cache_layouts import NO_STRIDES, Slots
from fusedk.lowering.kernels.layouts import as_rows, bit_mask, power_of_two_above, widest_vector
from fusedk.lowering.kernels.norm.affine import affine_params, affine_tensors, affine_type
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.ops.rotary_options import PAIRINGS, RotaryOptions, per_row
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.shapes import ceil_div

_THREADS = 128
_MOST_REPEATS = 4
_THREADS_TO_FILL = 1024  # A thread has only one row until each multiprocessor has so many.
_REPEATED = ("x", "y", "first_slot", "copy")
_DEFAULTS: dict[str, Constant] = {
    **dict.fromkeys(("Cosine", "Sine", "Normalised", "Cached"), torch.float32),
    **dict.fromkeys(("Position", "Slot"), torch.int64),
    **dict.fromkeys(("ADJACENT_IN", "ADJACENT_OUT", "ADJACENT_TABLES", "FULL_TABLES"), False),
    **dict.fromkeys(("LAST", "BACKWARD", "ANGLES", "OFFSETS", "PACKED", "INTERLEAVED"), False),
    **dict.fromkeys(("SKIPS_POSITIONS", "SKIPS_SLOTS", "SHUFFLED"), False),
    "ROTATED": 0,
    "AXES": 0,
    "PAGE": 1,
    "PARTS": 1,
    "HeadAffine": affine_type(None),
}


@dataclass(frozen=True)
class Sections:
    """The pairs that each of M-RoPE's axes rotates. `positions` is [token, 1, axis]."""

    positions: Tensor
    sizes: Sequence[int]
    interleaved: bool

    @property
    def limits(self) -> list[int]:
        if self.interleaved:
            return [len(self.sizes) * size for size in self.sizes]
        return list(accumulate(self.sizes[:-1], initial=0))


@dataclass(frozen=True)
class RopeSegment:
    """Rows that are normalised, rotated and stored in `y` or in `slots`."""

    x: Tensor
    y: Tensor | None
    rope: RotaryOptions | None
    norm: Step | None = None
    slots: Slots | None = None
    sections: Sections | None = None
    # Values take no RoPE, but are skipped with the keys whose position is missing.
    takes_rope: bool = True
    # In an image, `rope` rotates the first half of the channels, and this the second.
    across: RotaryOptions | None = None

    @property
    def parts(self) -> int:
        return 2 if self.across else 1

    @property
    def part(self) -> Tensor:
        return self.x[..., : self.x.shape[-1] // self.parts]

    @property
    def tables(self) -> list[Tensor]:
        return list(self.rope.tables.values()) if self.rope else []

    @property
    def column_tables(self) -> dict[str, Tensor | None]:
        across = self.across or RotaryOptions()
        return {"column_cos": across.cos, "column_sin": across.sin}

    def rows(self) -> dict[str, Tensor | None]:
        """Every tensor that the kernel indexes by row, broadcast to the leading axes of `x`."""
        rows: dict[str, Tensor | None] = {"x": self.x, "y": self.y, **self.column_tables}
        rows |= dict.fromkeys(("cos", "sin", "positions", "offsets", "slots", "first_slot", "copy"))
        if rope := self.rope:
            tables = [table[0] if rope.looks_up else table for table in self.tables]
            rows |= {"cos": tables[0], "sin": tables[-1]}
            tokens = None if rope.boundaries is None else self.x.new_empty(len(self.x))
            indices = {"positions": rope.positions if tokens is None else tokens}
            for name, index in (indices | {"offsets": rope.offsets}).items():
                rows[name] = None if index is None else per_row(index, self.x)[..., None]
        if self.sections:
            rows["positions"] = self.sections.positions
        if slots := self.slots:
            rows |= {"slots": slots.positions, "first_slot": slots.first, "copy": slots.copy}
        shape = (*self.x.shape[:-1], -1)
        return {name: None if x is None else x.expand(shape) for name, x in rows.items()}

    def constants(self) -> dict[str, Constant]:
        constants: dict[str, Constant] = {"In": self.x.dtype, "WIDTH": self.part.shape[-1]}
        if self.norm:
            constants["HeadAffine"] = affine_type(self.norm)
        if self.y is not None:
            constants["Out"] = self.y.dtype
        if self.slots:
            constants |= self.slots.constants
        if not (rope := self.rope):
            return constants
        if (index := rope.boundaries if rope.positions is None else rope.positions) is not None:
            constants["Position"] = index.dtype
        return constants | {
            "Cosine": self.tables[0].dtype,
            "Sine": self.tables[-1].dtype,
            "PARTS": self.parts,
            "ROTATED": rope.rotated(self.part),
            **dict(zip(("ADJACENT_IN", "ADJACENT_OUT"), rope.adjacent, strict=True)),
            "ADJACENT_TABLES": PAIRINGS[rope.pairing][0],
            "FULL_TABLES": self.tables[0].shape[-1] == rope.rotated(self.part),
            "LAST": rope.last,
            "BACKWARD": rope.backward,
            "ANGLES": rope.angles is not None,
            "AXES": len(self.sections.sizes) if self.sections else int(rope.looks_up),
            "INTERLEAVED": bool(self.sections and self.sections.interleaved),
            "OFFSETS": rope.offsets is not None,
            "PACKED": rope.boundaries is not None,
            "SKIPS_POSITIONS": rope.looks_up and rope.out_of_range == "skip",
        }


def plan_segments(
    segments: Sequence[RopeSegment], device: Device, rounds_norm: bool = False
) -> Launch:
    constants: dict[str, Constant] = {"Normalised": segments[0].x.dtype} if rounds_norm else {}
    for segment in segments:
        own = segment.constants()
        supported(all(constants.setdefault(n, c) == c for n, c in own.items()), "the rows differ")
    width = segments[0].part.shape[-1]
    pairs = next((s.rope.rotated(s.part) // 2 for s in segments if s.rope), 0)
    moved = [x for s in segments for x in (s.x, s.y, *s.tables, *affine_tensors(s.norm))]
    moved += [x for s in segments for x in s.column_tables.values()]
    moved += [x for s in segments if s.slots for x in s.slots.moved]
    vector = widest_vector(moved, divides=pairs)
    team = ceil_div(width, 2 * vector)
    if any(segment.norm for segment in segments):
        team = power_of_two_above(team)
        supported(team <= 32, "a normalised head does not fit one warp")

    tensors = [segment.rows() for segment in segments]
    row_threads = team * segments[0].parts
    repeats = _repeats(segments, tensors, row_threads, device)
    firsts = [_first_of_repeats(rows, repeats) for rows in tensors]
    if constants.get("SHUFFLED"):
        firsts = [(_tokens_innermost(rows), strides) for rows, strides in firsts]
    rank = max(as_rows(**rows)[0] for rows, _ in firsts)
    blocks, params = 0, []
    for segment, (rows, strides) in zip(segments, firsts, strict=True):
        layout = as_rows(rank, **rows)[1]
        layout |= {name: {"first": layout[name], "stride": strides[name]} for name in _REPEATED}
        params.append(_params(segment, layout) | {"first_block": blocks})
        blocks += ceil_div(layout["shape"]["rows"] * row_threads, _THREADS)
    constants |= {
        "SEGMENTS": len(segments),
        "NORMALISED": bit_mask([s.norm for s in segments]),
        "ROPE": bit_mask([s.rope and s.takes_rope for s in segments]),
        "CACHED": bit_mask([s.slots for s in segments]),
        "RANK": rank,
        "VECTOR": vector,
        "TEAM": team,
        "REPEATS": repeats,
        "THREADS": _THREADS,
    }
    return Launch("portable/rotary", _DEFAULTS | constants, {"segments": params}, blocks, _THREADS)


def _shared_axis(rows: dict[str, Tensor | None]) -> tuple[int, int]:
    """The innermost axis along which rows have the same angles and slot, and its size."""
    x = next(x for x in rows.values() if x is not None)
    alike = [t for name, t in rows.items() if t is not None and name not in _REPEATED]
    axes = [a for a in range(x.ndim - 1) if x.shape[a] > 1 and not any(t.stride(a) for t in alike)]
    axis = min(axes, key=x.stride, default=0)
    return axis, x.shape[axis] if axes else 1


def _repeats(
    segments: Sequence[RopeSegment],
    tensors: Sequence[dict[str, Tensor | None]],
    row_threads: int,
    device: Device,
) -> int:
    threads = row_threads * sum(segment.x.shape[:-1].numel() for segment in segments)
    repeats = math.gcd(_MOST_REPEATS, *(_shared_axis(rows)[1] for rows in tensors))
    while repeats > 1 and threads < repeats * _THREADS_TO_FILL * device.multiprocessors:
        repeats //= 2
    return repeats


def _first_of_repeats(
    rows: dict[str, Tensor | None], repeats: int
) -> tuple[dict[str, Tensor | None], dict[str, int]]:
    """Each thread's first row, and the strides to its next."""
    if repeats == 1:
        return rows, dict.fromkeys(rows, 0)
    axis, size = _shared_axis(rows)
    count = size // repeats
    first = {name: None if x is None else x.narrow(axis, 0, count) for name, x in rows.items()}
    return first, {name: 0 if x is None else count * x.stride(axis) for name, x in rows.items()}


def _tokens_innermost(rows: dict[str, Tensor | None]) -> dict[str, Tensor | None]:
    """Number the rows by token first, since a shuffled cache has a page's slots side by side."""
    if (slots := rows["slots"]) is None:
        return rows
    tokens, heads, _ = slots.shape
    return {"order": slots.new_empty(heads, tokens, 1).transpose(0, 1), **rows}


def _params(segment: RopeSegment, layout: dict[str, Any]) -> dict[str, Any]:
    rope, slots = segment.rope or RotaryOptions(), segment.slots
    boundaries, tables = rope.boundaries, segment.tables
    return {
        **{name: layout[name] for name in ("shape", "x", "y")},
        "in_place": segment.y is segment.x,
        "affine": affine_params(segment.norm),
        "tables": {
            **{name: layout[name] for name in ("cos", "sin", "column_cos", "column_sin")},
            "rows": len(tables[0]) if rope.looks_up else 0,
            "cos_stride": tables[0].stride(0) if rope.looks_up else 0,
            "sin_stride": tables[-1].stride(0) if rope.looks_up else 0,
            "wrap": rope.out_of_range == "wrap",
            "positions": layout["positions"] | ({} if boundaries is None else {"data": None}),
            "offsets": layout["offsets"],
            "boundaries": {
                "data": boundaries,
                "step": 0 if boundaries is None else boundaries.stride(0),
            },
            "sequences": 0 if boundaries is None else len(boundaries) - 1,
            "limits": segment.sections.limits if segment.sections else [0],
        },
        "cache": {
            "positions": layout["slots"],
            "slots": slots.count if slots else 0,
            "wrap": bool(slots and slots.wrap),
            "first_slot": layout["first_slot"],
            "strides": slots.strides if slots else NO_STRIDES,
            "scale": slots.scale if slots else None,
            "copy": layout["copy"],
        },
    }
