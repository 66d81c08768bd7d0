"""Plans for attention to a compressed cache: ampere/latent_attention.cu between two einsums."""

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.kernels import table
from fusedk.lowering.kernels.attention import scores
from fusedk.lowering.kernels.attention.scores import heads_of
from fusedk.lowering.kernels.layouts import is_vectorised
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.spans import count_to_choose_for
from fusedk.lowering.kernels.table import Kernel, enter, with_mma
from fusedk.lowering.ops.latent_attention import FROM_LATENT, TO_LATENT
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.shapes import ceil_div

_ROWS, _KEYS, _WARPS = 16, 32, 4
_WIDEST_LATENT, _WIDEST_ROTATED = 512, 16 * _WARPS
_MOST_SPLITS, _LEAST_TILES = 128, 4
_MERGE_THREADS = 64


def _einsum(equation: str, operands: list[Tensor], result: Tensor, device: Device) -> list[Launch]:
    return table.plan(Step(ops.einsum, ops.einsum.bind(equation, operands), result), device)


def _as_attention(step: Step, absorbed: Tensor) -> Step:
    """The step between the einsums as plain attention, which describes its scores and result."""
    options = {name: step[name] for name in ("mask", "bias", "scale", "causal", "masked_score")}
    options |= {name: step[name] for name in ("nan_if_empty", "round_scores")}
    arguments = ops.attention.bind(absorbed, step["latent"], step["latent"], **options)
    return Step(ops.attention, arguments, torch.empty_like(absorbed))


def _splits(units: int, keys: int, device: Device) -> int:
    """Split the keys a power of two ways, for up to two blocks on each multiprocessor."""
    filling, tiles = 2 * device.multiprocessors // units, ceil_div(keys, _KEYS)
    return 1 << (max(min(filling, tiles // _LEAST_TILES, _MOST_SPLITS), 1).bit_length() - 1)


def _plan(step: Step, device: Device) -> list[Launch]:
    batch, heads, queries, _ = step["query"].shape
    keys, width = step["latent"].shape[2:]
    absorbed = step["query"].new_empty(batch, queries, heads, width).transpose(1, 2)
    inner = _as_attention(step, absorbed)
    levels, rows = scores.score_tensors(inner), heads * queries
    row_blocks = ceil_div(rows, _ROWS)
    splits = _splits(count_to_choose_for(batch, device) * row_blocks, keys, device)
    parts = {
        name: absorbed.new_empty(batch, rows, splits, size, dtype=torch.float32)
        for name, size in (("weighted", width), ("levels", 2))
    }
    constants = scores.result_constants(inner) | {"LATENT_WIDTH": width}
    own = {
        "ROTATED_WIDTH": step["rotated_key"].shape[3],
        "MASK_STEP": heads if all(x.stride(1) == 0 for x in levels) else 1,
    }
    params = {
        "query": heads_of(absorbed),
        **{name: heads_of(step[name]) for name in ("rotated_query", "latent", "rotated_key")},
        "scores": scores.score_params(inner),
        **parts,
        "heads": heads,
        "rows": rows,
        "keys": keys,
        "splits": splits,
    }
    attention = Launch(
        "ampere/latent_attention",
        scores.score_constants(inner) | constants | own,
        params,
        blocks=batch * splits * row_blocks,
        threads=32 * _WARPS,
        shared_bytes=2 * _KEYS * (2 * (width + _WIDEST_ROTATED) + 4 * _WARPS * _ROWS),
        early=levels,
    )
    merge = Launch(
        "ampere/merge_latents",
        constants | {"PARTS": splits, "THREADS": _MERGE_THREADS},
        parts | {"output": heads_of(inner.result), "heads": heads, "rows": rows},
        blocks=batch * rows * width // _MERGE_THREADS,
        threads=_MERGE_THREADS,
    )
    before = _einsum(TO_LATENT, [step["query"], step["key_weight"]], absorbed, device)
    after = _einsum(FROM_LATENT, [inner.result, step["value_weight"]], step.result, device)
    for launch in (*before, merge, *after):
        launch.auxiliary = True
    return [*before, attention, merge, *after]


def _cost(step: Step, device: Device) -> float:
    latent, rotated = step["latent"], step["rotated_key"]
    read = (latent, rotated, step["rotated_query"])
    is_aligned = latent.itemsize == 2 and all(is_vectorised(x, 8) for x in read)
    supported(is_aligned, "the heads are not 16-bit and aligned")
    fits = latent.shape[3] <= _WIDEST_LATENT and 0 < rotated.shape[3] <= _WIDEST_ROTATED
    whole = latent.shape[3] % (16 * _WARPS) == rotated.shape[3] % 16 == 0
    supported(fits and whole, "the kernel does not take a cache of this width")
    supported(latent.numel() and latent.shape[2] < 2**30, "there are no keys, or too many")
    return device.architecture.costs.decode_attention


enter([ops.latent_attention], Kernel(_plan, _cost, with_mma, anchors=True))
