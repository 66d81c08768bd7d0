from dataclasses import replace

import pytest

from fusedk.lowering.kernels.gemm import tiles
from fusedk.lowering.kernels.layouts import power_of_two_above


@pytest.fixture
def tiled(runtime):
    """The kernel of an aligned 16-bit product."""
    has = runtime.device.architecture
    return "hopper/gemm" if has.wgmma else "ampere/gemm" if has.tensor_cores else "portable/gemm"


@pytest.fixture
def force(monkeypatch, runtime, many_rows):
    """Sets the tiling. With few multiprocessors, each block has several tiles."""
    monkeypatch.setattr(runtime, "device", replace(runtime.device, multiprocessors=2))

    def set_tiling(tiling):
        portable = tiles.Tiling(64, 64, splits=tiling.splits)  # Its only tile.
        if not runtime.device.architecture.wgmma:
            rows, columns = min(tiling.rows, 128), power_of_two_above(tiling.columns)
            tiling = tiles.Tiling(rows, columns, splits=tiling.splits, band=tiling.band)
        monkeypatch.setattr(tiles, "choose", lambda *_: tiling)
        monkeypatch.setattr(tiles, "choose_portable", lambda *_: portable)

    return set_tiling


@pytest.fixture
def survives_failure(gpu):
    if not gpu:
        pytest.skip("a failed check ends a real GPU's context, as it does in eager")
