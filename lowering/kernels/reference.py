"""What stock ops give for planned steps, and whether a kernel's results agree with that."""

import math
import threading
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from fusedk.lowering import ops
from fusedk.lowering.graph.nodes import storage_of
from fusedk.lowering.kernels.records import Step
from fusedk.lowering.ops.definition import Arguments, Op

# Stock ops round more often than a fused kernel. A broken kernel is off by far more than this.
_TOLERANCE = {torch.float32: 5e-3, torch.float16: 2e-2}
_NARROW_TOLERANCE = 1e-1
_ELEMENTS_AT_ONCE = 2**26  # A comparison makes several float32 copies.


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


def agrees(got: Tensor, wanted: Tensor) -> bool:
    """Row by row, so that one wrong slot of a cache shows. What should not be finite is ignored."""
    if wanted.numel() > _ELEMENTS_AT_ONCE:
        longest = max(range(wanted.ndim), key=wanted.size)
        return all(map(agrees, got.chunk(2, longest), wanted.chunk(2, longest)))
    if not wanted.is_floating_point() or not wanted.numel():
        return torch.equal(got, wanted)
    exact = wanted.float()
    exact, error = (x.where(exact.isfinite(), 0) for x in (exact, got.float() - exact))
    sizes, errors = (torch.atleast_1d(x).abs().mean(-1) for x in (exact, error))
    floor = torch.finfo(wanted.dtype).tiny  # Some GPUs flush smaller numbers to zero.
    return bool(
        (
            errors
            <= _TOLERANCE.get(wanted.dtype, _NARROW_TOLERANCE) * (sizes + sizes.mean()) + floor
        ).all()
    )


def view_in(memory: Tensor, start: int, like: Tensor) -> Tensor:
    """The planning tensor `like`, whose storage begins `start` bytes after `memory` does."""
    offset = (byte_offset(memory) + start + byte_offset(like)) // like.element_size()
    room = torch.empty(0, dtype=like.dtype, device=memory.device)
    return room.set_(memory.untyped_storage(), offset, like.shape, like.stride())


def needed_from(
    steps: Sequence[Step], later: Iterable[Step], given: Container[int]
) -> list[Tensor]:
    """What `steps` have to store: the `given` storages, and the parts that later steps read."""
    written = {storage_of(x): x for step in steps for x in _written(step)}
    read = [x for step in later for x in step.operands.values() if storage_of(x) in written]
    return [*(x for storage, x in written.items() if storage in given), *read]


def _written(step: Step) -> list[Tensor]:
    written = tree_leaves([step.result, *(step[name] for name in step.op.writes)])
    return [x for x in written if x is not None]


def expected(
    steps: Sequence[Step],
    seen: Sequence[Tensor],
    live: Callable[[Tensor], Tensor],
    device: torch.device,
) -> list[Tensor]:
    """What stock ops leave in `seen`. They write copies, so the kernels find inputs intact."""
    copies: dict[int, Tensor] = {}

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
        result = _stock_result(step.op, tree_map_only(Tensor, real, step.arguments))
        for x, value in zip(tree_leaves(step.result), tree_leaves(result), strict=True):
            if x is not None:
                real(x).copy_(value)
    return list(map(real, seen))


def _stock_result(op: Op[..., Any], arguments: Arguments) -> Any:
    """Where an op's contract leaves a choice, stock ops must not be held against the kernel."""
    if op is ops.top_k_routing:
        arguments = arguments | {"stable": True}  # The kernel always breaks ties this way.
    with stock_ops():
        result = op.fallback(arguments)
    if op is ops.expert_linear:
        offsets, row = arguments["offsets"], torch.arange(len(result), device=result.device)
        result[(row < offsets[0]) | (row >= offsets[-1])] = math.nan  # These are undefined.
    return result
