from dataclasses import replace
from itertools import accumulate

import pytest
import torch

from fusedk import ops
from fusedk.lowering.runtime.platform import runtime_for
from support.accuracy import assert_accurate, check
from support.indexer import FP8, ints, paged_cache, small_integers
from support.tensors import BF16, F16, F32, INF, NAN


@pytest.fixture
def folder(launches, policy, monkeypatch):
    """Of the kernel for aligned operands. With few multiprocessors, a block has several spans."""
    runtime = runtime_for(torch.empty(0).device)
    monkeypatch.setattr(runtime, "device", replace(runtime.device, multiprocessors=2))
    return "hopper" if policy == "own" and runtime.device.architecture.wgmma else "portable"


def operands(queries, heads, width, keys, dtype=FP8, batch=()):
    """Scales and weights have both signs."""
    return (
        small_integers(*batch, queries, heads, width, dtype=dtype),
        small_integers(*batch, keys, width, dtype=dtype),
        torch.randn(*batch, keys),
        torch.randn(*batch, queries, heads),
    )


def test_ranges(launches, folder):
    """They are empty, backwards, past both ends, and far from those of their neighbours."""
    starts, ends = ints(0, 3, 70, 90, -5, 0, 9, 9, 9), ints(1, 66, 70, 20, 200, 150, 0, 9, 140)
    given = operands(9, 64, 128, 150)
    logits = check(ops.indexer_logits, launches, [f"{folder}/indexer_logits"], *given, starts, ends)
    assert logits.isfinite().sum(1).tolist() == [1, 63, 0, 0, 150, 150, 0, 0, 131]


def test_batches_of_padded_heads_with_the_scale_last(launches, folder):
    given = operands(3, 5, 72, 70, BF16, batch=[2])
    check(ops.indexer_logits, launches, [f"{folder}/indexer_logits"], *given, scale_last=True)


def test_one_query_shares_its_keys_out(launches, folder):
    query, keys, _, weights = operands(1, 32, 16, 2100, F16)
    kernels = [f"{folder}/indexer_logits"]
    check(ops.indexer_logits, launches, kernels, query, keys, None, weights, ends=ints(500))
    assert launches[0].blocks > 1


def test_compact(launches, folder):
    given, starts, ends = operands(3, 8, 16, 200), ints(-2, 70, 190), ints(200, 75, 300)
    compact = ops.indexer_logits(*given, starts, ends, clean=False, max_keys=66)
    assert [launch.kernel for launch in launches] == [f"{folder}/indexer_logits"]
    whole = ops.indexer_logits.reference(*given).double()
    assert_accurate(compact[0, 2:], whole[0, :64])
    assert_accurate(compact[1, :5], whole[1, 70:75])
    assert_accurate(compact[2, :10], whole[2, 190:])


def test_mixed_dtypes_any_strides_and_many_heads(launches, own):
    query, keys, scales, weights = operands(2, 70, 37, 66)
    query, keys = query.to(F32).mT.contiguous().mT, keys.T.contiguous().T
    check(ops.indexer_logits, launches, ["portable/indexer_logits"], query, keys, scales, weights)


def test_nan_stays_in_its_row_and_column(launches, folder):
    query, keys, scales, weights = operands(3, 5, 72, 70, BF16)
    query[1, 4, 0] = keys[7, 71] = NAN
    logits = ops.indexer_logits(query, keys, scales, weights, scale_last=True)
    assert launches and logits[1].isnan().all() and logits[:, 7].isnan().all()
    assert logits.isnan().sum() == 70 + 2


@pytest.mark.parametrize("sizes", [(0, 2, 16, 5), (2, 0, 16, 5), (2, 2, 0, 5), (2, 2, 16, 0)])
def test_zero_sizes(launches, own, sizes):
    logits = ops.indexer_logits(*operands(*sizes))
    assert torch.equal(logits, torch.zeros(sizes[0], sizes[3]))


def schedule_by_hand(lengths, workers):
    counts = [-(-length // 256) for length in lengths]
    segments = [[b, i] for b, count in enumerate(counts) for i in range(count)]
    shares = (len(segments) // workers + (w < len(segments) % workers) for w in range(workers))
    return [[*segments, [len(lengths), 0]][first] for first in accumulate(shares, initial=0)]


@pytest.mark.parametrize(
    ("lengths", "workers"),
    [([0, 257, 0, 256, 1000, 0], 3), ([300], 5), ([], 2), (list(range(0, 7000, 100)), 132)],
    ids=["empty sequences", "spare workers", "no sequence", "several for a lane"],
)
def test_schedule(launches, lengths, workers):
    schedule = check(ops.indexer_schedule, launches, ["schedule_segments"], ints(*lengths), workers)
    assert schedule.tolist() == schedule_by_hand(lengths, workers)


class Paged:
    """Three sequences of up to five pages. What no query sees is NaN, or names no page."""

    def __init__(self, lengths):
        self.query, self.keys, self.scales, self.weights = operands(2, 16, 32, 320, batch=[3])
        self.lengths, longest = lengths, lengths.view(3, -1)[:, -1:]
        self.scales[torch.arange(320) >= longest] = NAN
        order = torch.randperm(15)
        pages = paged_cache(self.keys.view(15, 64, 32), self.scales.view(15, 64))
        self.cache = pages[order.argsort()]
        self.table = order.view(3, 5).int().masked_fill(64 * torch.arange(5) >= longest, 99)

    def logits(self, op=ops.paged_indexer_logits, **options):
        tensors = self.query, self.cache, self.weights.flatten(0, 1), self.lengths, self.table
        return op(*tensors, 330, **options)

    def assert_right(self, logits, ends):
        whole = ops.indexer_logits.reference(self.query, self.keys, self.scales, self.weights)
        for got, wanted, end in zip(logits, whole.flatten(0, 1), ends, strict=True):
            assert_accurate(got[:end], wanted[:end].double())


def test_paged(launches, folder):
    paged, ends = Paged(ints(257, 1, 320)), [256, 257, 0, 1, 319, 320]
    for logits in (paged.logits(), paged.logits(ops.paged_indexer_logits.reference)):
        paged.assert_right(logits, ends)
        assert torch.equal(logits == -INF, torch.arange(330) >= ints(*ends)[:, None])
    assert launches[-1].kernel == f"{folder}/indexer_logits"


def test_paged_with_a_length_for_each_query_under_any_schedule(launches, folder):
    paged = Paged(ints(5, 300, 0, 0, 64, 260).view(3, 2))
    wild = ints(1, 1, 2, 7, -1, -1, 0, 1, 9, 9, 0, 0).view(6, 2)
    for schedule in (ops.indexer_schedule(paged.lengths, 3), wild):
        paged.query = small_integers(3, 2, 16, 32)  # An earlier result must not pass for this one.
        paged.assert_right(paged.logits(schedule=schedule, clean=False), [5, 300, 0, 0, 64, 260])
        assert launches[-1].kernel == f"{folder}/indexer_logits"


def test_a_page_outside_the_cache_is_reported(launches, folder, survives_failure):
    paged = Paged(ints(257, 1, 320))
    paged.table[2, 3] = 15
    with pytest.raises(RuntimeError, match=r"a page is outside|the kernel stopped"):
        paged.logits()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_cuda_graph_follows_the_lengths(launches, own):
    paged = Paged(ints(320, 320, 320))
    paged.logits()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        logits = paged.logits()
    paged.lengths.copy_(ints(2, 300, 70))
    graph.replay()
    paged.assert_right(logits, [1, 2, 299, 300, 69, 70])
    assert logits.isfinite().sum(1).tolist() == [1, 2, 299, 300, 69, 70]
