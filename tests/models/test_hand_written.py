"""Small models in the spellings that people write."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from support.tables import each, in_both_settings
from support.zoo import randomise

WIDTH, HEADS, HEAD, CONTEXT, VOCABULARY = 32, 4, 8, 12, 50


def mlp():
    return nn.Sequential(
        nn.Linear(WIDTH, 48),
        nn.ReLU(inplace=True),
        nn.Dropout(0.1),
        nn.Linear(48, 48, bias=False),
        nn.LayerNorm(48),
        nn.Tanh(),
        nn.Linear(48, 10),
    )


class ClassicBlock(nn.Module):
    """Packed projections, a mask in a buffer, and GELU written out."""

    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.dropout = nn.Dropout(0.1)
        self.register_buffer("earlier", torch.ones(1, 1, CONTEXT, CONTEXT).tril())

    def forward(self, x):
        batch, length, width = x.size()
        parts = self.qkv(self.norms[0](x)).split(width, dim=2)
        q, k, v = (part.view(batch, length, HEADS, -1).transpose(1, 2) for part in parts)
        scores = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
        scores = scores.masked_fill(self.earlier[:, :, :length, :length] == 0, float("-inf"))
        mixed = self.dropout(F.softmax(scores, dim=-1)) @ v
        x = x + self.dropout(self.out(mixed.transpose(1, 2).contiguous().view_as(x)))
        h = self.up(self.norms[1](x))
        h = 0.5 * h * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (h + 0.044715 * h**3)))
        return x + self.down(h)


class RMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(WIDTH)), 1e-2

    def forward(self, x):
        rows = x.float()
        return (rows * torch.rsqrt(rows.pow(2).mean(-1, True) + self.eps)).type_as(x) * self.weight


class ModernBlock(nn.Module):
    """RMS norms, complex rotations, grouped heads and a gated MLP."""

    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(RMSNorm() for _ in range(2))
        self.q, self.out, self.gate, self.up, self.down = (
            nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(5)
        )
        self.k, self.v = (nn.Linear(WIDTH, 2 * HEAD, bias=False) for _ in range(2))
        self.register_buffer("angles", torch.rand(CONTEXT, 1, HEAD // 2) * 6)

    def rotated(self, x):
        angles = self.angles[: x.shape[1]].float()
        pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
        turned = pairs * torch.polar(torch.ones_like(angles), angles)
        return torch.view_as_real(turned).flatten(3).type_as(x)

    def forward(self, x):
        h = self.norms[0](x)
        q, k, v = (layer(h).unflatten(-1, (-1, HEAD)) for layer in (self.q, self.k, self.v))
        k, v = (y.repeat_interleave(2, dim=2).transpose(1, 2) for y in (self.rotated(k), v))
        mixed = F.scaled_dot_product_attention(
            self.rotated(q).transpose(1, 2), k, v, is_causal=True
        )
        x = x + self.out(mixed.transpose(1, 2).reshape(x.shape))
        h = self.norms[1](x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class EinsumBlock(nn.Module):
    """Bare parameters, every product an einsum, and a layer norm written out."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (
            nn.Parameter(torch.empty(HEADS, HEAD, WIDTH)) for _ in range(4)
        )
        self.up, self.down = (nn.Parameter(torch.empty(WIDTH, WIDTH)) for _ in range(2))
        self.gain, self.shift, self.bias = (nn.Parameter(torch.empty(WIDTH)) for _ in range(3))

    def forward(self, x):
        spread = torch.sqrt(x.var(dim=-1, keepdim=True, unbiased=False) + 1e-2)
        h = self.gain * (x - x.mean(dim=-1, keepdim=True)) / spread + self.shift
        q, k, v = (torch.einsum("btd,hcd->bthc", h, w) for w in (self.q, self.k, self.v))
        scores = torch.einsum("bqhc,bkhc->bhqk", q, k) / HEAD**0.5
        later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=x.device).triu(1)
        weights = scores.masked_fill(later, -1e9).softmax(-1)
        mixed = torch.einsum("bhqk,bkhc->bqhc", weights, v)
        x = x + torch.einsum("bthc,hcd->btd", mixed, self.out)
        h = F.gelu(torch.einsum("btd,df->btf", x, self.up) + self.bias)
        return x + torch.einsum("btf,fd->btd", h, self.down)


def gpt(block):
    head = nn.Linear(WIDTH, VOCABULARY, bias=False)
    return nn.Sequential(block(), block(), nn.LayerNorm(WIDTH), head)


CLASSIC = {"linear": 9, "layernorm": 5, "attention": 2}
MODERN = {"linear": 15, "rmsnorm": 4, "layernorm": 1, "rotary": 4, "attention": 2, "gated_mlp": 2}


def forward(model, x):
    return model(x)


@in_both_settings
@each(
    mlp=(mlp, {"linear": 3, "layernorm": 1}, {"tanh"}),
    classic=(lambda: gpt(ClassicBlock), CLASSIC, {"eq", "bitwise_not"}),
    modern=(lambda: gpt(ModernBlock), MODERN, {"to", "ones_like", "polar", "view_as_real"}),
    einsum=(
        EinsumBlock,
        {"einsum": 8, "layernorm": 1, "attention": 1},
        {"ones", "triu", "bitwise_not", "add", "relayout"},
    ),
)
def test_every_site_is_fused(t, row, kind, dynamic):
    build, sites, leftovers = row
    model = randomise(build()).to(t.device, kind["dtype"])
    with torch.set_grad_enabled(not dynamic):
        for length in (7, 5):
            t.run(forward, model, t.randn(3, length, WIDTH, **kind), dynamic=dynamic)
    assert (t.fused, t.missed, t.graphs) == (sites, [], 1 if dynamic else 2)
    assert set(t.others) <= leftovers
