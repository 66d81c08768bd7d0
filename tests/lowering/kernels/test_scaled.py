import pytest
import torch

from fusedk.lowering import ops
from fusedk.lowering.kernels.gemm.tiles import Tiling
from fusedk.lowering.library.fp8.gemm import gapped_gemm, scaled_einsum, scaled_gemm
from fusedk.lowering.library.fp8.grouped import (
    scaled_grouped_gemm,
    scaled_k_grouped_gemm,
    scaled_masked_grouped_gemm,
    scaled_prefix_grouped_gemm,
)
from fusedk.lowering.ops.blocks import FP4, FP8
from fusedk.lowering.shapes import ceil_div
from support.accuracy import check
from support.tensors import BF16, F16, F32

pytestmark = pytest.mark.usefixtures("own")
GEMM, GROUPED, DECODE = ["gemm"], ["schedule_groups", "gemm"], ["decode_blocks"]


def operand(*shape, block=(1, 128), dtype=FP8, packed=False):
    """Small whole numbers, whose sums fp8 tensor cores keep exactly, and their scales."""
    *leading, rows, depth = shape
    counts = (*leading, ceil_div(rows, block[0]), ceil_div(depth, block[1]))
    scales = torch.rand(counts) + 0.5
    if packed:
        exponents = torch.randint(125, 129, (*counts[:-1], 4 * ceil_div(counts[-1], 4)))
        scales = exponents.to(torch.uint8).view(torch.int32)
    if dtype == FP4:
        return torch.randint(256, (*leading, rows, depth // 2), dtype=FP4) & 0xDD, scales
    return torch.randint(-4, 5, shape).to(dtype), scales


def weight(*shape, **options):
    return operand(*shape, **{"block": (128, 128)} | options)


def stored_transposed(pair):
    return [x.mT.contiguous() for x in pair]


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize(
    "tiling",
    [
        Tiling(128, 256, cluster=2),
        Tiling(256, 128),
        Tiling(128, 192),
        Tiling(128, 64, splits=2),
    ],
    ids=str,
)
def test_both_sides_of_every_tile_edge(launches, runtime, force, tiled, tiling):
    force(tiling)
    tiled = tiled if runtime.device.architecture.fp8_mma else "portable/gemm"
    m, n = tiling.rows * tiling.cluster + 1, tiling.columns + 8
    kernels = [tiled, *["sum_splits"] * (tiling.splits > 1 and tiled == "portable/gemm")]
    out = torch.empty(m, n, dtype=BF16)
    check(scaled_gemm, launches, kernels, *operand(m, 144), *weight(n, 144), out)


@pytest.mark.parametrize(
    ("a_block", "b_block"),
    [((1, 128), (1, 128)), ((1, 32), (1, 32)), ((128, 64), (1, 999)), ((999, 999), (32, 256))],
    ids=str,
)
def test_recipes_and_accumulation(launches, policy, a_block, b_block):
    operands = *operand(70, 272, block=a_block), *operand(72, 272, block=b_block)
    out = torch.randn(70, 72)
    check(scaled_gemm, launches, GEMM, *operands, out, "nt", out, None, a_block, b_block)


@pytest.mark.parametrize("layout", ["nn", "tn", "tt"])
def test_other_layouts_are_transposed_first(launches, layout):
    a, b = operand(20, 144), weight(130, 144)
    a, b = (
        stored_transposed(a) if layout[0] == "t" else a,
        stored_transposed(b) if layout[1] == "n" else b,
    )
    kernels = DECODE * (1 + (layout == "tn")) + GEMM
    check(scaled_gemm, launches, kernels, *a, *b, torch.empty(20, 130, dtype=F16), layout)


def test_fp4_is_packed_along_whichever_axis_is_contiguous(launches, policy):
    a, out = operand(20, 160, block=(1, 32), dtype=FP4, packed=True), torch.empty(20, 24)
    b = operand(160, 24, block=(32, 1), dtype=FP4)
    kernels = [*DECODE * 2, "unpack_scales", *GEMM]
    check(scaled_gemm, launches, kernels, *a, *b, out, "nn", recipe=(1, 1, 32))
    check(scaled_gemm, launches, kernels, *a, b[0].T, b[1].T, out, recipe=(1, 1, 32))


def test_an_odd_depth_and_none(launches):
    out = torch.randn(5, 9)
    check(scaled_gemm, launches, DECODE * 2 + GEMM, *operand(5, 133), *weight(9, 133), out)
    check(scaled_gemm, launches, GEMM, *operand(5, 0), *weight(9, 0), out, addend=out)
    check(scaled_gemm, launches, [], *operand(0, 16), *weight(9, 16), out[:0])


def test_groups_of_rows(launches, policy):
    a, b, out = operand(300, 144), weight(3, 136, 144), torch.randn(300, 136, dtype=BF16)
    groups = ints(2, -1, 0).repeat_interleave(ints(130, 126, 44))
    check(scaled_grouped_gemm, launches, GROUPED, *a, *b, out, groups)
    operands = *a, *stored_transposed(b), out, ints(0, 129, 290), "nn"
    check(scaled_prefix_grouped_gemm, launches, DECODE + GROUPED, *operands)
    a = operand(3, 100, 144)
    check(
        scaled_masked_grouped_gemm,
        launches,
        GROUPED,
        *a,
        *b,
        out.view(3, 100, -1),
        ints(100, 0, 7),
    )


@pytest.mark.parametrize(("layout", "packed"), [("tn", False), ("nt", False), ("tn", True)])
def test_groups_along_the_sum(launches, policy, layout, packed):
    lengths, out = [640, 0, 128], torch.randn(3, 24, 40)

    def stored(rows):
        parts = [operand(rows, n, packed=packed) for n in lengths if n]
        x, scales = (
            torch.cat([x.view(torch.uint8) for x in part], 1) for part in zip(*parts, strict=True)
        )
        x, scales = x.view(FP8), scales.view(parts[0][1].dtype)
        if layout == "tn":
            return stored_transposed((x, scales))
        return torch.cat([part.view(torch.uint8).flatten() for part, _ in parts]).view(FP8), scales

    kernels = DECODE * 2 + ["unpack_scales"] * 2 * packed + GROUPED
    operands = *stored(24), *stored(40), out, ints(*lengths), out, lengths, layout
    check(scaled_k_grouped_gemm, launches, kernels, *operands)


def test_the_three_einsums(launches):
    def tokens_first(pair):
        return [x.transpose(0, 1).contiguous() for x in pair]

    a, b, out = tokens_first(operand(2, 20, 144)), weight(2, 136, 144), torch.randn(20, 2, 136)
    check(scaled_einsum, launches, GEMM, "bhr,hdr->bhd", *a, *b, out, out)
    check(scaled_einsum, launches, DECODE + GEMM, "bhd,hdr->bhr", *a, *stored_transposed(b), out)
    a, b = ([x.permute(2, 0, 1).contiguous() for x in operand(2, n, 144)] for n in (24, 40))
    check(
        scaled_einsum,
        launches,
        DECODE * 2 + GEMM,
        "bhd,bhr->hdr",
        *a,
        *b,
        torch.empty(2, 24, 40),
    )


@pytest.mark.parametrize(
    ("splits", "kernels"), [((128, 64, 128), GEMM * 2), ((40, 8, 24), [*GEMM, *["copy_rows"] * 2])]
)
def test_gaps_keep_their_contents(launches, splits, kernels):
    operands = *operand(20, 144), *weight(3 * (splits[0] + splits[2]), 144)
    check(
        gapped_gemm,
        launches,
        kernels,
        *operands,
        torch.randn(20, 3 * sum(splits), dtype=BF16),
        splits,
    )


@pytest.mark.parametrize("block", [(128, 128), (1, 999)], ids=str)
def test_a_layer_of_quantised_rows(launches, policy, block):
    x, (w, scales) = operand(70, 256, block=(1, block[1])), weight(272, 256, block=block)
    bias, residual = torch.randn(272, dtype=BF16), torch.randn(70, 272, dtype=BF16)
    check(ops.scaled_linear, launches, GEMM, *x, w, scales / 99, bias, "gelu", residual, BF16)
    gate = {"gate_weight": weight(272, 256)[0], "gate_scales": scales / 50}
    check(ops.scaled_linear, launches, GEMM, *x, w, scales / 99, bias, "silu", None, BF16, **gate)


def test_the_gate_quantises_its_own_result(launches, force, hopper):
    x, (up, scales), gate = operand(140, 256), weight(256, 256), weight(256, 256)[0]

    def layer():
        options = {
            "activation": "silu",
            "dtype": BF16,
            "gate_weight": gate,
            "gate_scales": scales / 50,
        }
        return ops.quantise(ops.scaled_linear(*x, up, scales, **options))

    force(Tiling(128, 256))
    apart = layer()
    launches.clear()
    fused = torch.compile(layer, backend="fusedk", options={"remainder": "aten"})()
    assert [launch.kernel for launch in launches] == ["hopper/gemm"]
    assert all(torch.equal(a.float(), b.float()) for a, b in zip(fused, apart, strict=True))


def test_experts_of_quantised_rows(launches):
    x, w = operand(40, 144, block=(1, 999)), weight(3, 24, 144, block=(1, 999))
    check(ops.scaled_expert_linear, launches, GROUPED, *x, ints(0, 30, 30, 40), *w, BF16)


@pytest.mark.parametrize(
    ("stored", "block", "dtype"),
    [
        (FP8, (1, 999), BF16),
        (FP8, (128, 128), F16),
        (torch.int8, (1, 64), BF16),
        (torch.int8, (1, 32), F32),
        (FP4, (1, 32), BF16),
    ],
    ids=str,
)
@pytest.mark.parametrize("tokens", [1, 9, 20, 130])
def test_wide_rows_meet_stored_weights(launches, runtime, stored, block, dtype, tokens):
    w, scales = weight(136, 320, block=block, dtype=stored)
    if stored == FP4:
        w, scales = w.view(136, 10, 16), (scales * 4 + 120).to(torch.uint8)
    else:
        w = torch.randint(-128, 127, w.shape).to(stored)
    x, bias = torch.randn(tokens, 320, dtype=dtype), torch.randn(136, dtype=dtype)
    has = runtime.device.architecture
    expands, only_mma = dtype != F32 and has.tensor_cores, has.tensor_cores and not has.wgmma
    split = ["split_terms"] * 2 * has.tensor_cores + GEMM + ["sum_splits"] * only_mma
    is_few = tokens < 20 or (tokens == 20 and expands and only_mma)
    kernels = ["few_rows"] if is_few else GEMM if expands else DECODE + split
    check(ops.scaled_linear, launches, kernels, x, None, w, scales, bias)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_cuda_graph_follows_the_counts(launches):
    operands = *operand(3, 200, 256), *weight(3, 136, 256)
    out, wanted, counts = *torch.zeros(2, 3, 200, 136, dtype=BF16), ints(1, 2, 3)
    scaled_masked_grouped_gemm(*operands, out, counts)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        scaled_masked_grouped_gemm(*operands, out, counts)
    for given in ([200, 0, 70], [5, 129, 200]):
        counts.copy_(ints(*given))
        out.zero_(), wanted.zero_(), graph.replay()
        scaled_masked_grouped_gemm.reference(*operands, wanted, counts)
        torch.testing.assert_close(out, wanted, rtol=1e-2, atol=1e-2)
