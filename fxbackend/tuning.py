"""Tuning kernels for this GPU, and forcing their parameters. docs/tuning.md is the manual."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import get_args

import torch

from fusedk.lowering.checks import expect, expect_choice
from fusedk.lowering.configs.choice import Family
from fusedk.lowering.regions.tuning_sessions import tuning
from fusedk.lowering.runtime.controls import CONTROLS
from fusedk.lowering.tuning.sessions import Finding, Session

__all__ = ["Finding", "force", "search"]


@contextmanager
def search(seconds: float = 10) -> Iterator[list[Finding]]:
    """Within this, each problem that a kernel meets is first searched for so many seconds.

    The list that it gives grows by one finding for each. The winners are stored.
    """
    with tuning(Session(seconds)) as session, torch.autograd.set_multithreading_enabled(False):
        yield session.findings


@contextmanager
def force(family: Family, /, **parameters: int | bool | str) -> Iterator[None]:
    """Within this, the whole process runs the family's kernels with these parameters.

    A call for which they are invalid raises with the reason.
    """
    expect_choice("family", family, get_args(Family))
    for name, value in parameters.items():
        plain = type(value) in (int, bool, str)
        expect(plain, f"{name} is {value!r}, expected an integer, a flag or a word")
    before = CONTROLS.planning.forced
    forced = (*before, (family, tuple(parameters.items())))
    CONTROLS.planning = CONTROLS.planning._replace(forced=forced)
    try:
        yield
    finally:
        CONTROLS.planning = CONTROLS.planning._replace(forced=before)
