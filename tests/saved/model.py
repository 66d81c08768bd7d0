"""The model of the saved reports. They name its lines, so add to it only at the end."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.RMSNorm(64), nn.Linear(64, 128), nn.Linear(128, 64)

    def forward(self, x):
        x = x + self.down(nn.functional.gelu(self.up(self.norm(x))))
        torch._dynamo.graph_break()
        return (x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 1e-6)).cumsum(-1)


def build():
    return Block(), torch.randn(4, 64)
