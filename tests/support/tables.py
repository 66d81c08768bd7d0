"""Tests that are tables of named functions."""

import pytest

from support.tensors import BF16, F32


def each(**rows):
    """Run the test for each row, which it receives as `row`."""
    return pytest.mark.parametrize("row", rows.values(), ids=rows.keys())


# Two runs cover what a rule can get wrong: gradients, and symbolic sizes with 16-bit rounding.
in_both_settings = pytest.mark.parametrize(
    ("kind", "dynamic"),
    [({"dtype": F32, "grad": True}, False), ({"dtype": BF16}, True)],
    ids=["training", "dynamic"],
)
