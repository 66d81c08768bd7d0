"""Plans for the ops that run on portable/rotary.cu."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.codegen.source import Constant
from fusedk.lowering.kernels.cache_layouts import Slots, check_writes_are_apart
from fusedk.lowering.kernels.layouts import viewed_alike
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.rotary.launch import RopeSegment, plan_segments
from fusedk.lowering.kernels.table import Kernel, enter
from fusedk.lowering.ops.rotary_options import PAIRINGS, RotaryOptions
from fusedk.lowering.ops.rotation import HEADS
from fusedk.lowering.runtime.platform import Device, Unsupported


def rotated_width(rotary: Step) -> int:
    return int(rotary["width"] or rotary["x"].shape[-1])


def rotation_constants(rotary: Step) -> dict[str, Constant]:
    """The constants of RoPE in a GEMM's epilogue."""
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
    """The cosines and sines of a plain rotation, with a row for each row of `x`."""
    shape = (*rotary["x"].shape[:-1], -1)
    return rotary["cos"].expand(shape), rotary["sin"].expand(shape)


@dataclass(frozen=True)
class RopeSteps:
    """A rotary step, with the norm that feeds it and the cache write that it feeds; or a write."""

    rotary: Step | None
    norm: Step | None = None
    write: Step | None = None

    @property
    def steps(self) -> list[Step]:
        return [step for step in (self.norm, self.rotary, self.write) if step]

    @property
    def source(self) -> Tensor:
        x: Tensor = self.steps[0]["x" if self.rotary else "values"]
        return x

    def segment(self) -> RopeSegment:
        x, y, rope = self.source, self.source, None
        if self.rotary:
            x, y, rope = (
                self.rotary["x"],
                self.rotary.result,
                RotaryOptions.of(self.rotary.arguments),
            )
            supported(not rope.is_image, "an image takes a launch of its own")
        if self.norm:
            x = viewed_alike(self.norm["x"], self.norm.result, x)
        if self.write:
            return RopeSegment(x, None, rope, self.norm, Slots.of_write(self.write, y))
        return RopeSegment(x, y, rope, self.norm)


def plan_rotations(rotations: Sequence[RopeSteps], device: Device) -> Launch:
    check_writes_are_apart([rotation.write for rotation in rotations])
    return plan_segments([rotation.segment() for rotation in rotations], device)


def plan_rotary(step: Step, device: Device) -> list[Launch]:
    """Plan RoPE on one tensor or two, in place or not."""
    rope = RotaryOptions.of(step.arguments)
    heads = [x for name, x in step.operands.items() if name in HEADS]
    pairs = zip(heads, step.results or heads, strict=True)
    segments = [segment for x, y in pairs if x.numel() for segment in _segments(rope, x, y)]
    if len(segments) > 1:
        try:
            return [plan_segments(segments, device)]
        except Unsupported:
            pass  # Their dtypes or widths differ.
    return [plan_segments([segment], device) for segment in segments]


def _segments(rope: RotaryOptions, x: Tensor, y: Tensor) -> list[RopeSegment]:
    if rope.is_image:
        (down, across), grids = rope.image_halves(), (rope.as_image(x), rope.as_image(y))
        if all(
            a.dtype == b.dtype
            for a, b in zip(down.tables.values(), across.tables.values(), strict=True)
        ):
            return [RopeSegment(*grids, down, across=across)]
        halves = zip(*(grid.chunk(2, -1) for grid in grids), (down, across), strict=True)
        return [RopeSegment(*half) for half in halves]
    if y is x:  # The other channels are where they belong.
        width = rope.rotated(x)
        x = y = x[..., -width:] if rope.last else x[..., :width]
    return [RopeSegment(x, y, rope)]


enter([ops.rotary], Kernel(plan_rotary, stores_anywhere=True))
enter([ops.rotary_in_place, ops.rotary_pair], Kernel(plan_rotary, anchors=True))
