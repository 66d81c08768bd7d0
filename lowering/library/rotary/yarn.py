"""YaRN: RoPE whose slow pairs are stretched over a longer context."""

import math
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.checks import expect, expect_tensor, expect_writable
from fusedk.lowering.ops.definition import op
from fusedk.lowering.ops.products import linear
from fusedk.lowering.ops.rotation import rotary

PARAMETERS = ("base", "yarn_scale", "yarn_offset", "interpolation_scale")
# Pairs that turn more often than this in the original context keep their speed; those that turn
# less often than that are stretched in full.
_FAST_TURNS, _SLOW_TURNS = 32, 1


def yarn_parameters(head_width: int, base: float, stretch: float, context: int) -> dict[str, float]:
    """The keyword arguments of `yarn_rotate` for a model whose `context` YaRN has stretched.

    `stretch` is YaRN's factor.
    """
    expect(base > 1 and stretch >= 1, "yarn_parameters: base must be over 1, and stretch 1 or more")
    expect(head_width > 0 and context > 0, "yarn_parameters: head_width and context must be over 0")
    low, high = (
        head_width / 2 * math.log(context / (2 * math.pi * turns), base)
        for turns in (_FAST_TURNS, _SLOW_TURNS)
    )
    values = (float(base), 1 / (high - low), -low / (high - low), 1 / stretch)
    multiplier = 1 + 0.1 * math.log(stretch)
    return dict(zip(PARAMETERS, values, strict=True)) | {"yarn_multiplier": multiplier}


def frequencies(
    width: int, base: float, yarn_scale: float, yarn_offset: float, interpolation_scale: float
) -> list[float]:
    """The angle by which each pair turns from one position to the next."""
    ramps = (min(max(i * yarn_scale + yarn_offset, 0), 1) for i in range(width // 2))
    return [
        base ** (-2 * i / width) * (1 - r + r * interpolation_scale) for i, r in enumerate(ramps)
    ]


def _rotated(heads: Tensor, token_offset: int, multiplier: float, *parameters: float) -> Tensor:
    """Rotate [token, head, channel]. Angles are float64: float32 errs by 0.01 at position 1e5."""
    options: dict[str, Any] = {"dtype": torch.float64, "device": "cpu"}
    positions = torch.arange(heads.shape[0], **options) + token_offset
    speeds = torch.tensor(frequencies(heads.shape[2], *parameters), **options)
    angles = positions[:, None, None] * speeds
    cos, sin = ((multiplier * x).float().to(heads.device) for x in (angles.cos(), angles.sin()))
    return rotary.reference(heads, cos, sin, "adjacent")


def _check_heads(columns: Any, query_heads: int, key_heads: Any, **given: Any) -> Any:
    """Check the heads and YaRN's parameters, and return the width of a head."""
    expect(query_heads > 0 and key_heads > 0, "there must be at least one head of each kind")
    heads = query_heads + 2 * key_heads
    expect(
        columns > 0 and columns % (2 * heads) == 0,
        f"{columns} channels are not {query_heads} + 2 · {key_heads} heads of an even width",
    )
    expect(given["token_offset"] >= 0, f"token_offset is {given['token_offset']}, below 0")
    finite = all(-math.inf < given[name] < math.inf for name in PARAMETERS)
    expect(finite and given["base"] > 0, "the parameters must be finite, and base over 0")
    return columns // heads


def _check_rotate(qkv: Tensor, **given: Any) -> None:
    expect_tensor("qkv", qkv, ["tokens", "channels"])
    _check_heads(qkv.shape[1], **given)
    expect_writable("qkv", qkv)


def rotated_heads(qkv: Tensor, query_heads: int, key_heads: int) -> Tensor:
    """The queries and keys in `qkv`, as [token, head, channel]."""
    heads = query_heads + 2 * key_heads
    return qkv.view(qkv.shape[0], heads, qkv.shape[1] // heads)[:, : heads - key_heads]


@op(_check_rotate, writes=["qkv"], traceable=False)
def yarn_rotate(
    qkv: Tensor,
    query_heads: int,
    key_heads: int,
    token_offset: int,
    base: float,
    yarn_scale: float = 0.0,
    yarn_offset: float = 0.0,
    interpolation_scale: float = 1.0,
    yarn_multiplier: float = 1.0,
) -> None:
    """Rotate adjacent channels of the queries and keys in `qkv`, in place, with YaRN's angles.

    `qkv` is `[tokens, (query_heads + 2 * key_heads) * width]`, and token `t` is at position
    `p = token_offset + t`. Pair `i` is rotated by the angle below, and is then multiplied by
    `yarn_multiplier`.

        r = clamp(i * yarn_scale + yarn_offset, 0, 1)
        angle = p * base ** (-2 * i / width) * (1 - r + r * interpolation_scale)
    """
    heads = rotated_heads(qkv, query_heads, key_heads)
    parameters = (base, yarn_scale, yarn_offset, interpolation_scale)
    heads.copy_(_rotated(heads, token_offset, yarn_multiplier, *parameters))


def _qkv_layout(
    x: Tensor, weight: Tensor, bias: Tensor | None, cache: Tensor, **given: Any
) -> Tensor:
    expect_tensor("x", x, ["tokens", "channels"])
    columns = linear.layout(linear.bind(x, weight, bias)).shape[1]
    expect_tensor("cache", cache, ["heads", "slots", 2, "width"], [x.dtype])
    width = _check_heads(columns, key_heads=cache.shape[0], **given)
    expect(cache.shape[3] == width, f"cache has heads {cache.shape[3]} wide, expected {width}")
    end = given["token_offset"] + x.shape[0]
    expect(end <= cache.shape[1], f"the tokens end at slot {end}, but cache has {cache.shape[1]}")
    expect_writable("cache", cache)
    return x.new_empty(x.shape[0], given["query_heads"] * width)


@op(_qkv_layout, writes=["cache"], traceable=False)
def fused_qkv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cache: Tensor,
    query_heads: int,
    token_offset: int,
    base: float,
    yarn_scale: float = 0.0,
    yarn_offset: float = 0.0,
    interpolation_scale: float = 1.0,
    yarn_multiplier: float = 1.0,
) -> Tensor:
    """`linear`, then `yarn_rotate`. Returns the queries, and stores the keys and values.

    `cache` is `[key_heads, slots, 2, width]`. The token at position `p` has its keys stored at
    `cache[:, p, 0]` and its values at `cache[:, p, 1]`.
    """
    qkv, (key_heads, _, _, width) = linear.reference(x, weight, bias), cache.shape
    parameters = (base, yarn_scale, yarn_offset, interpolation_scale, yarn_multiplier)
    yarn_rotate.reference(qkv, query_heads, key_heads, token_offset, *parameters)
    new = qkv[:, query_heads * width :].unflatten(1, (2, key_heads, width))
    cache.narrow(1, token_offset, x.shape[0]).copy_(new.permute(2, 0, 1, 3))
    return qkv[:, : query_heads * width]
