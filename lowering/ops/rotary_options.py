"""The options that all rotary ops share: what they mean, and which of them go together."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.checks import (
    INDICES,
    expect,
    expect_broadcasts,
    expect_choice,
    expect_dtype,
    expect_rows,
    expect_tensor,
)
from fusedk.lowering.ops.indices import segment_ids

# Whether the two channels of a pair are neighbours, in the input and in the result.
PAIRINGS = {"halves": (False, False), "adjacent": (True, True), "adjacent_to_halves": (True, False)}
# In place, any other pairing would have one thread store where another has yet to read.
PAIRINGS_IN_PLACE = ("halves", "adjacent")


@dataclass(frozen=True)
class RotaryOptions:
    """How RoPE rotates the rows of a tensor. `rotary` describes each field."""

    cos: Tensor | None = None
    sin: Tensor | None = None
    pairing: str = "halves"
    width: int | None = None
    angles: Tensor | None = None
    last: bool = False
    positions: Tensor | None = None
    offsets: Tensor | None = None
    boundaries: Tensor | None = None
    column_cos: Tensor | None = None
    column_sin: Tensor | None = None
    out_of_range: str = "skip"
    backward: bool = False

    @staticmethod
    def of(arguments: Mapping[str, Any]) -> "RotaryOptions":
        return RotaryOptions(
            **{name: x for name, x in arguments.items() if name in RotaryOptions.__annotations__}
        )

    @property
    def tables(self) -> dict[str, Tensor]:
        return self._given("cos", "sin", "angles", "column_cos", "column_sin")

    @property
    def looks_up(self) -> bool:
        return self.positions is not None or self.boundaries is not None

    @property
    def is_image(self) -> bool:
        return self.column_cos is not None

    @property
    def is_plain(self) -> bool:
        """Whether it rotates the first channels forward, by cosines and sines that broadcast."""
        special = self.last or self.backward or self.looks_up or self.is_image
        return self.angles is None and not special

    @property
    def adjacent(self) -> tuple[bool, bool]:
        """Whether a pair's channels are neighbours where they are read, and where stored."""
        before, after = PAIRINGS[self.pairing]
        return (after, before) if self.backward else (before, after)

    def rotated(self, x: Tensor) -> int:
        return x.shape[-1] if self.width is None else self.width

    def _given(self, *names: str) -> dict[str, Tensor]:
        return {name: x for name in names if (x := getattr(self, name)) is not None}

    def check(self, name: str, x: Tensor) -> None:
        expect_rows(name, x)
        expect_choice("pairing", self.pairing, PAIRINGS)
        expect_choice("out_of_range", self.out_of_range, ("skip", "error", "wrap"))
        sources = (["cos", "sin"], ["angles"], ["cos", "sin", "column_cos", "column_sin"])
        expect(
            list(self.tables) in sources,
            f"the tables are {list(self.tables)}, expected one of {list(sources)}",
        )
        ways = list(self._given("positions", "boundaries", "column_cos"))
        expect(len(ways) < 2, f"{' and '.join(ways)} do not go together")
        expect(self.offsets is None or self.positions is not None, "offsets need positions")
        width = self._image_width(name, x) if self.is_image else self.rotated(x)
        expect(
            width % 2 == 0 and 0 < width <= x.shape[-1],
            f"width is {width}, expected an even number from 2 to {x.shape[-1]}, that of {name}",
        )
        self._check_tables(x, width)
        self._check_indices(name, x)

    def _image_width(self, name: str, x: Tensor) -> int:
        expect(self.width is None and not self.last, "an image takes neither width nor last")
        for label, table in self.tables.items():
            expect_tensor(label, table, ["rows", "entries"])
        height, _, width, _ = (table.shape[0] for table in self.tables.values())
        expect_tensor(name, x, ["batch", height * width, "heads", "channels"])
        expect(x.shape[3] % 4 == 0, f"each half of {name} has an odd width")
        return x.shape[3] // 2

    def _check_tables(self, x: Tensor, width: int) -> None:
        entries = None
        for name, table in self.tables.items():
            expect_rows(name, table)
            if entries is None:
                entries = width if table.shape[-1] == width else width // 2
            expect(
                table.shape[-1] == entries,
                f"{name} has {table.shape[-1]} entries a row; all tables need one for each of the "
                f"{width} rotated channels, or all one for each pair",
            )
            if self.looks_up or self.is_image:
                cosines = self.tables[name.replace("sin", "cos")]
                expect_tensor(name, table, [cosines.shape[0], entries])
                expect(table.shape[0] > 0, f"{name} has no rows")
            else:
                expect_broadcasts(name, table, [*x.shape[:-1], entries])

    def _check_indices(self, name: str, x: Tensor) -> None:
        if self.positions is not None:
            for label, index in self._given("positions", "offsets").items():
                expect_dtype(label, index.dtype, INDICES)
                expect_dtype(label, index.dtype, [self.positions.dtype])
                expect_broadcasts(label, index, x.shape[:-1][: index.ndim])
        if self.boundaries is not None:
            expect_tensor("boundaries", self.boundaries, ["sequences + 1"], INDICES)
            expect(self.boundaries.shape[0] > 0, "boundaries is empty, expected at least a 0")
            expect(x.ndim > 1, f"{name} has no axis of tokens")

    def as_image(self, x: Tensor) -> Tensor:
        """View `x` as [batch, row, column, head, channel]."""
        sizes = [table.shape[0] for table in self._given("cos", "column_cos").values()]
        return torch.unflatten(x, 1, sizes)

    def image_halves(self) -> tuple["RotaryOptions", "RotaryOptions"]:
        """Return the options for each half of an image's channels: by row, then by column."""
        cos, sin, column_cos, column_sin = (table[:, None] for table in self.tables.values())
        plain = replace(self, column_cos=None, column_sin=None)
        down = replace(plain, cos=cos[:, None], sin=sin[:, None])
        return down, replace(plain, cos=column_cos, sin=column_sin)

    def apply(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or x.dtype
        if self.is_image:
            halves = zip(self.image_halves(), self.as_image(x).chunk(2, -1), strict=True)
            return torch.cat([rope.apply(half, dtype) for rope, half in halves], -1).flatten(1, 2)
        tables, found = list(self.tables.values()), None
        if self.looks_up:
            tables, found = self._looked_up(tables, x)
        if self.angles is not None:
            tables = [tables[0].float().cos(), tables[0].float().sin()]
        width, rest = self.rotated(x), x.shape[-1] - self.rotated(x)
        y = self._rotate(x.narrow(-1, rest if self.last else 0, width).float(), *tables).to(dtype)
        if rest != 0:
            parts = (x[..., :rest].to(dtype), y) if self.last else (y, x[..., width:].to(dtype))
            y = torch.cat(parts, -1)
        return y if found is None else torch.where(found[..., None], y, x.to(dtype))

    def _looked_up(self, tables: list[Tensor], x: Tensor) -> tuple[list[Tensor], Tensor | None]:
        """Gather each token's row of the tables. With "skip", also say which tokens have one."""
        if self.boundaries is not None:
            rows = per_row(_within_sequences(self.boundaries, x.shape[0]), x)
            rows = rows.where(rows >= 0, tables[0].shape[0])
        else:
            indices = [per_row(i, x).long() for i in self._given("positions", "offsets").values()]
            rows = sum(indices[1:], indices[0])
        if self.out_of_range == "wrap":
            return [table[rows[None]][0] for table in tables], None
        if self.out_of_range == "error":
            return [torch.embedding(table, rows) for table in tables], None
        nearest = rows.clamp(0, tables[0].shape[0] - 1)
        return [torch.embedding(table, nearest) for table in tables], nearest == rows

    def _rotate(self, head: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        adjacent_in, adjacent_out = self.adjacent

        def members(channels: Tensor, adjacent: bool) -> tuple[Tensor, ...]:
            if channels.shape[-1] != head.shape[-1]:
                return channels, channels
            return channels.unflatten(-1, (-1, 2)).unbind(-1) if adjacent else channels.chunk(2, -1)

        def channels(first: Tensor, second: Tensor) -> Tensor:
            pair = (first, second)
            return torch.stack(pair, -1).flatten(-2) if adjacent_out else torch.cat(pair, -1)

        a, b = members(head, adjacent_in)
        if adjacent_in == adjacent_out and cos.shape[-1] == head.shape[-1] and not self.backward:
            return head * cos + channels(-b, a) * sin  # Inductor makes one loop of this form.
        (cos_a, cos_b), (sin_a, sin_b) = (members(t, PAIRINGS[self.pairing][0]) for t in (cos, sin))
        if self.backward:
            sin_a, sin_b = -sin_b, -sin_a
        return channels(a * cos_a - b * sin_a, b * cos_b + a * sin_b)


def per_row(index: Tensor, x: Tensor) -> Tensor:
    """Append unit axes to `index`, which has the first axes of `x`, so it broadcasts over rows."""
    return index[(..., *[None] * (x.ndim - 1 - index.ndim))]


def _within_sequences(boundaries: Tensor, tokens: int) -> Tensor:
    """How far each token is from the start of its sequence; -1 if it is in none."""
    token = torch.arange(tokens, device=boundaries.device)
    starts = boundaries.long()
    start = starts[segment_ids(starts, tokens) - 1]
    return torch.where((token >= starts[0]) & (token < starts[-1]), token - start, -1)
