from dataclasses import replace

import pytest

from fusedk.lowering.kernels.gemm import tiles


@pytest.fixture
def tiled(runtime):
    """The kernel of an aligned 16-bit product."""
    return "hopper/gemm" if runtime.device.architecture.wgmma else "portable/gemm"


@pytest.fixture
def force(monkeypatch, runtime, many_rows):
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
