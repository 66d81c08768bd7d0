import pytest
import torch

from fusedk import ops
from fusedk.lowering.kernels.gemm.tiles import Tiling
from support.accuracy import assert_accurate, check
from support.tensors import BF16

KERNELS = ["schedule_groups", "gemm"]


def randn(*shape):
    return torch.randn(shape, dtype=BF16)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize("layout", ["nt", "nn"])
def test_contiguous(launches, policy, layout):
    groups = ints(2, -1, 0, -1, 2).repeat_interleave(ints(130, 254, 5, 123, 40))
    b = randn(3, 40, 24) if layout == "nt" else randn(3, 24, 40)
    check(ops.grouped_gemm, launches, KERNELS, randn(552, 24), b, randn(552, 40), groups, layout)


def test_prefix_sums(launches, policy):
    operands = randn(400, 24), randn(4, 40, 24), randn(400, 40)
    check(ops.prefix_grouped_gemm, launches, KERNELS, *operands, ints(0, 129, 129, 390))


@pytest.mark.parametrize("columns", [40, 13])
def test_masked(launches, policy, columns):
    operands = randn(4, 140, 72), randn(4, columns, 72), randn(4, 140, columns)
    check(ops.masked_grouped_gemm, launches, KERNELS, *operands, ints(140, 0, 1, 64), 16)


@pytest.mark.parametrize("adds", [False, True])
def test_along_the_sum(launches, policy, adds):
    out = torch.randn(4, 72, 40)
    operands = randn(520, 72), randn(520, 40), out, ints(0, 256, 128, 0)
    check(ops.k_grouped_gemm, launches, KERNELS, *operands, out if adds else None)


@pytest.mark.parametrize("tiling", [Tiling(128, 128, cluster=2), Tiling(64, 64, True)], ids=str)
def test_blocks_take_several_groups_of_different_depths(launches, force, tiling):
    force(tiling)
    operands = randn(512, 136), randn(512, 72), torch.randn(4, 136, 72), ints(128, 0, 256, 128)
    check(ops.k_grouped_gemm, launches, KERNELS, *operands)


def test_more_groups_than_the_scheduler_has_threads(launches):
    operands = randn(150, 3, 8), randn(150, 8, 8), randn(150, 3, 8)
    check(ops.masked_grouped_gemm, launches, KERNELS, *operands, torch.randint(4, (150,)).int())


@pytest.mark.parametrize(
    ("op", "sizes"),
    [
        (ops.prefix_grouped_gemm, [100, 257]),
        (ops.prefix_grouped_gemm, [200, 100]),
        (ops.grouped_gemm, [2] * 256),
        (ops.grouped_gemm, [0] * 100 + [1] * 156),
    ],
    ids=["past the end", "backwards", "no such group", "misaligned"],
)
def test_bad_groups_are_reported(launches, survives_failure, op, sizes):
    memory = torch.zeros(3, 256, 8, dtype=BF16)
    with pytest.raises(RuntimeError, match="a group"):
        op(randn(256, 8), randn(2, 8, 8), memory[1], ints(*sizes))
    assert not memory[::2].any()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_cuda_graph_follows_the_counts(launches):
    a, b, out, counts = randn(3, 200, 64), randn(3, 80, 64), randn(3, 200, 80), ints(1, 2, 3)
    ops.masked_grouped_gemm(a, b, out, counts)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ops.masked_grouped_gemm(a, b, out, counts)
    for given in ([200, 0, 70], [5, 129, 200]):
        counts.copy_(ints(*given))
        a.normal_()
        graph.replay()
        for group, count in enumerate(given):
            assert_accurate(out[group, :count], a[group, :count].double() @ b[group].double().T)
