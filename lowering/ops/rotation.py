"""Rotary position embedding: of one tensor, of queries and keys together, and in place."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.checks import expect_choice, expect_dtype
from fusedk.lowering.ops.definition import Op, P, R, op, results_in, saved_leaves
from fusedk.lowering.ops.overlap import expect_apart
from fusedk.lowering.ops.rotary_options import PAIRINGS_IN_PLACE, RotaryOptions

HEADS = ("x", "query", "key")  # The arguments that are rotated. They come first.


class _Rotation(Op[P, R]):
    """A rotation is linear, so its gradient is the same op with `backward`, and needs no heads.

    Where a table wants a gradient too, the reference is differentiated.
    """

    def __init__(self, reference: Callable[P, R]) -> None:
        super().__init__(reference, _layout, writes=())

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        given = self.bind(*inputs)
        ctx.transposes = not any(x.requires_grad for x in RotaryOptions.of(given).tables.values())
        if ctx.transposes:
            if "dtype" in given:
                given["dtype"] = given["x"].dtype
            given["backward"] = not given["backward"]
            inputs = tuple(x for name, x in given.items() if name not in HEADS)
        super()._save(ctx, inputs, output)

    def _gradients(self, overload: str, ctx: Any, *incoming: Tensor) -> tuple[Any, ...]:
        if not ctx.transposes:
            return super()._gradients(overload, ctx, *incoming)
        gradients = results_in(self.overload(overload)(*incoming, *saved_leaves(ctx)))
        return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


def _checked_heads(arguments: dict[str, Any]) -> list[Tensor]:
    rope = RotaryOptions.of(arguments)
    heads = {name: x for name in HEADS if (x := arguments.get(name)) is not None}
    for name, x in heads.items():
        rope.check(name, x)
    return list(heads.values())


def _layout(dtype: torch.dtype | None = None, **arguments: Any) -> Any:
    expect_dtype("dtype", dtype or torch.float32)
    results = tuple(torch.empty_like(x, dtype=dtype) for x in _checked_heads(arguments))
    return results if len(results) > 1 else results[0]


@_Rotation
def rotary(
    x: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    pairing: str = "halves",
    width: int | None = None,
    dtype: torch.dtype | None = None,
    angles: Tensor | None = None,
    last: bool = False,
    positions: Tensor | None = None,
    offsets: Tensor | None = None,
    boundaries: Tensor | None = None,
    column_cos: Tensor | None = None,
    column_sin: Tensor | None = None,
    out_of_range: str = "skip",
    backward: bool = False,
) -> Tensor:
    """RoPE: rotate each pair `(a, b)` of `width` channels to `(a·cos - b·sin, b·cos + a·sin)`.

    The other channels are copied. The CPU's kernel takes only `cos` and `sin` that broadcast, and
    neither `last` nor `backward`.

    - `cos`, `sin`: have an entry for each rotated channel or for each pair, in any float dtype.
    - `angles`: one table of angles, in place of those two. Its cosines and sines are good to 4e-7.
    - `pairing`: pair `i` is the channels `i` and `i + width / 2` with `"halves"` (NeoX), or `2i`
      and `2i + 1` with `"adjacent"` (GPT-J). `"adjacent_to_halves"` reads adjacent channels and
      stores halves.
    - `last`: the last `width` channels are rotated, and not the first.
    - `backward`: apply the transpose, which turns the result's gradient into that of `x`. Autograd
      does that for you.

    By default the tables broadcast, as `[s, 1, 1, entries]` does to an `x` of
    `[s, b, heads, width]`. A token's row of the tables can also be looked up:

    - `positions`, `offsets`: int64 or int32, with the first axes of `x`. Their sum is the row in
      tables of `[rows, entries]`.
    - `boundaries`: `x` is `[tokens, ...]`, and packed sequence `i` is from `boundaries[i]` to
      before `boundaries[i + 1]`. The row is the token's index in its sequence.
    - `column_cos`, `column_sin`: `x` is an image, `[b, height * columns, heads, width]`, and the
      tables are `[height, width / 2]` and `[columns, width / 2]`. The first half of the channels is
      rotated by the token's row, and the second by its column. Each half pairs within itself.
    - `out_of_range`: with `"skip"`, a token whose row is outside the tables, or that is in no
      sequence, is not rotated. With `"error"` it is an error, which on a GPU is a device-side
      assertion. `"wrap"` is the same, but negative positions first count from the end. Rewritten
      graphs use the last two, so they behave as eager does.
    """
    return RotaryOptions.of(locals()).apply(x, dtype)


@_Rotation
def rotary_pair(
    query: Tensor,
    key: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    pairing: str = "halves",
    width: int | None = None,
    angles: Tensor | None = None,
    last: bool = False,
    positions: Tensor | None = None,
    offsets: Tensor | None = None,
    boundaries: Tensor | None = None,
    column_cos: Tensor | None = None,
    column_sin: Tensor | None = None,
    out_of_range: str = "skip",
    backward: bool = False,
) -> tuple[Tensor, Tensor]:
    """`rotary` of two tensors in one launch. They may have different numbers of heads."""
    rope = RotaryOptions.of(locals())
    return rope.apply(query), rope.apply(key)


def _check_in_place(**arguments: Any) -> None:
    expect_choice("pairing", arguments["pairing"], PAIRINGS_IN_PLACE)
    _checked_heads(arguments)
    expect_apart(arguments, HEADS)


@op(_check_in_place, writes=["query", "key"], refuses_overlap=True)
def rotary_in_place(
    query: Tensor,
    key: Tensor | None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    pairing: str = "halves",
    width: int | None = None,
    angles: Tensor | None = None,
    last: bool = False,
    positions: Tensor | None = None,
    offsets: Tensor | None = None,
    boundaries: Tensor | None = None,
    column_cos: Tensor | None = None,
    column_sin: Tensor | None = None,
    out_of_range: str = "skip",
    backward: bool = False,
) -> None:
    """`rotary_pair`, stored in place. `key` may be `None`, and pairs cannot change their channels.

    Slices of one buffer may interleave, as below. If a written element has the address of any other
    element, the call raises a `ValueError`.

    ```python
    qkv, angles = torch.randn(5, 12, 64), torch.randn(100, 32)
    query, key, value = qkv.split([8, 2, 2], 1)
    ops.rotary_in_place(query, key, angles=angles, positions=torch.tensor([0, 1, 2, 0, 1]))
    ```
    """
    rope = RotaryOptions.of(locals())
    for x in (query,) if key is None else (query, key):
        x.copy_(rope.apply(x))
