"""Operands of matrix products."""

import torch


def operands(rows, columns, depth, dtype=torch.bfloat16):
    x, weight = torch.randn(rows, depth), torch.randn(columns, depth) * depth**-0.5
    return x.to(dtype), weight.to(dtype), torch.randn(columns, dtype=dtype)


def stored(a, b, layout):
    a = a.t().contiguous() if layout[0] == "t" else a
    return a, b.t().contiguous() if layout[1] == "n" else b
