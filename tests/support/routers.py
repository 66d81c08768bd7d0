"""Cases for the kernels that choose experts by their shares, on any device."""

import torch

from fusedk.lowering import ops
from support.accuracy import assert_accurate
from support.tensors import BF16, F16, F32, INF, NAN

CHOICES = {
    "plain": (BF16, None, 33, {}),
    "bias_in_16_bits": (BF16, BF16, 60, {"normalise": True, "eps": 0.5, "scale": 2.5}),
    "best_two": (F32, F32, 48, {"groups": 8, "kept_groups": 3, "group_terms": 2}),
    "zeros_may_win": (F16, F32, 40, {"groups": 4, "excluded_score": 0.0, "group_terms": 10}),
    "least_sum": (F32, None, 8, {"normalise": True, "least_sum": 3.0, "dtype": BF16}),
}


def check_choice(launches, dtype, bias_dtype, experts, options):
    """Few distinct shares make ties, which go to the earlier expert."""
    shares = (torch.randint(1, 24, (2, 9, experts)) / 23).to(dtype)
    shares[0, 0, 3], shares[0, 1, 5], shares[0, 2] = NAN, INF, 0.5
    bias = bias_dtype and (torch.randn(experts * 2) * 0.3 - 0.7).to(bias_dtype)[::2]
    weights, ids = ops.choose_experts(shares, 5, bias, **options)
    assert [launch.entry for launch in launches] == ["choose_experts"]
    wanted = ops.choose_experts.reference(shares, 5, bias, **options | {"dtype": F32})
    assert torch.equal(ids, wanted[1])
    assert_accurate(weights, wanted[0].double())
