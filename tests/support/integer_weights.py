"""Cases for the kernels that read integer weights, on any device."""

import torch

from fusedk.lowering import ops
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
