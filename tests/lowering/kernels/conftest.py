from dataclasses import replace

import pytest
import torch

from fusedk.lowering.kernels.gemm import tiles
from fusedk.lowering.runtime.platform import runtime_for


@pytest.fixture
def runtime(launches):
    return runtime_for(torch.empty(0).device)


@pytest.fixture
def tiled(runtime):
    """The kernel of an aligned 16-bit product."""
    return "hopper/gemm" if runtime.device.architecture.wgmma else "portable/gemm"


@pytest.fixture
def force(monkeypatch, runtime):
    """Sets the tiling. With few multiprocessors, each block has several tiles."""
    monkeypatch.setattr(runtime, "device", replace(runtime.device, multiprocessors=2))

    def set_tiling(tiling):
        portable = tiles.Tiling(64, 64, splits=tiling.splits)  # Its only tile.
        monkeypatch.setattr(tiles, "choose", lambda *_: tiling)
        monkeypatch.setattr(tiles, "choose_portable", lambda *_: portable)

    return set_tiling


@pytest.fixture
def survives_failure(gpu):
    if not gpu:
        pytest.skip("a failed check ends a real GPU's context, as it does in eager")


@pytest.fixture
def hopper(runtime):
    if not runtime.device.architecture.wgmma:
        pytest.skip("only Hopper's kernels do this")
