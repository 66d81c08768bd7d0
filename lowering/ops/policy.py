"""When an op runs on fusedk's kernels: where they are faster, always, or as on other GPUs."""

import os
from typing import Literal, cast, get_args

from fusedk.lowering.checks import expect_choice

Policy = Literal["auto", "own", "portable", "ampere"]
POLICIES: tuple[Policy, ...] = get_args(Policy)


def default_policy() -> Policy:
    policy = os.environ.get("FUSEDK_KERNELS") or "auto"
    expect_choice("FUSEDK_KERNELS", policy, POLICIES)
    return cast(Policy, policy)


def weighs_stock(policy: Policy) -> bool:
    """Whether stock ops compete with fusedk's kernels."""
    return policy in ("auto", "ampere")
