"""What planning may know of a kind of processor."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch


@dataclass(frozen=True)
class Costs:
    """How long each kind of kernel takes, as a multiple of the least that the hardware allows.

    These are estimates that put the kernel table's entries in order. They do not predict times.
    """

    best: float = 1.0  # Stock ops, on the problems where they beat every kernel of fusedk's.
    gemv: float = 1.1
    wgmma_gemm: float = 1.15
    split_gemm: float = 1.17  # Of float32 matrices that repay being split into 16-bit terms.
    contested_gemm: float = 1.19  # fusedk's or the vendor's, whichever is timed faster.
    vendor_gemm: float = 1.2
    mma_gemm: float = 1.3
    small_split_gemm: float = 3.0
    portable_gemm: float = 4.0
    decode_attention: float = 1.2
    wgmma_attention: float = 1.5
    short_attention: float = 1.4  # On mma.sync, where a sequence fits one small tile.
    float_attention: float = 1.55  # On mma.sync, which is also the vendor's best for float32.
    vendor_attention: float = 1.6
    mma_attention: float = 2.5
    masked_vendor_attention: float = 3.0  # It skips no hidden tile.
    portable_attention: float = 5.0
    one_pass: float = 1.1  # A kernel that reads and writes each element once.
    inductor: float = 1.2
    unfused: float = 10.0  # Stock ops that must write out what one kernel would keep on the chip.


Tile = tuple[int, int, bool]  # Block M, block N, and whether two warpgroups work in ping-pong.


@dataclass(frozen=True, eq=False)
class GemmModel:
    """What the choice of a tensor-core GEMM's tiles rests on. Times are in clock cycles."""

    # For each tile, the share of the tensor cores' rate that its main loop reaches.
    tiles: Mapping[Tile, float] = field(default_factory=dict)
    fp8_tiles: Mapping[Tile, float] = field(default_factory=dict)
    narrow_tiles: Mapping[Tile, float] = field(default_factory=dict)
    split_tiles: Mapping[Tile, float] = field(default_factory=dict)  # Twice the products a step.
    # With more, a pass that writes narrow weights out costs less than expanding them for each tile.
    most_rows_to_expand: int = 0
    multiplications_per_cycle: int = 0  # Of 16-bit numbers, on one multiprocessor.
    l2_bytes_per_cycle: int = 0  # For one multiprocessor.
    l2_latency_cycles: int = 0
    memory_bytes_per_cycle: int = 0
    launch_cycles: int = 0
    cluster_cycles: int = 0


@dataclass(frozen=True)
class Architecture:
    platform: str
    tensor_cores: bool = False  # With CUDA's mma.sync, or on a CPU with AMX.
    fp8_mma: bool = False
    wgmma: bool = False  # And TMA.
    clusters: bool = False
    dependent_launch: bool = False  # Programmatic dependent launch (PDL).
    shared_bytes: int = 48 * 1024  # That a kernel may declare.
    most_shared_bytes: int = 48 * 1024  # That a launch may ask for.
    shared_l2_bytes: int = 0  # The part of L2 that tiles which several blocks read may fill.
    most_buffers: int = 2**31  # In one launch.
    most_threads: int = 2**41  # Along the grid's first axis.
    slow_dtypes: tuple[torch.dtype, ...] = ()  # That torch multiplies without a library.
    costs: Costs = Costs()
    gemm: GemmModel = GemmModel()
    # Whether the costs rest on timings of its kernels. If not, fusedk's are the default.
    timed: bool = True
    # Whether those were taken on such a device. If not, large products are timed on first use.
    measured: bool = True

    @property
    def is_gpu(self) -> bool:
        return self.platform != "cpu"

    def shared_bytes_of_each(self, resident_blocks: int) -> int:
        """Of the blocks that share a multiprocessor. The driver keeps 1 KiB for each."""
        return (self.most_shared_bytes + 1024) // resident_blocks - 1024

    def portable(self) -> "Architecture":
        """Without the features that only some GPUs have."""
        return replace(
            self, tensor_cores=False, wgmma=False, clusters=False, dependent_launch=False
        )
