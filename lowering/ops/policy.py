"""When an op runs on fusedk's kernels: where they are faster, wherever they can, or as portable."""

import os
from typing import Literal, cast, get_args

from fusedk.lowering.checks import expect_choice

Policy = Literal["auto", "own", "portable"]
POLICIES: tuple[Policy, ...] = get_args(Policy)


def default_policy() -> Policy:
    policy = os.environ.get("FUSEDK_KERNELS") or "auto"
    expect_choice("FUSEDK_KERNELS", policy, POLICIES)
    return cast(Policy, policy)
