"""The check of a first use passes every right kernel, and survives a lack of memory."""

from functools import lru_cache

import pytest
import torch

from fusedk.lowering import ops
from fusedk.lowering.oracle import slices
from fusedk.lowering.regions import dispatch, first_use
from fusedk.lowering.regions.executable import Executable
from fusedk.lowering.runtime.platform import FallbackWarning
from support.accuracy import assert_accurate
from support.emulator import EMULATORS
from support.emulator.faults import spoilt
from support.targets import PORTABLE_SAMPLES, dtypes_for

pytestmark = pytest.mark.usefixtures("own", "recorded")
NO_MEMORY = [
    torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 8.00 GiB"),
    RuntimeError("MPS backend out of memory (MPS allocated: 9 GiB)"),
]


def verdicts_of(runtime):
    return list(first_use._VERDICTS[runtime].values())


@pytest.fixture
def runtime(install):
    install(runtime := EMULATORS["gfx942"]())
    return runtime


@pytest.mark.parametrize("sample", PORTABLE_SAMPLES, ids=lambda sample: sample.name)
def test_every_sample_passes(runtime, monkeypatch, sample):
    monkeypatch.setattr(slices, "MOST_ELEMENTS", 2**11)
    for dtype in dtypes_for(sample, "gfx942"):
        plan = sample.plan(dtype, runtime.device, "own")
        if not plan.steps:  # A template plans its check itself.
            unplanned = lru_cache(sample.function._prepare_anew)  # Others' plans are not checked.
            monkeypatch.setattr(sample.function, "_prepare", unplanned)
            sample.function(*sample.arguments(dtype), config=sample.config)
            continue
        outputs = (x.new_empty_strided(x.shape, x.stride(), device="cpu") for x in plan.outputs)
        buffers = [*sample.arguments(dtype), *outputs]
        executable = Executable(plan.launches, [*plan.inputs, *plan.outputs], runtime)
        assert executable.run(buffers, [x.data_ptr() for x in buffers])
    assert set(verdicts_of(runtime)) == {True}


def test_results_that_cancel_to_zero_pass(runtime):
    """A warm-up on a constant input has these."""
    x = torch.full((3, 40), 0.7, requires_grad=True)
    ops.layer_norm(x).sum().backward()
    ops.layer_norm(torch.randn_like(x, requires_grad=True)).backward(x.detach())
    query, key = torch.randn(2, 1, 1, 20, 16, requires_grad=True)
    ops.attention(query, key, torch.randn(16).repeat(1, 1, 20, 1)).square().sum().backward()
    assert len(verdicts_of(runtime)) >= 4 and all(verdicts_of(runtime))


def test_hidden_keys_that_are_not_finite_pass(runtime):
    query, key, value = torch.randn(3, 1, 1, 20, 16)
    key[:, :, 12:] = value[:, :, 12:] = torch.nan
    ops.attention(query, key.requires_grad_(), value, torch.arange(20) < 12).sum().backward()
    assert len(verdicts_of(runtime)) >= 2 and all(verdicts_of(runtime))


@pytest.mark.parametrize(
    "fault",
    [("= settled", "= 1.15f * settled"), ("column < columns;", "column < columns - 2;")],
    ids=["a scale", "an edge"],
)
def test_a_slight_fault_in_bfloat16_is_put_right(install, monkeypatch, fault):
    install(spoilt("gfx942", *fault))
    x, weight = torch.randn(2, 72, 32, dtype=torch.bfloat16)
    # The result's memory holds the right values already, as after the same call in eager.
    monkeypatch.setattr(dispatch, "_empty_result", lambda *_: x @ weight.T)
    with pytest.warns(FallbackWarning, match="portable/gemm gives a wrong result"):
        assert_accurate(ops.linear(x, weight), x.double() @ weight.double().T)


@pytest.mark.parametrize("error", NO_MEMORY, ids=["cuda", "mps"])
@pytest.mark.parametrize("stage", ["expected", "agrees"])
def test_a_kernel_runs_unchecked_until_there_is_memory(runtime, monkeypatch, stage, error):
    tries = []

    def failing(*_):
        tries.append(stage)
        raise error

    with monkeypatch.context() as short_of_memory:
        short_of_memory.setattr(first_use, stage, failing)
        for x in torch.randn(3, 8):
            assert torch.equal(ops.add(x, x), 2 * x)
    assert len(tries) == 1 and verdicts_of(runtime) == []
    ops.add(*torch.randn(2, 16))
    assert verdicts_of(runtime) == [True]


def test_a_launch_without_memory_bans_nothing(runtime, monkeypatch):
    def launch(*_):
        raise RuntimeError("HIP reported to fusedk: out of memory")

    x = torch.randn(8)
    with monkeypatch.context() as short_of_memory:
        short_of_memory.setattr(runtime, "prepare", lambda _: launch)
        assert torch.equal(ops.add(x, x), 2 * x)
    assert torch.equal(ops.add(x, x), 2 * x) and verdicts_of(runtime) == [True]
