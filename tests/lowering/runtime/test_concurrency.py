"""One compiled model serves several threads and streams, and outlives a lack of memory."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from threading import Barrier

import pytest
import torch
import torch.nn.functional as F

from support.accuracy import assert_accurate, exactly
from support.formulas import gated_mlp, rmsnorm
from support.tensors import BF16

pytestmark = pytest.mark.usefixtures("own")
WIDTH, THREADS = 128, 4


def layer(x, cache, scale, weights):
    q, k = (
        F.linear(rmsnorm(x, scale), w).unflatten(-1, (2, -1)).transpose(1, 2) for w in weights[:2]
    )
    cache[:, :, : x.shape[1]] = k
    x = x + F.scaled_dot_product_attention(q, cache, cache).transpose(1, 2).flatten(2)
    return x + gated_mlp(x, *weights[2:])


@pytest.fixture
def remainder(device):
    """Inductor has its own handling of streams. On the CPU it would only cost time."""
    return {"remainder": "aten" if device == "cpu" else "inductor"}


def test_threads_plan_and_run_at_once_each_on_its_stream(t, recorded, remainder):
    on_gpu = t.device == "cuda"
    lengths = [3, 9, 40, 700, 1500] if on_gpu else [3, 9, 40]
    scale, weights = t.randn(WIDTH, dtype=BF16), t.randns(5, WIDTH, WIDTH, dtype=BF16, scale=0.05)
    compiled = torch.compile(layer, backend="fusedk", options=remainder)

    def inputs(length):
        x, cache = t.randn(1, length, WIDTH), t.randn(1, 2, lengths[-1] + 36, WIDTH // 2)
        return x.to(BF16), cache.to(BF16)

    def call(x, cache):
        x, cache = x.clone(), cache.clone()  # A kernel on another stream would not wait for these.
        torch._dynamo.mark_dynamic(x, 1)
        return compiled(x, cache, scale, weights), cache

    def serve(requests):
        together.wait()
        with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else nullcontext():
            if on_gpu:
                torch.cuda._sleep(10**8)  # So that all streams have work queued when they start.
            return [call(*request) for request in requests]

    call(*inputs(5))
    together = Barrier(THREADS)
    requests = [[inputs(length) for length in lengths * 3] for _ in range(THREADS)]
    recorded.clear()
    torch.get_device_module(t.device).synchronize()
    with ThreadPoolExecutor(THREADS) as pool:
        answers = list(pool.map(serve, requests))
    torch.get_device_module(t.device).synchronize()
    assert len(recorded) >= 4 * THREADS * len(requests[0])
    for of_thread in zip(requests, answers, strict=True):
        for request, answer in zip(*of_thread, strict=True):
            assert all(map(torch.equal, answer, call(*request)))
            assert_accurate(answer[0], exactly(layer, *request, scale, weights), slack=2)


def test_a_lack_of_memory_is_torchs_error_and_the_next_call_works(t, recorded, remainder):
    def mlp(x, up, down):
        return F.linear(F.linear(x, up).relu(), down)

    # Only the hidden layer, which lies in the launch list's workspace, is too large: on the CPU,
    # for any address space.
    rows, hidden = (2**21, 2**17) if t.device == "cuda" else (2**26, 2**20)
    weights = t.randn(hidden, 2), t.randn(1, hidden, scale=hidden**-0.5)
    compiled = torch.compile(mlp, backend="fusedk", options=remainder)
    error = torch.OutOfMemoryError if t.device == "cuda" else RuntimeError
    for _ in range(2):
        x = torch.empty(rows, 2, device=t.device)
        torch._dynamo.mark_dynamic(x, 0)
        with pytest.raises(error, match=r"out of memory|can't allocate memory"):
            compiled(x, *weights)
        assert recorded
        recorded.clear()
        x = t.randn(3, 2)
        assert_accurate(compiled(x, *weights), exactly(mlp, x, *weights), slack=10)
        assert recorded
        recorded.clear()
