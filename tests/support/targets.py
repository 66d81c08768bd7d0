"""The GPUs that kernels are planned and compiled for, present or not."""

from functools import cache

from fusedk.lowering.runtime import cuda, hip, metal
from fusedk.lowering.runtime.platform import Unsupported
from support.tensors import BF16, F16, F32

# Compiling is slow, so the targets of a platform share the dtypes out.
TARGETS = {
    "sm_80": (cuda.describe((8, 0), 108), [F16]),
    "sm_90a": (cuda.describe((9, 0), 132), [F32, BF16]),
    "gfx90a": (hip.describe(304), [F16]),
    "gfx942": (hip.describe(304), [BF16]),
    "gfx1100": (hip.describe(304), [F32]),
    "apple": (metal.describe(40), [BF16]),
}


def dtypes_for(sample, target):
    return [dtype for dtype in TARGETS[target][1] if dtype in sample.dtypes] or sample.dtypes[:1]


@cache
def launches_of(sample, target):
    plans = (sample.plan(dtype, TARGETS[target][0], "own") for dtype in dtypes_for(sample, target))
    try:
        return [launch for plan in plans for launch in plan.launches]
    except Unsupported:  # The tests of coverage say which ops may lack a kernel.
        return []
