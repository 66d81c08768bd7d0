"""Reading a block-scaled GEMM's operands, and the recipe that gives their block sizes."""

from collections.abc import Sequence
from typing import Any

from fusedk.lowering.checks import expect
from fusedk.lowering.ops.blocks import EXPONENTS, Scaled

Recipe = Sequence[int] | None
RECIPES = ("recipe", "a_recipe", "b_recipe")


def with_recipe(
    a: Scaled, b: Scaled, recipe: Recipe, a_recipe: Recipe, b_recipe: Recipe
) -> tuple[Scaled, Scaled]:
    """Give both operands their block sizes, from `recipe` or from `a_recipe` and `b_recipe`."""
    expect(
        (a_recipe is None) == (b_recipe is None) and (recipe is None or a_recipe is None),
        "give either recipe, or both a_recipe and b_recipe",
    )
    given = {"recipe": (recipe, 3), "a_recipe": (a_recipe, 2), "b_recipe": (b_recipe, 2)}
    for name, (sizes, length) in given.items():
        valid = sizes is None or (len(sizes) == length and min(sizes) > 0)
        expect(valid, f"{name} is {sizes}, expected {length} sizes over 0")
    m, n, k = recipe or (1, 1 if b.scales.dtype == EXPONENTS else 128, 128)
    return a.with_block(*(a_recipe or (m, k))), b.with_block(*(b_recipe or (n, k)))


def operands_in(given: dict[str, Any], a_axes: int = 2, b_axes: int = 2) -> tuple[Scaled, Scaled]:
    """Read `a` and `b` from an op's arguments, each with K as its last axis."""
    layout = given.get("layout", "nt")
    a = Scaled.given("a", given["a"], given["a_scales"], a_axes).transposed(layout[0] == "t")
    b = Scaled.given("b", given["b"], given["b_scales"], b_axes).transposed(layout[1] == "n")
    return with_recipe(a, b, *map(given.get, RECIPES))


def check_operands(a: Scaled, b: Scaled) -> None:
    a.check("a")
    b.check("b")
    depths = a.shape[-1], b.shape[-1]
    expect(depths[0] == depths[1], "a sums over {} numbers, but b over {}".format(*depths))
