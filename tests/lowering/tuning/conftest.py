from dataclasses import replace

import pytest
import torch

from fusedk.lowering.configs import results
from fusedk.lowering.runtime.platform import runtime_for
from fusedk.lowering.tuning import timing


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Where results are stored. Compiled kernels stay in the usual cache."""
    monkeypatch.setattr(results, "user_folder", lambda: tmp_path)
    return tmp_path


@pytest.fixture
def runtime(launches, monkeypatch, folder):
    runtime = runtime_for(torch.empty(0).device)
    monkeypatch.setattr(runtime, "device", replace(runtime.device, name="A test's GPU"))
    return runtime


@pytest.fixture
def clock(monkeypatch, runtime):
    """Takes a function from launches to their time, in place of measuring. Gives those timed."""

    def set_cost(cost):
        timed = []

        def microseconds(runs, device):
            for run in runs:
                run.rewind()
                run()
                timed.append(run.executable.launches)
            return [cost(run.executable.launches) for run in runs]

        monkeypatch.setattr(timing, "microseconds", microseconds)
        return timed

    return set_cost
