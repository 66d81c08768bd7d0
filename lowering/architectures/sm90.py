"""Hopper, as measured on an H100."""

from fusedk.lowering.architectures.architecture import Architecture, GemmModel

SM90 = Architecture(
    "cuda",
    tensor_cores=True,
    fp8_mma=True,
    wgmma=True,
    clusters=True,
    dependent_launch=True,
    most_shared_bytes=227 * 1024,
    shared_l2_bytes=24 * 2**20,
    gemm=GemmModel(
        tiles={
            (128, 256, False): 1.0,
            (128, 192, False): 0.99,
            (128, 192, True): 1.0,
            (128, 128, True): 0.85,
            (128, 128, False): 0.85,
            (128, 64, False): 0.6,
            (64, 128, True): 0.62,
            (64, 64, True): 0.45,
        },
        # A step of the main loop has twice the numbers, and takes as long.
        fp8_tiles={
            (128, 256, False): 0.8,
            (256, 128, False): 0.77,
            (128, 192, False): 0.76,
            (128, 128, False): 0.68,
            (128, 64, False): 0.5,
        },
        # Weights are expanded once for each tile.
        narrow_tiles={
            (256, 128, False): 0.9,
            (128, 256, False): 0.85,
            (128, 128, False): 0.75,
            (128, 64, False): 0.55,
            (64, 128, True): 0.45,
        },
        split_tiles={(128, 128, False): 0.5, (128, 64, False): 0.3},
        most_rows_to_expand=4096,
        multiplications_per_cycle=2048,
        l2_bytes_per_cycle=60,
        l2_latency_cycles=800,
        memory_bytes_per_cycle=1750,
        launch_cycles=4000,
        cluster_cycles=2500,
    ),
)
