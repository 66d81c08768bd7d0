"""Seeded random pointwise functions, whose values stay moderate."""

import random

import torch
import torch.nn.functional as F

UNARY = [
    torch.neg,
    torch.abs,
    torch.sin,
    torch.cos,
    torch.tanh,
    torch.atan,
    torch.erf,
    torch.sigmoid,
    torch.relu,
    F.silu,
    F.gelu,
    F.elu,
    F.selu,
    F.mish,
    F.softplus,
    F.softsign,
    F.logsigmoid,
    F.hardswish,
    F.hardtanh,
    F.leaky_relu,
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: x.clamp(-0.7, 1.3),
    lambda x: x.tanh().exp(),
    lambda x: x.tanh().expm1(),
    lambda x: x.tanh().sinh(),
    lambda x: x.tanh().cosh(),
    lambda x: (x.tanh() * 0.9).asin(),
    lambda x: x.square().log1p(),
    lambda x: (x.abs() + 1).log2(),
    lambda x: (x.abs() + 0.5).sqrt(),
    lambda x: (x.square() + 1).rsqrt(),
    lambda x: (x.abs() + 1) ** -1.5,
    lambda x: 0.3 - x * 0.75,
]
BINARY = [
    torch.add,
    torch.sub,
    torch.maximum,
    torch.minimum,
    lambda x, y: x * y.tanh(),
    lambda x, y: x / (y.square() + 1),
    lambda x, y: torch.add(x, y, alpha=-0.5),
    lambda x, y: torch.lerp(x, y, 0.25),
    lambda x, y: torch.addcmul(x, x.tanh(), y, value=0.5),
    lambda x, y: torch.atan2(x, y.abs() + 0.5),
    lambda x, y: torch.where(y > 0, x * y.tanh(), y),
]


def random_function(seed, arity):
    """It uses its first argument, then each of the others, and some values twice."""
    draw = random.Random(seed)
    steps = [(draw.choice(BINARY), index) for index in range(1, arity)]
    steps += [(draw.choice(UNARY), None) for _ in range(draw.randint(1, 3))]
    steps += [(draw.choice(BINARY), 0)] * draw.randint(0, 1)
    draw.shuffle(steps)

    def function(*arguments):
        x = arguments[0]
        for call, index in steps:
            x = call(x) if index is None else call(x, arguments[index])
        return x

    return function
