"""Time single kernels beside their fastest peers, on a GPU. `--help` lists the suites."""

import argparse
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import product
from typing import Any

import hardware
import recurrences
import rotary
import sparse
import templates
import torch
import torch.nn.functional as F
from timing import Case, compare, compiled, random
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from fusedk import ops
from fusedk.lowering.ops import attention_for_backward, attention_gradients
from fusedk.lowering.ops.mxfp4 import dequantise

aten = torch.ops.aten
PRODUCTS = [
    (4096, 4096, 4096),
    (8192, 16384, 2048),
    (8192, 2048, 8192),
    (32768, 3072, 768),
    (4096, 7168, 16384),
    (128, 7168, 16384),
]
GROUPED = [(32, 512, 5760, 2880), (8, 4096, 4096, 7168), (128, 256, 1536, 2048)]
ATTENTION = [(4, 32, 2048, 64), (8, 16, 2048, 128), (2, 16, 8192, 128)]
EINSUMS = [
    ("bmk,bnk->mn", {"b": 4096, "m": 128, "n": 128, "k": 128}),
    *(
        (equation, {"b": batch, "h": 128, "r": 512, "d": 128})
        for equation in ("bhr,hdr->bhd", "bhd,hdr->bhr")
        for batch in (64, 4096)
    ),
    ("bikc,bkjc->bijc", {"b": 1, "i": 384, "j": 384, "k": 384, "c": 128}),
    ("bi,oij,bj->bo", {"b": 4096, "i": 256, "j": 256, "o": 256}),
]


def products() -> Iterator[Case]:
    for m, n, k in PRODUCTS:
        a, b, out = random(m, k), random(n, k), random(m, n)
        contenders = {"fusedk": ops.gemm, "cuBLAS": ops.vendor_gemm}
        runs = {name: partial(gemm, a, b, out) for name, gemm in contenders.items()}
        yield Case(f"{m} x {n} x {k}", 2 * m * n * k, runs)


def epilogues() -> Iterator[Case]:
    """The peer is Inductor: cuBLAS, then a pass of its own."""

    def activated(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
        return F.gelu(F.linear(x, weight, bias))

    def added(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
        return F.linear(x, weight, bias) + residual

    def gated(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
        gate, up = F.linear(x, weight).chunk(2, -1)
        return F.silu(gate) * up

    for m, n, k in PRODUCTS:
        inputs = random(m, k), random(n, k) * k**-0.5, random(n), random(m, n)
        for layer in (activated, added, gated):
            runs = {name: compiled(layer, *inputs, backend=name) for name in ("fusedk", "inductor")}
            yield Case(f"{m} x {n} x {k}, {layer.__name__}", 2 * m * n * k, runs)


def attention() -> Iterator[Case]:
    """fusedk is given a dense causal mask, and summarises it in the time measured."""
    for shape in ATTENTION:
        batch, heads, length, width = shape
        inputs = [random(*shape) for _ in range(3)]
        mask = torch.ones(length, length, dtype=torch.bool, device="cuda").tril()
        cudnn = sdpa_kernel(SDPBackend.CUDNN_ATTENTION)(F.scaled_dot_product_attention)
        runs = {
            "fusedk": partial(ops.attention, *inputs, mask),
            "cuDNN": partial(cudnn, *inputs, is_causal=True),
        }
        yield Case(str(shape), 2 * batch * heads * length**2 * width, runs)


def backward() -> Iterator[Case]:
    """Of `attention`. Work is counted as five products, though fusedk does seven."""
    for shape in ATTENTION:
        batch, heads, length, width = shape
        incoming, *inputs = (random(*shape) for _ in range(4))
        mask = torch.ones(length, length, dtype=torch.bool, device="cuda").tril()
        ours = attention_for_backward(*inputs, mask)[:2]
        result, log_sum_exp, *lengths, seed, offset, _ = aten._scaled_dot_product_cudnn_attention(
            *inputs, None, True, is_causal=True
        )
        kept = (result, log_sum_exp, seed, offset, None, *lengths, 0.0, True)
        runs = {
            "fusedk": partial(attention_gradients, incoming, *ours, *inputs, mask),
            "cuDNN": partial(
                aten._scaled_dot_product_cudnn_attention_backward, incoming, *inputs, *kept
            ),
        }
        yield Case(str(shape), 5 * batch * heads * length**2 * width, runs)


def masks() -> Iterator[Case]:
    """FlexAttention's block mask is made beforehand. fusedk's summary is in its time."""
    variants = {
        "window": (1024, None, False),
        "cap": (2**20, 50.0, False),
        "sinks": (2**20, None, True),
    }
    for shape in ATTENTION:
        inputs = [random(*shape) for _ in range(3)]
        for name, variant in variants.items():
            yield _masked_case(f"{shape}, {name}", inputs, *variant)


def _masked_case(
    name: str, inputs: list[Tensor], window: int, cap: float | None, sunk: bool
) -> Case:
    batch, heads, length, width = inputs[0].shape
    sinks = random(heads) if sunk else None

    def visible(_batch: Any, _head: Any, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key > query - window)

    def capped(score: Tensor, *_: Any) -> Tensor:
        return torch.tanh(score / cap) * cap

    def flex(query: Tensor, key: Tensor, value: Tensor, blocks: Any) -> Tensor:
        if sinks is None:
            return flex_attention(query, key, value, capped if cap else None, blocks)
        result, log_sum_exp = flex_attention(query, key, value, None, blocks, return_lse=True)
        return (result * torch.sigmoid(log_sum_exp - sinks[:, None])[..., None]).to(query.dtype)

    positions = torch.arange(length, device="cuda")
    mask = visible(0, 0, positions[:, None], positions)
    runs = {
        "fusedk": partial(ops.attention, *inputs, mask, sinks=sinks, soft_cap=cap),
        "FlexAttention": compiled(
            flex, *inputs, create_block_mask(visible, None, None, length, length)
        ),
    }
    return Case(name, 4 * batch * heads * int(mask.sum()) * width, runs)


def einsum() -> Iterator[Case]:
    """Work is the bytes of the operands."""
    for equation, sizes in EINSUMS:
        terms = equation.partition("->")[0].split(",")
        inputs = [random(*(sizes[label] for label in term)) for term in terms]
        runs = {
            name: compiled(lambda *args: torch.einsum(*args), equation, *inputs, backend=name)
            for name in ("fusedk", "inductor")
        }
        yield Case(f"{equation}, b {sizes['b']}", sum(x.nbytes for x in inputs), runs)


def rows() -> Iterator[Case]:
    """The peer copies the same tensor."""
    cases: dict[str, tuple[Tensor, Callable[[Tensor], Tensor]]] = {}
    for width in (768, 2048, 4096):
        x, weight = random(2**17 // width * 1024, width), random(width)
        cases[f"rms_norm, {width}"] = x, partial(ops.rms_norm, weight=weight)
        cases[f"layer_norm, {width}"] = x, partial(ops.layer_norm, weight=weight, bias=weight)
    for width in (64, 128):
        x, tables = random(8, 4096, 4096 // width, width), random(2, 4096, 1, width)
        cases[f"rotary, {width}"] = x, partial(ops.rotary, cos=tables[0], sin=tables[1])
    for name, (x, op) in cases.items():
        yield Case(name, 2 * x.nbytes, {"fusedk": partial(op, x), "copy": x.clone})


def grouped() -> Iterator[Case]:
    """Groups, and each one's product. Making the schedule is in fusedk's time."""
    for shape in GROUPED:
        groups, m, n, k = shape
        a, b, out = random(groups * m, k), random(groups, n, k), random(groups * m, n)
        offsets = m * torch.arange(groups + 1, dtype=torch.int32, device="cuda")
        ends, counts = offsets[1:].clone(), offsets.diff()
        batches = a.view(groups, m, k), b, out.view(groups, m, n)
        forms = {
            "contiguous": partial(
                ops.grouped_gemm, a, b, out, torch.repeat_interleave(counts).int()
            ),
            "prefix sums": partial(ops.prefix_grouped_gemm, a, b, out, ends),
            "masked": partial(ops.masked_grouped_gemm, *batches, counts),
            "offsets": partial(ops.expert_linear, a, offsets, b),
        }
        for form, run in forms.items():
            runs = {"fusedk": run, "torch": partial(torch._grouped_mm, a, b.mT, ends)}
            yield Case(f"{shape}, {form}", 2 * groups * m * n * k, runs)


def mxfp4() -> Iterator[Case]:
    """The experts of gpt-oss-20b, beside the same in bfloat16. Work is the weights read."""
    experts, chosen, width = 32, 4, 2880
    gate = {"gate": "interleaved", "activation": "gelu_sigmoid", "limit": 7.0, "up_offset": 1.0}
    formats: dict[str, dict[str, Tensor]] = {"MXFP4": {}, "bfloat16": {}}
    for name, rows in (("up", 2 * width), ("down", width)):
        shape = (experts, rows, width // 32, 16)
        blocks = torch.randint(256, shape, dtype=torch.uint8, device="cuda")
        scales = torch.randint_like(blocks[..., 0], 118, 122)
        formats["MXFP4"] |= {f"{name}_weight": blocks, f"{name}_scales": scales}
        formats["bfloat16"][f"{name}_weight"] = dequantise(blocks, scales, torch.bfloat16)
    for dtype, tokens in product((torch.bfloat16, torch.float32), (1, 2, 4)):
        x, weights = random(tokens, width).to(dtype), random(tokens, chosen)
        ids = torch.randperm(experts, device="cuda")[: tokens * chosen].view(tokens, chosen)
        run = partial(ops.experts, x, ids, weights, **gate)
        runs = {name: partial(run, **stored) for name, stored in formats.items()}
        yield Case(f"{tokens} x {dtype}", tokens * chosen * 3 * width**2, runs)


def _quantised(*shape: int, block: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """With the scales in the layouts that torch wants."""
    values, scales = ops.quantise(random(*shape), block)
    return values, scales.mT.contiguous().mT if block[0] == 1 else scales


def fp8() -> Iterator[Case]:
    """Blocks of 1 x 128 by 128 x 128."""
    for m, n, k in PRODUCTS:
        a, a_scales = _quantised(m, k, block=(1, 128))
        b, b_scales = _quantised(n, k, block=(128, 128))
        runs = {
            "fusedk": partial(ops.scaled_gemm, a, a_scales, b, b_scales, random(m, n)),
            "torch": partial(
                torch._scaled_mm, a, b.T, a_scales, b_scales.T, out_dtype=torch.bfloat16
            ),
        }
        yield Case(f"{m} x {n} x {k}", 2 * m * n * k, runs)


def grouped_fp8() -> Iterator[Case]:
    """The peer is our dense product of the same rows with one group's weight."""
    for groups, m, n, k in GROUPED:
        a, out = _quantised(groups * m, k, block=(1, 128)), random(groups * m, n)
        b = _quantised(groups, n, k, block=(128, 128))
        ids = torch.arange(groups, dtype=torch.int32, device="cuda").repeat_interleave(m)
        runs = {
            "contiguous": partial(ops.scaled_grouped_gemm, *a, *b, out, ids),
            "dense": partial(ops.scaled_gemm, *a, b[0][0], b[1][0], out),
        }
        yield Case(str((groups, m, n, k)), 2 * groups * m * n * k, runs)


SUITES = {
    "products": (products, "TFLOP/s"),
    "epilogues": (epilogues, "TFLOP/s"),
    "attention": (attention, "TFLOP/s"),
    "backward": (backward, "TFLOP/s"),
    "masks": (masks, "TFLOP/s"),
    "einsum": (einsum, "TB/s"),
    "indexer": (sparse.indexer, "TFLOP/s"),
    "paged": (sparse.paged, "TB/s"),
    "prenorm": (sparse.prenorm, "TB/s"),
    "delta-rule": (recurrences.forward, "tokens/us"),
    "delta-rule-training": (recurrences.both_passes, "tokens/us"),
    "latent": (recurrences.latent, "TB/s"),
    "rows": (rows, "TB/s"),
    "rotary": (rotary.forms, "TB/s"),
    "cache-write": (rotary.cache_write, "TB/s"),
    "paged-attention": (rotary.paged_attention, "TB/s"),
    "grouped": (grouped, "TFLOP/s"),
    "fp8": (fp8, "TFLOP/s"),
    "grouped-fp8": (grouped_fp8, "TFLOP/s"),
    "elementwise": (templates.elementwise, "TB/s"),
    "reductions": (templates.reductions, "TB/s"),
    "fp32-product": (templates.products, "TFLOP/s"),
    "mxfp4": (mxfp4, "weights/ps"),
    "float32": (hardware.in_float32, "TFLOP/s"),
    "tf32": (hardware.in_float32, "TFLOP/s"),
    "mma": (hardware.on_mma, "TFLOP/s"),
    "mma-attention": (partial(hardware.attention, torch.bfloat16), "TFLOP/s"),
}
SETTINGS = {
    "float32": partial(hardware.planned_as, "own"),
    "tf32": partial(hardware.planned_as, "own", "high"),
    "mma": partial(hardware.planned_as, "ampere"),
    "mma-attention": partial(hardware.planned_as, "ampere"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    torch._dynamo.config.recompile_limit = 64  # One function is compiled for many shapes.
    for name in parser.parse_args().suites:
        cases, unit = SUITES[name]
        with SETTINGS.get(name, nullcontext)():
            compare(name, unit, list(cases()))


if __name__ == "__main__":
    main()
