"""The other tests compile their kernels for Hopper. These compile plans for a GPU before it."""

import pytest
import torch

from fusedk.lowering import ops
from fusedk.lowering.kernels.planner import plan
from fusedk.lowering.kernels.records import Step
from fusedk.lowering.runtime.cuda import compile_kernel, describe


@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        (ops.layer_norm, [(4, 64)]),
        (ops.rotary, [(4, 64), (32,), (32,)]),
        (ops.linear, [(1, 512), (64, 512)]),
        (ops.linear, [(100, 2048), (64, 2048)]),
        (ops.attention, [(1, 2, 1, 64), (1, 1, 900, 64), (1, 1, 900, 64)]),
        (ops.attention, [(1, 2, 100, 64)] * 3),
    ],
)
def test_kernels_compile_for_ampere(op, shapes):
    arguments = op.bind(*(torch.empty(x, dtype=torch.bfloat16, device="meta") for x in shapes))
    step = Step(op, arguments, op.layout(arguments))
    launches = plan([step], [step.result], describe((8, 0), 108), "own")
    assert launches
    for launch in launches:
        assert (launch.kernel.partition("/")[0], launch.cluster, launch.chained) == (
            "portable",
            1,
            False,
        )
        assert compile_kernel(launch.source, "sm_80").startswith(b"\x7fELF")


def test_a_kernel_that_does_not_compile_says_why():
    with pytest.raises(RuntimeError, match=r'(?s)does not compile.*"missing" is undefined'):
        compile_kernel("int x = missing;", "sm_80")
