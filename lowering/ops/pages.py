"""Paged KV caches: their layouts, and how they store values in fp8."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fusedk.lowering.checks import expect, expect_dtype, expect_tensor

CACHE_FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
_RUN_BYTES = 16


def expect_scale(name: str, scale: Tensor | None) -> None:
    if scale is not None:
        expect_dtype(name, scale.dtype, [torch.float32])
        expect(scale.numel() == 1, f"{name} is not a single number")


def as_stored(values: Tensor, dtype: torch.dtype, scale: Tensor | None) -> Tensor:
    """Convert values for a cache. An fp8 cache holds `values / scale`, saturated."""
    if dtype not in CACHE_FP8:
        return values
    largest = torch.finfo(dtype).max
    scaled = values.float() if scale is None else values.float() / scale.reshape(())
    return scaled.clamp(-largest, largest).to(dtype)


def indexable(x: Tensor) -> Tensor:
    """View fp8 as bytes, since not every device can index fp8."""
    return x.view(torch.uint8) if x.dtype in CACHE_FP8 else x


@dataclass(frozen=True)
class Pages:
    """A cache of keys or of values, in any of its layouts. A run is 16 bytes.

    - Plain: [slot, head, channel], or [page, slot, head, channel].
    - Shuffled keys: [page, head, run of channels, slot, channel in the run].
    - Shuffled values: [page, head, run of slots, channel, slot in the run].
    """

    cache: Tensor
    of_values: bool
    scale: Tensor | None = None

    @property
    def shuffled(self) -> bool:
        return self.cache.ndim == 5

    @property
    def in_order(self) -> Tensor:
        """The cache as [page, slot, head, channel]. Shuffling splits one of those axes in two."""
        if self.shuffled:
            return self.cache.permute((0, 2, 4, 1, 3) if self.of_values else (0, 3, 1, 2, 4))
        return self.cache[:, None] if self.cache.ndim == 3 else self.cache

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """The pages, the slots of each, the heads and the channels."""
        if not self.shuffled:
            pages, slots, heads, width = self.in_order.shape
            return pages, slots, heads, width
        pages, heads, runs, across, run = self.cache.shape
        slots, width = (runs * run, across) if self.of_values else (across, runs * run)
        return pages, slots, heads, width

    @property
    def slots(self) -> int:
        return self.shape[0] * self.shape[1]

    def write(self, slots: Tensor, stored: Tensor) -> None:
        """Write `stored`, [token, head, channel], to `slots`, which must all be in the cache."""
        page_size, cache = self.shape[1], indexable(self.in_order)
        page, slot, stored = slots // page_size, slots % page_size, indexable(stored)
        if self.shuffled and self.of_values:
            cache[page, slot // cache.shape[2], slot % cache.shape[2]] = stored
        else:
            cache[page, slot] = stored.reshape(stored.shape[0], *cache.shape[2:])

    def read(self, pages: Tensor) -> Tensor:
        """Gather the pages [batch, pages] as float32 [batch, head, token, channel]."""
        _, page_size, heads, width = self.shape
        stored = indexable(self.in_order)[pages]
        stored = stored.reshape(pages.shape[0], pages.shape[1] * page_size, heads, width)
        if self.cache.dtype not in CACHE_FP8:
            return stored.transpose(1, 2).float()
        numbers = stored.view(self.cache.dtype).transpose(1, 2).float()
        return numbers if self.scale is None else numbers * self.scale.reshape(())


def check_pages(keys: Pages, values: Pages, heads: Tensor) -> None:
    """Check that the caches match each other, and the width and dtype of `heads`."""
    key_cache, value_cache, width = keys.cache, values.cache, heads.shape[-1]
    expect_dtype("key_cache", key_cache.dtype, [heads.dtype, *CACHE_FP8])
    expect(3 <= key_cache.ndim <= 5, f"key_cache has {key_cache.ndim} axes, expected 3, 4 or 5")
    pages, page_size = keys.shape[:2]
    if keys.shuffled:
        run = _RUN_BYTES // key_cache.element_size()
        expect(
            width % run == 0 and page_size % run == 0,
            f"key_cache is shuffled, so {run} must divide the width, {width}, "
            f"and the page size, {page_size}",
        )
        key_shape = [pages, "heads", width // run, page_size, run]
        value_shape = [pages, "heads", page_size // run, "width", run]
    else:
        key_shape = [*key_cache.shape[:-2], "heads", width]
        value_shape = [*key_cache.shape[:-2], "heads", "width"]
    expect_tensor("key_cache", key_cache, key_shape, [key_cache.dtype])
    expect_tensor("value_cache", value_cache, value_shape, [key_cache.dtype])
    expect(key_cache.numel() > 0, "key_cache is empty")
    expect(value_cache.numel() > 0, "value_cache is empty")
    expect_scale("key_scale", keys.scale)
    expect_scale("value_scale", values.scale)
