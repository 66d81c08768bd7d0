"""Plans for YaRN: its tables, and the rotations that read them."""

import math

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.codegen.source import Constant
from fusedk.lowering.kernels import table
from fusedk.lowering.kernels.copies import plan_copy
from fusedk.lowering.kernels.gemm import linear
from fusedk.lowering.kernels.gemm.gemv_heads import plan_heads
from fusedk.lowering.kernels.gemm.gemv_input import Input
from fusedk.lowering.kernels.gemm.head_segments import HeadSegment
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.rotary.plans import RopeSteps, broadcast_tables, plan_rotations
from fusedk.lowering.kernels.table import Kernel, enter
from fusedk.lowering.library.rotary.yarn import (
    PARAMETERS,
    frequencies,
    fused_qkv,
    rotated_heads,
    yarn_rotate,
)
from fusedk.lowering.runtime.platform import Device, Unsupported
from fusedk.lowering.shapes import ceil_div

_WIDEST = 512  # A pair's speed takes 8 of the 4,096 bytes of parameters.
_THREADS = 128


def _tables(step: Step, x: Tensor, width: int) -> tuple[Launch, Tensor]:
    """Return the launch that computes the cosines and sines, and those, each [token, 1, pair]."""
    supported(width <= _WIDEST, f"heads are over {_WIDEST} wide")
    tables = x.new_empty(2, len(x), 1, width // 2, dtype=torch.float32)
    turns = (f / math.tau for f in frequencies(width, *(step[name] for name in PARAMETERS)))
    params = {
        "speeds": [(round(turn * 2**64) + 2**63) % 2**64 - 2**63 for turn in turns],
        "first_position": step["token_offset"],
        "tokens": len(x),
        "multiplier": float(step["yarn_multiplier"]),
        "cos": tables[0],
        "sin": tables[1],
    }
    constants: dict[str, Constant] = {"PAIRS": width // 2, "THREADS": _THREADS}
    blocks = ceil_div(tables[0].numel(), _THREADS)
    launch = Launch("portable/yarn_tables", constants, params, blocks, _THREADS, auxiliary=True)
    return launch, tables


def _rotation(x: Tensor, tables: Tensor, y: Tensor) -> Step:
    return Step(ops.rotary, ops.rotary.bind(x, *tables, "adjacent"), y)


def plan_rotate(step: Step, device: Device) -> list[Launch]:
    heads = rotated_heads(step["qkv"], step["query_heads"], step["key_heads"])
    if not len(heads):
        return []
    launch, tables = _tables(step, heads, heads.shape[2])
    return [launch, plan_rotations([RopeSteps(_rotation(heads, tables, heads))], device)]


def plan_fused_qkv(step: Step, device: Device) -> list[Launch]:
    x, cache = step["x"], step["cache"]
    if not len(x):
        return []
    key_heads, _, _, width = cache.shape
    arguments = ops.linear.bind(x, step["weight"], step["bias"])
    product = Step(ops.linear, arguments, ops.linear.layout(arguments))
    # Each is [1, token, head, channel].
    sources = product.result.view(1, len(x), -1, width).split(
        [step["query_heads"], key_heads, key_heads], 2
    )
    slots = cache.narrow(1, step["token_offset"], len(x)).permute(2, 1, 0, 3)
    targets = (step.result.view(sources[0].shape), slots[:1], slots[1:])
    launch, tables = _tables(step, x, width)
    ropes = [_rotation(sources[i], tables, targets[i]) for i in range(2)]
    try:
        supported(table.cheapest(product, device) is linear.GEMV, "there are too many rows")
        segments = [
            HeadSegment(product, rope["x"], rope.result, {ops.rotary: rope}, broadcast_tables(rope))
            for rope in ropes
        ]
        segments.append(HeadSegment(product, sources[2], targets[2]))
        return [launch, plan_heads([product], segments, Input(product["x"]), device)]
    except Unsupported:
        rotations = plan_rotations(list(map(RopeSteps, ropes)), device)
        values = plan_copy(sources[2], targets[2])
        return [launch, *table.plan(product, device), rotations, values]


enter([fused_qkv], Kernel(plan_fused_qkv, anchors=True))
enter([yarn_rotate], Kernel(plan_rotate, anchors=True))
