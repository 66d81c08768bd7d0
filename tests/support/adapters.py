"""Linear layers with adapters, spelt as peft spells them."""

import torch
import torch.nn.functional as F
from torch import nn


class Adapted(nn.Module):
    def __init__(self, base, ranks=(8,), dtype=torch.float32, scale=2.0, dropout=0.0):
        super().__init__()
        self.base, self.scale, self.dropout = base.requires_grad_(False), scale, dropout
        sizes = [((rank, base.in_features), (base.out_features, rank)) for rank in ranks]
        self.downs, self.ups = (
            nn.ParameterList(torch.randn(x, dtype=dtype) * x[1] ** -0.5 / 2 for x in shapes)
            for shapes in zip(*sizes, strict=True)
        )

    def forward(self, x):
        result = self.base(x)
        dtype = result.dtype
        for down, up in zip(self.downs, self.ups, strict=True):
            x = x.to(down.dtype)
            dropped = F.dropout(x, self.dropout) if self.dropout else x
            result = result + F.linear(F.linear(dropped, down), up) * self.scale
        return result.to(dtype)


def adapted(inputs, outputs, base_dtype=torch.bfloat16, bias=False, **options):
    return Adapted(nn.Linear(inputs, outputs, bias, dtype=base_dtype), **options)


class AdaptedBlock(nn.Module):
    """A norm, a gated pair and a projection with its residual."""

    def __init__(self, width=64, hidden=136, layer=adapted, **options):
        super().__init__()
        self.gate, self.up = (layer(width, hidden, **options) for _ in range(2))
        self.down = layer(hidden, width, **options)

    def forward(self, x):
        h = F.rms_norm(x, x.shape[-1:], eps=1e-6)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Packed(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.in_features, self.out_features = inputs, outputs
        self.register_buffer("words", torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8))
        self.register_buffer(
            "scales", (torch.randint(1, 4, (outputs, inputs // 64)) / 64).to(torch.bfloat16)
        )

    def forward(self, x):
        numbers = torch.stack((self.words & 15, self.words >> 4), -1).to(x.dtype) - 8
        weight = numbers.view(*self.scales.shape, 64) * self.scales[..., None]
        return F.linear(x, weight.flatten(1))
