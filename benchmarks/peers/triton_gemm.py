"""A plain GEMM in Triton, for contiguous bfloat16 matrices of whole tiles."""

import triton
import triton.language as tl


@triton.jit
def gemm(x, weight, y, n, k, high: tl.constexpr, wide: tl.constexpr, deep: tl.constexpr):
    band = 8 * (n // wide)  # Eight rows of tiles are visited together, and share L2.
    tile = tl.program_id(0)
    rows = (tile // band * 8 + tile % 8) * high + tl.arange(0, high)[:, None]
    columns = tile % band // 8 * wide + tl.arange(0, wide)[None, :]
    left = x + rows * k + tl.arange(0, deep)[None, :]
    right = weight + columns * k + tl.arange(0, deep)[:, None]
    total = tl.zeros((high, wide), tl.float32)
    for first in range(0, k, deep):
        total = tl.dot(tl.load(left + first), tl.load(right + first), total)
    tl.store(y + rows * n + columns, total.to(tl.bfloat16))
