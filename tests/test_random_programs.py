"""Random programs agree with eager in values, writes, strides, aliasing and gradients.

They go through Inductor, for several steps, with their launch lists cut at random places.

`--programs 5000 --seed 100` runs others, in batches that xdist can share out. `--programs 1` also
shrinks a program that fails, and `--emulate h100` runs the GPU's kernels in place of the CPU's.
"""

import traceback
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from support.programs.comparison import Comparison
from support.programs.generation import drafts, network_drafts

BATCH = 20


def pytest_generate_tests(metafunc):
    if "seeds" not in metafunc.fixturenames:
        return
    first, count = map(metafunc.config.getoption, ("seed", "programs"))
    batches = [
        range(first, first + count)[start : start + BATCH] for start in range(0, count, BATCH)
    ]
    metafunc.parametrize("seeds", batches, ids=lambda seeds: f"{seeds[0]}-{seeds[-1]}")


def comparison_of(programs, device):
    """For the first that eager takes."""
    for program in programs:
        with suppress(*Comparison.REFUSALS):
            return Comparison(program, device)
        if device == "cuda":
            torch.cuda.synchronize()  # Raises after a fault, when eager would refuse them all.


def fault_in(comparison, tally):
    """A wrong result is a fault even if Inductor alone gives it too. Its own crashes are not."""
    try:
        comparison and comparison.check_fusedk()
    except Exception as error:
        raiser = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
        is_wrong = isinstance(error, AssertionError) and raiser.is_relative_to(
            Path(__file__).parent
        )
        if is_wrong or not crashes_inductor(comparison):
            return traceback.format_exc(limit=-4)
        tally["crashes Inductor too"] += 1
        print(traceback.format_exc(limit=-2))
    return None


def crashes_inductor(comparison):
    try:
        comparison.check_inductor()
    except Exception as error:
        return not isinstance(error, AssertionError)
    return False


def test_programs_agree_with_eager(seeds, device, recorded, request):
    if emulated := request.config.getoption("emulate"):
        request.getfixturevalue("launches")
    tally, failures = Counter(), []

    def fails(program):
        return fault_in(comparison_of([program], device), Counter())

    for seed in seeds:
        print("seed", seed)  # A fault of the GPU shows only later, and ends the batch.
        comparison = comparison_of(drafts(seed, emulated or device), device)
        recorded.clear()
        if error := fault_in(comparison, tally):
            program = comparison.program.shrunk(fails) if len(seeds) == 1 else comparison.program
            error = fails(program) if len(seeds) == 1 else error
            failures.append(f"{program}\n\n{error}\nRepeat it with --programs 1 --seed {seed}")
        fused = comparison.trial.all_fused
        tally.update([*fused, *["fused"] * bool(fused), *["launched"] * bool(recorded), "programs"])
    print(dict(tally))
    if failures:
        pytest.fail("\n\n".join(failures), pytrace=False)
    if len(seeds) == BATCH:
        assert tally["fused"] >= BATCH / 2 and tally["launched"] >= BATCH / 5
        assert tally["crashes Inductor too"] <= BATCH / 10


def test_networks_agree_with_eager_on_gpu_kernels(expression_seed, launches):
    """`--expressions 500` runs more. Without a GPU they run in the emulator."""
    device = torch.empty(0).device.type
    with torch.device("cpu"):
        comparison = comparison_of(network_drafts(expression_seed), device)
        error = fault_in(comparison, Counter())
    assert not error, f"{comparison.program}\n\n{error}"
