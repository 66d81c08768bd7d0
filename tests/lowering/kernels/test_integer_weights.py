import pytest

from fusedk import ops
from support.accuracy import check
from support.integer_weights import INTEGERS, check_integers, int8_experts
from support.tables import each
from support.tensors import BF16, F16, F32


@each(**INTEGERS)
def test_each_format(launches, row):
    check_integers(launches, 3, BF16, *row)


@each(**INTEGERS)
def test_the_skinny_gemm_expands_each_format(launches, hopper, row):
    check_integers(launches, 20, BF16, *row)


@pytest.mark.parametrize(("tokens", "dtype"), [(1, F32), (16, F16)])
def test_other_rows(launches, tokens, dtype):
    check_integers(launches, tokens, dtype, *INTEGERS["nibbles_by_32"])


def test_experts_are_read_in_place(launches, own):
    check(ops.experts, launches, ["few_rows", "few_rows", "gather_rows"], **int8_experts(1, BF16))


def test_many_tokens_read_their_experts_as_stored(launches, own, hopper):
    kernels = ["sort_tokens", "gemm", "gemm", "gather_rows"]
    check(ops.experts, launches, kernels, **int8_experts(20, F16))
