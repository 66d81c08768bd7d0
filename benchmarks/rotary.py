"""Suites of single_kernels.py for the rotary ops, the fused cache write and paged attention."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from timing import Case, compiled, random
from torch import Tensor

from fusedk import ops

FP8 = torch.float8_e4m3fn
HEADS, WIDTH, PAGE = (32, 8, 8), 128, 16
TABLE_ROWS, SLOTS = 32768, 65536


def integers(high: int, *shape: int) -> Tensor:
    return torch.randint(high, shape, device="cuda")


def _options(width: int) -> dict[str, dict[str, Any]]:
    """For heads [4096, 8, heads, width]."""

    def tables(*shape: int, dtype: torch.dtype = torch.bfloat16) -> dict[str, Any]:
        return {name: random(*shape).to(dtype) for name in ("cos", "sin")}

    dense = tables(4096, 1, 1, width)
    looked_up = tables(8192, width // 2) | {"positions": integers(4096, 4096, 8)}
    angles = 4096 * torch.rand(4096, 1, 1, width, device="cuda")
    return {
        "halves": dense,
        "adjacent": dense | {"pairing": "adjacent"},
        "shared entries": tables(4096, 1, 1, width // 2),
        "float32 tables": tables(4096, 1, 1, width, dtype=torch.float32),
        "first half": tables(4096, 1, 1, width // 2) | {"width": width // 2},
        "last half": tables(4096, 1, 1, width // 2) | {"width": width // 2, "last": True},
        "backward": dense | {"backward": True},
        "angles": {"angles": angles},
        "positions": looked_up,
        "offsets": looked_up | {"offsets": integers(4096, 4096, 8)},
    }


def forms() -> Iterator[Case]:
    """The peer copies the same 256 MiB."""
    for width in (64, 128):
        x = random(4096, 8, 4096 // width, width)
        options = _options(width)
        runs = {name: partial(ops.rotary, x, **given) for name, given in options.items()}
        query, key = x.tensor_split([3 * x.shape[2] // 4], 2)
        runs["pair"] = partial(ops.rotary_pair, query, key, **options["positions"])
        runs["pair in place"] = partial(ops.rotary_in_place, query, key, **options["positions"])
        runs["transposed"] = partial(
            ops.rotary, x.view(8, -1, 4096, width).permute(2, 0, 1, 3), **options["halves"]
        )
        runs["packed"] = partial(
            ops.rotary,
            x.flatten(0, 1),
            angles=options["angles"]["angles"][:, 0, 0],
            boundaries=torch.arange(0, 32769, 512, dtype=torch.int32, device="cuda"),
        )
        image = {n: random(64, width // 2) for n in ("cos", "sin", "column_cos", "column_sin")}
        runs["image"] = partial(ops.rotary, x.view(8, 64 * 64, -1, width), **image)
        for name, run in runs.items():
            yield Case(f"{name}, {width}", 2 * x.nbytes, {"fusedk": run, "copy": x.clone})


def caches(dtype: torch.dtype, shuffled: bool) -> list[Tensor]:
    pages, run = SLOTS // PAGE, 16 // dtype.itemsize
    shapes = [(pages, PAGE, HEADS[1], WIDTH)] * 2
    if shuffled:
        shapes = [
            (pages, HEADS[1], WIDTH // run, PAGE, run),
            (pages, HEADS[2], PAGE // run, WIDTH, run),
        ]
    return [random(*shape).to(dtype) for shape in shapes]


def written_out(
    qkv: Tensor,
    table: Tensor,
    positions: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    query_weight: Tensor,
    key_weight: Tensor,
    key_scale: Tensor,
    value_scale: Tensor,
) -> Tensor:
    cos, sin = table[positions][:, None].chunk(2, -1)

    def prepared(x: Tensor, weight: Tensor) -> Tensor:
        rows = x.float()
        rows = rows * torch.rsqrt(rows.pow(2).mean(-1, keepdim=True) + 1e-6)
        a, b = (rows * weight).to(x.dtype).chunk(2, -1)
        return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)

    def store(cache: Tensor, x: Tensor, scale: Tensor) -> None:
        if cache.dtype == FP8:
            x = (x.float() / scale).clamp(-448, 448).to(FP8)
        page, slot, run = slots // PAGE, slots % PAGE, cache.shape[-1]
        if cache.ndim == 4:
            cache[page, slot] = x  # Through a flat view, Inductor would copy the whole cache.
        elif cache is key_cache:
            cache[page, :, :, slot] = x.unflatten(-1, (-1, run))
        else:
            cache[page, :, slot // run, :, slot % run] = x

    query, key, value = qkv.split(HEADS, 1)
    query, key = prepared(query, query_weight), prepared(key, key_weight)
    store(key_cache, key, key_scale)
    store(value_cache, value, value_scale)
    return query


def cache_write() -> Iterator[Case]:
    """The op, then Inductor and fusedk on the written-out form. Work is the bytes of qkv, twice."""
    for dtype, shuffled in ((torch.bfloat16, False), (FP8, False), (FP8, True)):
        for tokens in (64, 16384):
            # A decoding step writes one slot in each of its pages, and a prompt fills them.
            pages = torch.randperm(SLOTS // PAGE, device="cuda")[:, None]
            slots = PAGE * pages + torch.arange(1 if tokens < 1024 else PAGE, device="cuda")
            scale = torch.tensor(0.05, device="cuda")
            qkv = random(tokens, sum(HEADS), WIDTH)
            args = (
                *(qkv, random(TABLE_ROWS, WIDTH), integers(TABLE_ROWS, tokens)),
                *(*caches(dtype, shuffled), slots.flatten()[:tokens]),
            )
            options: dict[str, Any] = {"query_weight": random(WIDTH), "key_weight": random(WIDTH)}
            options |= {"key_scale": scale, "value_scale": scale.clone()}
            runs: dict[str, Callable[[], object]] = {
                "op": partial(ops.rotary_cache_write, *args, **options)
            }
            for backend in ("inductor",) if shuffled else ("inductor", "fusedk"):
                runs[backend] = compiled(written_out, *args, *options.values(), backend=backend)
            yield Case(f"{tokens} tokens, {_kind(dtype, shuffled)}", 2 * qkv.nbytes, runs)


def _kind(dtype: torch.dtype, shuffled: bool) -> str:
    return ("fp8" if dtype == FP8 else "bfloat16") + ", shuffled" * shuffled


def paged_attention() -> Iterator[Case]:
    """The peer is `attention` on dense bfloat16 keys and values, and work is their bytes."""
    for batch, length in ((1, 8192), (32, 2048)):
        query, dense = random(batch, HEADS[0], 1, WIDTH), random(2, batch, HEADS[1], length, WIDTH)
        table = torch.randperm(SLOTS // PAGE, device="cuda")[: batch * length // PAGE]
        table, lengths = table.view(batch, -1).int(), table.new_full([batch], length).int()
        for dtype in (torch.bfloat16, FP8):
            for shuffled in (False, True):
                stored = caches(dtype, shuffled)
                runs = {
                    "paged": partial(ops.paged_attention, query, *stored, table, lengths),
                    "dense": partial(ops.attention, query, *dense),
                }
                yield Case(f"{batch} x {length}, {_kind(dtype, shuffled)}", dense.nbytes, runs)
