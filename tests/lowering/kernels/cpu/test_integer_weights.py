import pytest

from fusedk import ops
from support.accuracy import FLOATS, check
from support.integer_weights import INTEGERS, check_integers, int8_experts
from support.tables import each


@each(**INTEGERS)
def test_each_format(launches, row):
    for tokens, dtype in zip((7, 1, 3), FLOATS, strict=True):
        check_integers(launches, tokens, dtype, *row)


@pytest.mark.parametrize("dtype", FLOATS)
def test_experts(launches, dtype):
    kernels = ["expert_rows", "expert_rows", "combine_rows"]
    check(ops.experts, launches, kernels, **int8_experts(7, dtype))
