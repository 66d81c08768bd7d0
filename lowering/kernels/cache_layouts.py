"""Describing a KV cache to kernels: the slots that a write fills, and portable/pages.h."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from torch import Tensor

from fusedk.lowering.codegen.source import Constant
from fusedk.lowering.kernels.layouts import viewed_alike
from fusedk.lowering.kernels.records import Step, supported
from fusedk.lowering.ops.overlap import overlap
from fusedk.lowering.ops.pages import Pages

NO_STRIDES = dict.fromkeys(("page", "slot", "run", "channel"), 0)


def slot_targets(write: Step) -> tuple[Tensor, Tensor]:
    """Where each of a write's values would go in slot 0, and the position of its slot."""
    cache, axis, shape = write["cache"], write["axis"], write["values"].shape
    supported(cache.shape[axis] > 0, "the cache has no slots")
    along_axis = [-1 if i == axis % cache.ndim else 1 for i in range(cache.ndim)]
    return cache.narrow(axis, 0, 1).expand(shape), write["positions"].view(along_axis).expand(shape)


def check_writes_are_apart(writes: Sequence[Step | None]) -> None:
    """Refuse cache writes that may overlap, since in one launch they would have no order."""
    caches = [write["cache"] for write in writes if write]
    supported(not any(overlap(*pair) for pair in combinations(caches, 2)), "two writes may overlap")


def slot_params(write: Step | None) -> dict[str, Any]:
    if write is None:
        return {"slots": 0, "slot_stride": 0, "wrap": 0}
    cache, axis = write["cache"], write["axis"]
    return {"slots": cache.shape[axis], "slot_stride": cache.stride(axis), "wrap": write["wrap"]}


def page_constants(pages: Pages) -> dict[str, Constant]:
    return {"Cached": pages.cache.dtype, "PAGE": pages.shape[1], "SHUFFLED": pages.shuffled}


def page_strides(pages: Pages) -> dict[str, int]:
    if not pages.shuffled:
        page, slot, _, channel = pages.in_order.stride()
        return NO_STRIDES | {"page": page, "slot": slot, "channel": channel}
    page, _, run, across, within = pages.cache.stride()
    supported(within == 1, "the runs of a shuffled cache are strided")
    return NO_STRIDES | {"page": page, "run": run, "channel" if pages.of_values else "slot": across}


def head_stride(pages: Pages) -> int:
    return pages.cache.stride(1 if pages.shuffled else -2)


def moved_by_vectors(pages: Pages) -> Tensor | None:
    """The cache if it must be aligned for vectors, or None for shuffled values, which need not."""
    return None if pages.shuffled and pages.of_values else pages.cache


@dataclass(frozen=True)
class Slots:
    """Where rows go in a cache. `first`, `positions` and `copy` broadcast against the rows."""

    first: Tensor  # Slot 0.
    positions: Tensor
    count: int
    strides: dict[str, int]
    constants: dict[str, Constant]
    moved: tuple[Tensor | None, ...]  # What must be aligned for a vector.
    scale: Tensor | None
    wrap: bool = False
    copy: Tensor | None = None

    @staticmethod
    def of_write(write: Step, rows: Tensor) -> "Slots":
        """The slots of a cache write. `rows` is its values, with the leading axes in any order."""
        cache, axis, values = write["cache"], write["axis"], write["values"]
        targets = slot_targets(write)
        first, positions = (x if rows is values else viewed_alike(x, values, rows) for x in targets)
        supported(not positions.stride(-1), "the slots lie along the channels")
        strides = NO_STRIDES | {"page": cache.stride(axis), "channel": cache.stride(-1)}
        constants: dict[str, Constant] = {"Cached": cache.dtype, "Slot": positions.dtype}
        constants["Out"] = values.dtype
        count, scale = cache.shape[axis], write["scale"]
        return Slots(first, positions, count, strides, constants, (cache,), scale, write["wrap"])

    @staticmethod
    def of_pages(pages: Pages, slots: Tensor, copy: Tensor | None) -> "Slots":
        """The slots of rows [token, head, channel]. Those outside the cache are skipped."""
        return Slots(
            pages.cache.as_strided((pages.shape[2], 1), (head_stride(pages), 1)),
            slots[:, None, None],
            pages.slots,
            page_strides(pages),
            page_constants(pages) | {"Slot": slots.dtype, "SKIPS_SLOTS": True},
            (moved_by_vectors(pages), copy),
            pages.scale,
            copy=copy,
        )
