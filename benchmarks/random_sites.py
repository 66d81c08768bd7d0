"""Seeded single sites of each kind, with odd sizes as well as round ones."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Site:
    name: str
    function: Callable[..., Tensor]
    arguments: list[Tensor]
    trains: bool


class _Draw(Random):
    """`shrink` divides the largest sizes, for a device that is slower."""

    def __init__(self, seed: int, device: str, shrink: int) -> None:
        super().__init__(seed)
        self.device, self.shrink = device, shrink
        self.trains = self.random() < 0.4
        narrow = [torch.bfloat16] * 3 + [torch.float16] if device == "cuda" else [torch.bfloat16]
        self.dtype = self.choice([*narrow, torch.float32])

    def size(self, least: int, most: int, multiple: int = 64) -> int:
        """Log-uniform. A third are left odd."""
        most = max(most // self.shrink, least)
        size = round(math.exp(self.uniform(math.log(least), math.log(most))))
        return size if self.random() < 1 / 3 or size < multiple else size // multiple * multiple

    def tensor(self, *shape: int, scale: float = 1.0, learnt: bool = True) -> Tensor:
        x = (torch.randn(shape, device=self.device) * scale).to(self.dtype)
        return x.requires_grad_(self.trains and learnt)

    def site(self, name: str, function: Callable[..., Tensor], *arguments: Tensor) -> Site:
        shapes = " ".join("x".join(map(str, x.shape)) for x in arguments)
        kind = f"{str(self.dtype).removeprefix('torch.')}{', backward' * self.trains}"
        return Site(f"{name} ({kind}) {shapes}", function, list(arguments), self.trains)


_EPILOGUES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "plain": lambda y, _: y,
    "gelu": lambda y, _: F.gelu(y),
    "residual": lambda y, other: other + y,
    "gated residual": lambda y, other: other + y * other[0],
}


def _product(draw: _Draw) -> Site:
    m, n, k = draw.size(1, 16384), draw.size(32, 16384), draw.size(32, 8192)
    name, is_stored_turned = draw.choice(list(_EPILOGUES)), draw.random() < 0.25

    def product(x: Tensor, weight: Tensor, bias: Tensor, other: Tensor) -> Tensor:
        return _EPILOGUES[name](F.linear(x, weight.T if is_stored_turned else weight, bias), other)

    weight = draw.tensor(*((k, n) if is_stored_turned else (n, k)), scale=k**-0.5)
    operands = draw.tensor(m, k), weight, draw.tensor(n), draw.tensor(m, n, learnt=False)
    return draw.site(f"product, {name}", product, *operands)


def _attention(draw: _Draw) -> Site:
    keys, width = draw.size(16, 4096), draw.choice([32, 40, 64, 72, 128])
    queries = draw.choice([keys, keys, keys, 1, draw.size(2, keys * draw.shrink)])
    batch = draw.size(1, max(16384 // keys, 1), 2)
    key_heads, group = draw.choice([2, 3, 8]), draw.choice([1, 1, 4])
    query = draw.tensor(batch, queries, key_heads * group, width)
    key, value = (draw.tensor(batch, keys, key_heads, width) for _ in range(2))
    places = torch.arange(keys, device=draw.device)
    behind = places[-queries:, None] - places
    lengths = torch.randint(1, keys + 1, (batch, 1, 1, 1), device=draw.device)
    masks: dict[str, Callable[[], list[Tensor]]] = {
        "no mask": list,
        "causal": list,
        "padding": lambda: [places < lengths],
        "window": lambda: [(behind >= 0) & (behind < max(keys // 4, 1))],
        "bias for each head": lambda: [draw.tensor(1, key_heads * group, queries, keys)],
        "bias for each row": lambda: [draw.tensor(batch, 1, queries, keys, learnt=False)],
    }
    name = draw.choice(list(masks))

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        k, v = (x.repeat_interleave(group, 1) if group > 1 else x for x in (k, v))
        y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=name == "causal")
        return y.transpose(1, 2).flatten(2)

    return draw.site(f"attention, {name}", attend, query, key, value, *masks[name]())


def _norm(draw: _Draw) -> Site:
    rows, width, outputs = draw.size(1, 32768), draw.size(32, 8192), draw.size(32, 1024)
    norm: Any = draw.choice([F.rms_norm, F.layer_norm])

    # Away from a product, fusedk leaves a norm to Inductor.
    def normed(x: Tensor, other: Tensor, scale: Tensor, weight: Tensor) -> Tensor:
        return F.linear(norm(x + other, (width,), scale), weight)

    operands = draw.tensor(rows, width), draw.tensor(rows, width), draw.tensor(width)
    return draw.site(norm.__name__, normed, *operands, draw.tensor(outputs, width))


def _experts(draw: _Draw) -> Site:
    tokens, count, k = draw.size(1, 4096), draw.choice([4, 8, 32, 60]), draw.choice([1, 2, 4])
    width, hidden = (max(draw.size(64, 2048) // 8 * 8, 8) for _ in range(2))
    draw.dtype = torch.bfloat16  # Torch's grouped product has no other.

    def mixture(x: Tensor, logits: Tensor, up: Tensor, down: Tensor) -> Tensor:
        weights, ids = logits.float().softmax(-1).topk(k)
        ordered, order = ids.flatten().sort()
        ends = torch.histc(ordered.float(), count, 0, count - 1).cumsum(0, dtype=torch.int32)
        gate, rest = torch._grouped_mm(x[order // k], up.mT, ends).chunk(2, -1)
        y = torch._grouped_mm(F.silu(gate) * rest, down.mT, ends) * weights.flatten()[order, None]
        return y[order.argsort()].view(tokens, k, -1).sum(1).to(x.dtype)

    layers = draw.tensor(count, 2 * hidden, width), draw.tensor(count, width, hidden)
    rows = draw.tensor(tokens, width, scale=width**-0.5)
    return draw.site(f"experts, top {k}", mixture, rows, draw.tensor(tokens, count), *layers)


def _loss(draw: _Draw) -> Site:
    rows, width, classes = draw.size(8, 8192), draw.size(64, 2048), draw.size(10, 131072)
    smoothing = draw.choice([0.0, 0.0, 0.1])

    def loss(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(x, weight).float(), labels, label_smoothing=smoothing)

    labels = torch.randint(classes, (rows,), device=draw.device)
    weight = draw.tensor(classes, width, scale=width**-0.5)
    return draw.site("loss", loss, draw.tensor(rows, width), weight, labels)


def site_for(seed: int, device: str, shrink: int = 1) -> Site:
    torch.manual_seed(seed)
    draw = _Draw(seed, device, shrink)
    return draw.choice([_product, _product, _attention, _attention, _norm, _experts, _loss])(draw)
