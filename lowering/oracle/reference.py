"""What stock ops give for planned steps, which a kernel's results are compared with."""

import math
import threading
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.kernels.records import Step
from fusedk.lowering.ops.definition import Arguments, Op
from fusedk.lowering.oracle.agreement import COARSE_TOLERANCE, TOLERANCE, Expected
from fusedk.lowering.oracle.slices import compute_in_slices
from fusedk.lowering.torch_internals import storage_of, tree_leaves, tree_map_only

# The ops whose whole result can cancel to zero, each with the operand that it comes from.
_CANCELLING: dict[Op[..., Any], str] = {
    ops.attention_gradients: "incoming",
    ops.layer_norm: "x",
    ops.norm_gradient: "incoming",
}
_NOISE = 2**-12  # What rounding can leave of zero, relative to the operand.
_SAMPLED = 16  # Elements along each axis that tell an operand's magnitude.


class _State(threading.local):
    stock_only = False


STATE = _State()


@contextmanager
def stock_ops() -> Iterator[None]:
    """A reference may call smaller fusedk ops. Within this, those run on stock ops as well."""
    before, STATE.stock_only = STATE.stock_only, True
    try:
        yield
    finally:
        STATE.stock_only = before


def byte_offset(x: Tensor) -> int:
    return int(x.storage_offset()) * x.element_size()


def view_in(memory: Tensor, start: int, like: Tensor) -> Tensor:
    """The planning tensor `like`, whose storage begins `start` bytes after `memory` does."""
    offset = (byte_offset(memory) + start + byte_offset(like)) // like.element_size()
    room = torch.empty(0, dtype=like.dtype, device=memory.device)
    return room.set_(memory.untyped_storage(), offset, like.shape, like.stride())


# For each planning storage: which of a run's buffers holds it, and how many bytes from its start.
Places = dict[int, tuple[int, int]]


def live_view(places: Places, buffers: Sequence[Tensor], like: Tensor) -> Tensor:
    """The planning tensor `like`, in the memory of a run."""
    buffer, start = places[storage_of(like)]
    return view_in(buffers[buffer], start, like)


def needed_from(
    steps: Sequence[Step], later: Sequence[Step], given: Container[int]
) -> list[Tensor]:
    """What `steps` have to store: the `given` storages, and the parts that later steps read."""
    written = {storage_of(x): x for step in steps for x in _written(step)}
    read = [x for step in later for x in step.operands.values() if storage_of(x) in written]
    # The rest of a buffer that the steps store a slice of is not theirs to give.
    slices = [x for step in steps for x in step.results if step.stores_slice]
    shared = set(map(storage_of, slices))
    whole = [*(x for storage, x in written.items() if storage in given), *read]
    return [*slices, *(x for x in whole if storage_of(x) not in shared)]


def _written(step: Step) -> list[Tensor]:
    written = tree_leaves([step.result, *(step[name] for name in step.op.writes)])
    return [x for x in written if x is not None]


def expected(
    steps: Sequence[Step],
    seen: Sequence[Tensor],
    live: Callable[[Tensor], Tensor],
    device: torch.device,
) -> list[Expected]:
    """What stock ops leave in `seen`. They write copies, so the kernels find inputs intact."""
    copies: dict[int, Tensor] = {}
    noise = 0.0

    def real(x: Tensor) -> Tensor:
        return view_in(copies[storage_of(x)], 0, x) if storage_of(x) in copies else live(x)

    for step in steps:
        for x in _written(step):
            if storage_of(x) not in copies:
                size = x.untyped_storage().nbytes()
                copies[storage_of(x)] = torch.empty(size, dtype=torch.uint8, device=device)
                if storage_of(x) in step.reads:
                    whole = x.as_strided([size // x.element_size() - x.storage_offset()], [1])
                    real(whole).copy_(live(whole))
        _compute(step.op, *tree_map_only(Tensor, real, (step.arguments, step.results)))
        # A later step passes an earlier one's noise on.
        noise = max(noise, _NOISE * _magnitude(step, real))
    tolerance = max(map(_tolerance, steps))
    return [Expected(real(x), tolerance, noise) for x in seen]


def _compute(op: Op[..., Any], arguments: Arguments, results: Sequence[Tensor]) -> None:
    """Where an op's contract leaves a choice, stock ops must not be held against the kernel."""
    if op in (ops.top_k_routing, ops.choose_experts):
        arguments = arguments | {"stable": True}  # The kernel always breaks ties this way.
    if arguments.get("round_scores") and not _has_bias(arguments):
        arguments = arguments | {"round_scores": False}  # The kernel rounds only beside a bias.
    with stock_ops():
        compute_in_slices(op, arguments, results)
    if op is ops.expert_linear:
        offsets, row = arguments["offsets"], torch.arange(len(results[0]), device=results[0].device)
        results[0][(row < offsets[0]) | (row >= offsets[-1])] = math.nan  # These are undefined.
    if op is ops.attention_gradients:  # A hidden key that is not finite may get any gradient.
        for name in ("key", "value"):
            results[1].masked_fill_(~arguments[name].isfinite().all(-1, keepdim=True), math.nan)


def _has_bias(arguments: Arguments) -> bool:
    return "expression" in arguments or arguments["bias"] is not None


def _tolerance(step: Step) -> float:
    """A float32 result is no more exact than what was rounded on the way to it."""
    if step.arguments.get("fp8") or (
        step.arguments.get("round_scores") and _has_bias(step.arguments)
    ):
        return COARSE_TOLERANCE
    dtypes = [x.dtype for x in (*step.operands.values(), *step.results)]
    dtypes += [x for x in step.arguments.values() if isinstance(x, torch.dtype)]
    return max((TOLERANCE.get(dtype, 0.0) for dtype in dtypes), default=0.0)


def _magnitude(step: Step, real: Callable[[Tensor], Tensor]) -> float:
    """The mean magnitude of the operand which cancels, or 0 if there is none."""
    name = _CANCELLING.get(step.op)
    if name is None or not step[name].numel():
        return 0.0
    sample = real(step[name])[(slice(_SAMPLED),) * step[name].ndim]
    return float(sample.float().nan_to_num(0, 0, 0).abs().mean())
