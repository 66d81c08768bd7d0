"""Small models whose reports are known. The command line's tests name them as targets."""

import torch
from torch import nn

WIDTH, TOKENS, LAYERS = 16, 8, 3
HOSTILE = "<script>alert(1)</script>[red]\x1b[31m\"'&"


class Block(nn.Module):
    def __init__(self, axis):
        super().__init__()
        self.axis = axis
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        mixed = (q @ k.mT).softmax(self.axis) @ v
        return x + self.out(mixed)


class Stack(nn.Module):
    def __init__(self, *blocks, name="layers"):
        super().__init__()
        self.add_module(name, nn.Sequential(*blocks))

    def forward(self, x):
        return next(self.children())(x)


def sound(batch=2):
    return Stack(*(Block(-1) for _ in range(LAYERS))), torch.randn(batch, TOKENS, WIDTH)


def wrong_axis(name="layers"):
    return Stack(*(Block(1) for _ in range(LAYERS)), name=name), torch.randn(2, TOKENS, WIDTH)


def hostile():
    return wrong_axis(HOSTILE)


def pointwise():
    """An epilogue with a comparison, and more factors than a kernel reads."""

    def model(x, weight, *factors):
        y = nn.functional.linear(x, weight)
        y = torch.where(y < factors[0], y, factors[0])
        for factor in factors[1:]:
            y = y.tanh() * factor
        return y

    x, weight, factors = torch.randn(2, WIDTH), torch.randn(WIDTH, WIDTH), torch.randn(10, WIDTH)
    return model, (x, weight, *factors)


def without_values():
    with torch.device("meta"):
        return sound()
