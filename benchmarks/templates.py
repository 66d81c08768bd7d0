"""Suites of single_kernels.py for the templates, as a plain call runs them."""

import math
from collections.abc import Callable, Iterator
from functools import cache, partial

import torch
import torch.nn.functional as F
from timing import Case, compiled
from torch import Tensor

from fusedk import templates

F32, BF16 = torch.float32, torch.bfloat16
_POOL_BYTES = 2**29
_SIDES = (4096, 8192)  # The inputs have 128 and 512 MiB.
Function = Callable[..., Tensor]


def _random(*shape: int, dtype: torch.dtype = F32) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


@cache
def _pool(dtype: torch.dtype) -> Tensor:
    return _random(_POOL_BYTES // dtype.itemsize, dtype=dtype)


def _pooled(*shape: int, dtype: torch.dtype = F32) -> Tensor:
    """The cases share their memory, since all of them exist at once."""
    return _pool(dtype)[: math.prod(shape)].view(shape)


def _beside_copy(name: str, kernel: templates.Kernel, stock: Function, *inputs: Tensor) -> Case:
    """Work is the bytes read and written. The third contender is a copy that moves as many."""
    work = sum(x.nbytes for x in (*inputs, kernel(*inputs)))
    source = _pooled(work // 32 * 4)
    runs = {"fusedk": partial(kernel, *inputs), "inductor": compiled(stock, *inputs)}
    return Case(name, work, runs | {"copy": source.clone})


def _gate(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def _shift(x: Tensor, y: Tensor) -> Tensor:
    return (2 * x + y).relu()


def _named(x: Tensor) -> str:
    return " x ".join(map(str, x.shape)) + (", bfloat16" if x.dtype == BF16 else "")


def elementwise() -> Iterator[Case]:
    for side in _SIDES:
        x, y = _pooled(2, side, side)
        narrow, skinny = _pooled(2, 2 * side, side, dtype=BF16), x.view(-1, 16)
        for name, function, *inputs in [
            ("dense", _shift, x, y),
            ("gate", _gate, *narrow),
            ("+ row", _shift, narrow[0], narrow[1, 0]),
            ("+ column", _shift, skinny, _random(len(skinny), 1)),
            ("+ transposed", _shift, x, y.T),
            ("+ transposed", _shift, skinny, y.view(16, -1).T),
        ]:
            kernel = templates.elementwise(function)
            yield _beside_copy(f"{name}, {_named(inputs[0])}", kernel, function, *inputs)


def reductions() -> Iterator[Case]:
    def stock(dim: int | None, a: Tensor, b: Tensor) -> Tensor:
        return (a * b).sum(dim)

    for side in _SIDES:
        x, narrow = _pooled(2 * side, side), _pooled(2 * side, 2 * side, dtype=BF16)
        a, b = x.view(2, -1)
        yield _beside_copy(
            f"dot, {len(a)}", templates.reduce(torch.mul), partial(stock, None), a, b
        )
        for matrix in (x, narrow, x.view(-1, 32), x.view(32, -1)):
            for dim, kind in ((1, "rows"), (0, "columns")):
                vector = _random(matrix.shape[dim], dtype=matrix.dtype).unsqueeze(1 - dim)
                name, kernel = f"{kind} of {_named(matrix)}", templates.reduce(torch.mul, dim=dim)
                yield _beside_copy(name, kernel, partial(stock, dim), matrix, vector)


def products() -> Iterator[Case]:
    torch.set_float32_matmul_precision("highest")  # No TF32.
    kernel = templates.product()
    for layout, m, n, k in [
        *((layout, 4096, 4096, 4096) for layout in ("NN", "NT", "TN", "TT")),
        ("NN", 1024, 1024, 1024),
        ("NT", 8192, 64, 2048),
        ("TN", 128, 128, 65536),
    ]:
        a = _random(m, k) if layout[0] == "N" else _random(k, m).T
        b = _random(k, n) if layout[1] == "N" else _random(n, k).T
        runs = {"fusedk": partial(kernel, a, b), "cuBLAS": partial(torch.mm, a, b)}
        yield Case(f"{layout} {m} x {n} x {k}", 2 * m * n * k, runs)
