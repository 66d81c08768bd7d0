"""The GPUs that kernels are planned and compiled for, present or not."""

from functools import cache

from fusedk.lowering.runtime import cuda, hip, metal
from fusedk.selftest import SAMPLES, recurrences, sparse
from support.tensors import BF16, F16, F32

# Compiling is slow, so the targets of a platform share the dtypes out.
TARGETS = {
    "sm_80": (cuda.describe((8, 0), 108), [F16]),
    "sm_86": (cuda.describe((8, 6), 82), [F32]),
    "sm_89": (cuda.describe((8, 9), 58), [BF16]),
    "sm_100": (cuda.describe((10, 0), 148), [F32]),
    "sm_120": (cuda.describe((12, 0), 170), [BF16]),
    "sm_90a": (cuda.describe((9, 0), 132), [F32, BF16]),
    "gfx90a": (hip.describe(304), [F16]),
    "gfx942": (hip.describe(304), [BF16]),
    "gfx1100": (hip.describe(304), [F32]),
    "apple": (metal.describe(40), [BF16]),
}
# The others need mma.sync.
PORTABLE_SAMPLES = [
    x for x in SAMPLES if x not in (recurrences.delta_rule_in_chunks, sparse.attention_to_a_latent)
]


def dtypes_for(sample, target):
    return [dtype for dtype in TARGETS[target][1] if dtype in sample.dtypes] or sample.dtypes[:1]


@cache
def launches_of(sample, target):
    if sample not in PORTABLE_SAMPLES and not TARGETS[target][0].architecture.tensor_cores:
        return []
    plans = (sample.plan(dtype, TARGETS[target][0], "own") for dtype in dtypes_for(sample, target))
    return [launch for plan in plans for launch in plan.launches]
