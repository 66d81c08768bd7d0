"""The parameters of the templates. They change only the speed, and the order of a sum."""

from dataclasses import dataclass, fields
from typing import Literal, get_args

from fusedk.lowering.checks import expect, expect_choice

Fetch = Literal["strided", "contiguous", "staged"]


@dataclass(frozen=True)
class Config:
    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is int:
                positive = type(value) is int and value > 0
                expect(positive, f"{field.name} is {value!r}, expected a positive integer")
            else:
                expect_choice(field.name, value, get_args(Fetch))


@dataclass(frozen=True)
class Config1D(Config):
    """`groups` groups of `threads` threads share the elements, `vector` at a time."""

    vector: int
    threads: int
    groups: int
    fetch: Fetch = "strided"

    def in_2d(self) -> "Config2D":
        return Config2D(self.vector, self.threads, 1, self.groups, 1, self.fetch)


@dataclass(frozen=True)
class Config2D(Config):
    """x is the result's innermost axis, or the axes that are reduced; y is all the others."""

    vector: int
    threads_x: int
    threads_y: int
    groups_x: int
    groups_y: int
    fetch: Fetch = "strided"


@dataclass(frozen=True)
class ProductConfig(Config):
    """Each of `threads_m` by `threads_n` threads owns `outputs_m` by `outputs_n` results.

    `tile_k` of K is staged at a time, by `loaders_x` by `loaders_y` threads with x along a factor's
    contiguous axis, and unrolled by `unroll_k`. `depth` is the split-K count.
    """

    vector: int
    threads_m: int
    threads_n: int
    outputs_m: int
    outputs_n: int
    tile_k: int
    unroll_k: int
    loaders_x: int
    loaders_y: int
    depth: int = 1
    fetch_a: Fetch = "staged"
    fetch_b: Fetch = "staged"

    @property
    def tile_m(self) -> int:
        return self.threads_m * self.outputs_m

    @property
    def tile_n(self) -> int:
        return self.threads_n * self.outputs_n
