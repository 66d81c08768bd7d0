"""A pattern, an op and a kernel of one's own: the Snake activation, `x + sin²(ax) / a`.

Run this file, or `fusedk report examples/own_pattern.py:build`.
"""

import torch
from torch import Tensor, nn

import fusedk
from fusedk.extend import call, op, require, rule, tensor


@op
def snake(x: Tensor, alpha: Tensor) -> Tensor:
    return x + torch.sin(alpha * x) ** 2 / alpha


x, alpha = tensor("x"), tensor("alpha")


@rule(x + call(torch.ops.aten.sin.default, alpha * x) ** 2 / alpha, "snake")
def recognise_snake(x: Tensor, alpha: Tensor) -> Tensor:
    require(alpha.shape == x.shape[-1:], "alpha is not one value for each channel")
    return snake(x, alpha)


@snake.kernel("cpu")
def snake_in_one_buffer(x: Tensor, alpha: Tensor) -> Tensor:
    """Any callable will do: one that launches a Triton kernel, or a C++ extension's."""
    return torch.mul(x, alpha).sin_().square_().div_(alpha).add_(x)


class SnakeLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, width)
        self.alpha = nn.Parameter(torch.rand(width) + 0.5)

    def forward(self, x: Tensor) -> Tensor:
        x = self.project(x)
        return x + (x * self.alpha).sin().pow(2) / self.alpha


def build() -> tuple[nn.Module, Tensor]:
    return nn.Sequential(SnakeLayer(64), SnakeLayer(64)), torch.randn(8, 64)


if __name__ == "__main__":
    print(fusedk.explain_with(verify=True)(*build()))
