"""Cases for the kernels that read integer weights, on any device."""

from functools import partial
from itertools import product

import torch

from fusedk.lowering import ops
from fusedk.lowering.ops.blocks import FP8
from fusedk.lowering.ops.codebooks import CODEBOOKS
from support.accuracy import assert_accurate, check
from support.tensors import BF16, F32

# The stored dtype, the packing, K, the scales' blocks, the dtype of the zeros, and other options.
INTEGERS = {
    "int8_rows": (torch.int8, None, 208, (1, 208), None, {}),
    "int8_blocks": (torch.int8, None, 96, (8, 32), torch.int8, {}),
    "bytes_in_words": (torch.int32, "bytes", 192, (1, 64), None, {"zero_point": 128}),
    "nibbles_by_32": (torch.uint8, "nibbles", 288, (1, 32), torch.uint8, {}),
    "nibbles_by_64": (torch.int32, "nibbles", 576, (1, 64), None, {"zero_point": 8}),
    "ragged": (torch.uint8, "high_nibbles_first", 352, (1, 128), F32, {}),
    "offsets": (torch.uint8, "nibbles", 256, (1, 256), BF16, {"zero_point": 8, "adds_zeros": True}),
}


def check_integers(launches, tokens, dtype, stored, packing, depth, block, zeros_dtype, options):
    """Against the numbers before they were packed."""
    outputs, bits = 40, 4 if packing and "nibbles" in packing else 8
    numbers = torch.randint(2**bits, (outputs, depth)) - (128 if packing is None else 0)
    elements = numbers.view(outputs, -1, 8 * stored.itemsize // bits)
    elements = elements.flip(-1) if packing == "high_nibbles_first" else elements
    weight = (elements << bits * torch.arange(elements.shape[-1])).sum(-1).to(stored)
    grid = (outputs // block[0], -(-depth // block[1]))
    scales = ((torch.rand(grid) + 0.5) / 2**bits / depth**0.5).to(dtype)
    zeros = zeros_dtype and torch.randint(16, grid).to(zeros_dtype)
    if options.get("adds_zeros"):
        zeros /= 300

    def spread(x):
        return x.double().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:, :depth]

    exact = (numbers - options.get("zero_point", 0)) * spread(scales)
    if zeros is not None:
        exact += spread(zeros) * (1 if options.get("adds_zeros") else -spread(scales))
    x, bias = torch.randn(tokens, depth, dtype=dtype), torch.randn(outputs, dtype=dtype)
    arguments = {"zeros": zeros, "packing": packing, **options}
    kernels = ["few_rows" if tokens <= 16 else "hopper/gemm"]
    got = check(ops.scaled_linear, launches, kernels, x, None, weight, scales, bias, **arguments)
    assert_accurate(got, x.double() @ exact.T + bias)


def int8_experts(tokens, dtype):
    """The arguments of `experts`, with a gate of its own."""
    layers = {}
    for name, shape in {"gate": (3, 32, 64), "up": (3, 32, 64), "down": (3, 48, 32)}.items():
        layers[f"{name}_weight"] = torch.randint(-128, 128, shape, dtype=torch.int8)
        layers[f"{name}_scales"] = ((torch.rand(*shape[:2], 1) + 0.5) / 600).to(dtype)
    routes = {"ids": torch.randint(3, (tokens, 2)), "weights": torch.rand(tokens, 2)}
    return {"x": torch.randn(tokens, 64, dtype=dtype), "activation": "silu", **routes, **layers}


def tiles_of(numbers):
    """What `torch._convert_weight_to_int4pack` gives with eight inner tiles."""
    if numbers.is_cuda:
        pairs = (numbers[:, ::2] << 4 | numbers[:, 1::2]).to(torch.uint8)
        return torch._convert_weight_to_int4pack(pairs, 8)
    outputs, depth = numbers.shape
    tiles = torch.zeros(outputs // 8, depth // 128, 32, 4, dtype=torch.int64)
    for lane, word, nibble in product(range(32), range(4), range(8)):
        k = 32 * word + 2 * (lane % 4) + [0, 8, 16, 24, 1, 9, 17, 25][nibble]
        tiles[:, :, lane, word] |= numbers[lane // 4 :: 8, k::128] << 4 * nibble
    return tiles.int()


def tiled_weight(outputs, depth, group):
    """The op's arguments, with K padded as torchao pads it, and the weight that they stand for."""
    numbers = torch.randint(16, (outputs, depth + 256))
    both = ((torch.rand(depth // group, outputs, 2) + 0.5) / 16 / depth**0.5).to(BF16)
    scales, zeros = both[..., 0].T, both[..., 1].T
    wide = (x.double().repeat_interleave(group, 1) for x in (scales, zeros))
    exact = (numbers[:, :depth] - 8) * next(wide) + next(wide)
    coding = {"zero_point": 8, "packing": "tiles", "adds_zeros": True}
    tiles = tiles_of(numbers)[:, : depth // 128]
    return {"weight": tiles, "scales": scales, "zeros": zeros, **coding}, exact


def codebook_weight(outputs, depth, packing, block, quantised=False):
    """The same for a codebook."""
    numbers, grid = torch.randint(16, (outputs, depth)), (outputs, depth // block)
    first, second = numbers[:, ::2], numbers[:, 1::2]
    data = first | second << 4 if packing == "e2m1" else first << 4 | second
    scales = (torch.rand(grid) + 0.5) / depth**0.5
    given = {"weight": data.to(torch.uint8), "scales": scales, "packing": packing}
    if quantised and packing == "e2m1":
        given |= {"scales": (scales * 99).to(FP8), "outer_scales": torch.tensor([0.003])}
        scales = given["scales"].float() * 0.003
    elif quantised:
        codes, table = torch.randint(256, grid), torch.randn(256)
        outer = (torch.rand(-(-codes.numel() // 256)) + 0.5) / depth**0.5
        given |= {"scales": codes.to(torch.uint8), "outer_scales": outer, "scale_codes": table}
        given["scale_offset"] = torch.tensor(0.01)
        scales = table[codes] * outer[torch.arange(codes.numel()).view(grid) // 256] + 0.01
    return given, torch.tensor(CODEBOOKS[packing])[numbers] * scales.double().repeat_interleave(
        block, 1
    )


OTHER_FORMATS = {
    "tiles_by_128": partial(tiled_weight, 40, 640, 128),
    "tiles_by_32": partial(tiled_weight, 24, 256, 32),
    "tiles_by_256": partial(tiled_weight, 136, 512, 256),
    "nf4": partial(codebook_weight, 40, 320, "nf4", 64),
    "nf4_twice_quantised": partial(codebook_weight, 72, 704, "nf4", 64, True),
    "fp4": partial(codebook_weight, 40, 128, "fp4", 32),
    "nvfp4": partial(codebook_weight, 40, 352, "e2m1", 16, True),
}
