"""Index arithmetic that stays on the device, and so needs no synchronisation."""

import torch
from torch import Tensor


def bounds_checked(indices: Tensor, count: int, wrap: bool = False) -> Tensor:
    """Return the indices as int64. One that is out of bounds raises torch's own indexing error."""
    indices = indices if wrap else indices.where(indices >= 0, count)
    return torch.arange(count, device=indices.device)[indices]


def segment_ids(ends: Tensor, rows: int) -> Tensor:
    """Find each row's segment: the number of the ascending `ends` that are at most its index."""
    # Subtracting makes a new tensor. Inductor would drop a plain copy, and in torch 2.11 it
    # searches a view from the start of its storage.
    return torch.searchsorted(ends - 1, torch.arange(rows, device=ends.device, dtype=ends.dtype))
