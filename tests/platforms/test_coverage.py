"""Every op has kernels for CUDA, HIP and Metal, and the selftest's samples reach every kernel."""

import pytest

from fusedk.lowering import ops
from fusedk.lowering.runtime.disk_cache import package_folder
from fusedk.selftest import SAMPLES
from support.every_op import EVERY_OP
from support.targets import launches_of

ALL_OPS = set(EVERY_OP.values())
# These run as other ops.
ALL_OPS -= {ops.gated_mlp, ops.linear_cross_entropy, ops.cross_entropy_in_chunks}
ALL_OPS.remove(ops.attention_with_dropout)
ON_MMA_ONLY = {ops.latent_attention, ops.linear_attention_gradients}
# Parts of Hopper's larger plans.
UNSAMPLED = {"portable/align_rows", "portable/compact_labels", "portable/report_slots"}


def kernel_files(folder):
    paths = (package_folder("fusedk.csrc") / folder).glob("*.cu")
    return {f"{folder}/{path.stem}" for path in paths}


def launches_for(target):
    return [launch for sample in SAMPLES for launch in launches_of(sample, target)]


@pytest.mark.parametrize("target", ["sm_80", "gfx90a", "gfx942", "gfx1100", "apple"])
def test_every_op_has_a_portable_kernel(target):
    launches = launches_for(target)
    wanted = ALL_OPS if target == "sm_80" else ALL_OPS - ON_MMA_ONLY
    assert {step.op for launch in launches for step in launch.steps} == wanted
    kernels = kernel_files("portable") - UNSAMPLED
    if target == "sm_80":  # Its samples are 16-bit.
        kernels |= kernel_files("ampere") - {"ampere/split_terms"}
    assert {launch.kernel for launch in launches} == kernels
    assert not any(launch.dependent or launch.cluster > 1 for launch in launches)


def test_every_kernel_is_reached_on_hopper():
    kernels = {launch.kernel for launch in launches_for("sm_90a")}
    # With clusters, attention merges its own parts.
    portable = kernel_files("portable") - UNSAMPLED - {"portable/merge_attention"}
    assert kernels == kernel_files("hopper") | kernel_files("ampere") - {"ampere/gemm"} | portable
