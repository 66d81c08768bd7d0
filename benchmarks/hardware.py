"""Cases of float32 and of the mma.sync kernels, for `single_kernels.py`, on an NVIDIA GPU.

The mma.sync suites plan the GPU as an A100. The GEMM's peer there is Triton, kept from wgmma, in
the fastest of four configurations.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from timing import Case, captured, microseconds, random
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fusedk import ops
from fusedk.lowering.ops.policy import Policy
from fusedk.lowering.runtime.platform import runtime_for

PRODUCTS = [(4096, 4096, 4096), (8192, 2048, 8192), (8192, 3072, 768)]
ATTENTION = [(32, 12, 256, 64), (4, 32, 2048, 64), (8, 16, 2048, 128)]
# Block M, N and K, warps and stages.
TRITON = [(128, 256, 64, 8, 3), (256, 128, 64, 8, 3), (128, 128, 64, 4, 3), (128, 128, 32, 4, 4)]


def in_triton(x: Tensor, weight: Tensor, config: tuple[int, ...]) -> Callable[[], Any]:
    os.environ["DISABLE_MMA_V3"] = "1"
    from peers.triton_gemm import gemm

    (m, k), n, (high, wide, deep, warps, stages) = x.shape, len(weight), config
    sizes = x, weight, x.new_empty(m, n), n, k, high, wide, deep
    run = partial(gemm[(m // high * (n // wide),)], *sizes, num_warps=warps, num_stages=stages)
    assert "wgmma" not in run().asm["ptx"]
    return run


def on_mma() -> Iterator[Case]:
    for m, n, k in PRODUCTS:
        x, weight = random(m, k), random(n, k)
        peers = [in_triton(x, weight, config) for config in TRITON]
        times = microseconds(list(map(captured, peers)))
        contenders = {
            "fusedk": partial(ops.linear, x, weight),
            "Triton": peers[times.index(min(times))],
            "cuBLAS": partial(F.linear, x, weight),
        }
        yield Case(f"{m} x {n} x {k}", 2 * m * n * k, contenders)


def efficient(*heads: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        return F.scaled_dot_product_attention(*heads)


def flash(*heads: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return F.scaled_dot_product_attention(*heads)


def both_passes(attend: Callable[..., Tensor], *heads: Tensor) -> Any:
    leaves = [x.detach().requires_grad_() for x in heads]
    return torch.autograd.grad(attend(*leaves), leaves, heads[0])


def attention(dtype: torch.dtype) -> Iterator[Case]:
    name, peer = ("efficient", efficient) if dtype == torch.float32 else ("FlashAttention-2", flash)
    contenders = {"fusedk": ops.attention, name: peer}
    for shape in ATTENTION:
        heads = [random(*shape).to(dtype) for _ in range(3)]
        work = 4 * heads[0].numel() * shape[2]
        yield Case(
            f"attention {shape}", work, {k: partial(f, *heads) for k, f in contenders.items()}
        )
        if shape[3] * dtype.itemsize <= 256:
            training = {k: partial(both_passes, f, *heads) for k, f in contenders.items()}
            yield Case("  with its backward pass", 3.5 * work, training)


def in_float32() -> Iterator[Case]:
    for m, n, k in PRODUCTS:
        given = torch.randn(m, k, device="cuda"), torch.randn(n, k, device="cuda")
        contenders = {"fusedk": partial(ops.linear, *given), "cuBLAS": partial(F.linear, *given)}
        exact = F.linear(*(x.double() for x in given))
        errors = (f"{(run() - exact).norm() / exact.norm():.1e}" for run in contenders.values())
        yield Case(f"{m} x {n} x {k}, {' '.join(errors)}", 2 * m * n * k, contenders)
    yield from attention(torch.float32)


@contextmanager
def planned_as(policy: Policy, precision: str = "highest") -> Iterator[None]:
    """Run every op on fusedk's kernels, with the features of the GPU that `policy` leaves."""
    runtime = runtime_for(torch.device("cuda", 0))
    torch.set_float32_matmul_precision(precision)
    with (
        patch.dict(os.environ, FUSEDK_KERNELS="own"),
        patch.object(runtime, "device", runtime.device.under(policy)),
    ):
        yield
    torch.set_float32_matmul_precision("highest")
