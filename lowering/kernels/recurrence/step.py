"""Plans for portable/linear_attention_step.cu."""

from itertools import accumulate

import torch

from fusedk.lowering import ops
from fusedk.lowering.kernels.layouts import is_vectorised
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.recurrence.convolution import window_constants, window_params
from fusedk.lowering.kernels.recurrence.operands import (
    dtype_of,
    four_axes,
    head_constants,
    scale_and_eps,
)
from fusedk.lowering.kernels.recurrence.tokens import THREADS, blocks_for
from fusedk.lowering.kernels.table import Kernel, enter
from fusedk.lowering.runtime.platform import Device

HEADS = ("query", "key", "value")
_OF_HEADS = {"Rate": "log_rate", "GateBias": "gate_bias", "Skip": "skip"}


def _first_channels(step: Step, convolution: Step) -> list[int]:
    """Where the queries, keys and values start. Together they must be each channel once."""
    whole, parts = convolution.result, [step[name] for name in HEADS]
    firsts = [x.storage_offset() - whole.storage_offset() for x in parts]
    starts, sizes = zip(
        *sorted(zip(firsts, (x[0].numel() for x in parts), strict=True)), strict=True
    )
    are_runs = all(x[0].is_contiguous() and len(x) == len(whole) for x in parts)
    in_rows = len(whole) == 1 or all(x.stride(0) == whole.stride(0) for x in parts)
    cover = [*starts, whole.shape[1]] == list(accumulate(sizes, initial=0))
    supported(are_runs and in_rows and cover, "the heads do not share the channels out")
    return firsts


def plan_step(step: Step, device: Device, convolution: Step | None = None) -> list[Launch]:
    """Plan one decoding step, fused with any `convolution` that gives its heads."""
    state = step["state"]
    blocks = blocks_for(state)
    constants = head_constants(step) | window_constants(convolution)
    constants |= {
        "Gate": step["gate"].dtype,
        "Beta": dtype_of(step["beta"]),
        **{kind: dtype_of(step[name]) for kind, name in _OF_HEADS.items()},
        "State": state.dtype,
        "STATE_ROWS": (down := 4 if is_vectorised(state.mT, 4) else 1),
        "STATE_COLUMNS": 2 if down == 1 and is_vectorised(state, 2) else 1,
        "Out": step.result.dtype,
        "BY_CHANNEL": step["gate"].ndim == 3,
        "SIGMOID_BETA": step["sigmoid_beta"],
        "CONVOLVES": convolution is not None,
        "THREADS": THREADS,
    }
    early = [state, *map(step.__getitem__, _OF_HEADS.values())]
    counters = None
    if convolution:
        supported(device.architecture.clusters, "the device's blocks cannot count themselves")
        early += [convolution[name] for name in ("history", "weight", "bias")]
        counters = state.new_empty(step["key"].shape[:2], dtype=torch.int32)
    by_batch = {name: x if (x := step[name]) is None else x[:, None] for name in ("gate", "beta")}
    by_head = {n: x if (x := step[n]) is None else x[None, None] for n in _OF_HEADS.values()}
    params = {
        "heads": [four_axes(None if convolution else step[name][:, None]) for name in HEADS],
        "convolution": window_params(convolution),
        "first_channels": _first_channels(step, convolution) if convolution else [0] * 3,
        "counters": counters,
        **{name: four_axes(x) for name, x in (by_batch | by_head).items()},
        "state": four_axes(state),
        "output": four_axes(step.result[:, None]),
        "head_count": state.shape[1],
        **scale_and_eps(step),
    }
    zeroed = [] if counters is None else [counters]
    name = "portable/linear_attention_step"
    return [Launch(name, constants, params, blocks, THREADS, early=early, zeroed=zeroed)]


enter([ops.linear_attention_step], Kernel(plan_step, anchors=True))
