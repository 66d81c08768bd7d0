"""Describing caches to the kernels that use portable/pages.h."""

from dataclasses import dataclass

from torch import Tensor

from fusedk.lowering.codegen.source import Constant
from fusedk.lowering.kernels.copies import slot_targets
from fusedk.lowering.kernels.layouts import viewed_alike
from fusedk.lowering.kernels.records import Step, supported
from fusedk.lowering.ops.pages import Pages

NO_STRIDES = dict.fromkeys(("page", "slot", "run", "channel"), 0)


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
    """The cache, unless it holds shuffled values, whose alignment does not matter."""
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
