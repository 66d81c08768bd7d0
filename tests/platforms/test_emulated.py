"""The text and the launches that HIP and Metal would get, run on the CPU."""

from itertools import product

import pytest

from fusedk.selftest import layers
from support.emulator import EMULATORS
from support.emulator.faults import spoilt
from support.emulator.hip import EmulatedHip
from support.targets import PORTABLE_SAMPLES, dtypes_for

on_both = pytest.mark.parametrize("gpu", ["gfx942", "apple"])


# The other AMD targets differ only in their matrix cores and the width of a wave.
@pytest.mark.parametrize(
    ("gpu", "sample"),
    [
        *product(["gfx942", "apple"], PORTABLE_SAMPLES),
        *product(["gfx90a", "gfx1100"], [layers.product, layers.attention_of_one_query]),
    ],
    ids=lambda x: getattr(x, "name", x),
)
def test_samples(outcome_on, gpu, sample):
    for dtype in dtypes_for(sample, gpu):
        outcome = outcome_on(EMULATORS[gpu](), sample, dtype)
        assert outcome.kernels and outcome.failure is None


@on_both
@pytest.mark.parametrize(
    "barrier", [r"\bbarrier\(\);(?=\s+if \(step)", r"\bbarrier\(\);"], ids=["filled", "read"]
)
def test_a_missing_barrier_is_caught(outcome_on, gpu, barrier):
    assert "a row is off" in outcome_on(spoilt(gpu, barrier, ""), layers.product).failure


@on_both
def test_a_barrier_that_some_threads_skip_is_caught(outcome_on, gpu):
    runtime = spoilt(gpu, r"\bbarrier\(\);", "if (warp) barrier();")
    assert "others never reach" in outcome_on(runtime, layers.product).failure


@on_both
def test_a_write_out_of_bounds_is_caught(outcome_on, gpu):
    runtime = spoilt(gpu, r"row >= p.shape.rows", "row > p.shape.rows")
    assert "a write is out of bounds" in outcome_on(runtime, layers.fill_and_multiply).failure


def test_a_ballot_that_takes_a_wave_for_a_warp_is_caught_only_where_they_differ(outcome_on):
    fault = r"__ballot\(vote\) >> .*;", "__ballot(vote);"
    sample = layers.attention_of_one_query
    assert "a row is off" in outcome_on(spoilt("gfx942", *fault), sample).failure
    assert outcome_on(spoilt("gfx1100", *fault), sample).failure is None


def test_kernels_for_another_wave_width_are_caught(outcome_on):
    narrow = EmulatedHip("gfx942", wave=32)
    assert "wider than the wave" in outcome_on(narrow, layers.product).failure
    wide = EmulatedHip("gfx1100", wave=64)
    assert "a row is off" in outcome_on(wide, layers.attention_of_one_query).failure


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (r"GLOBAL const Element\* corner", "const Element* corner", "cannot initialize"),
        (
            r"Accumulators accumulators = ",
            "double unused; Accumulators accumulators = ",
            "does not support 'double'",
        ),
        (r"StagedRow a\[", "StagedRow spare[400], a[", "Threadgroup memory"),
        (r"buffer\(1\)", "buffer(31)", "out of bounds"),
    ],
    ids=["address space", "float64", "32 KiB", "31 buffers"],
)
def test_what_metal_forbids_is_caught(outcome_on, pattern, replacement, message):
    assert message in outcome_on(spoilt("apple", pattern, replacement), layers.product).failure
