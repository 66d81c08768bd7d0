"""NVIDIA's GPUs other than Hopper, which multiply on mma.sync.

The rates of the first three tiles are from an H100. The rest is estimated from the published
figures of an A100, an RTX 3090, an RTX 4090, a B200 and an RTX 5090. fusedk has run on none.
"""

from dataclasses import replace

from fusedk.lowering.architectures.architecture import Architecture, Costs, GemmModel

_TILES = {
    (128, 256, False): 1.0,
    (128, 128, False): 0.92,
    (128, 64, False): 0.75,
    (64, 128, False): 0.75,
    (64, 64, False): 0.5,
}
_SMALL_TILES = {(128, 128, False): 0.7, (64, 128, False): 0.6, (64, 64, False): 0.45}
_MODEL = GemmModel(
    tiles=_TILES,
    fp8_tiles=_SMALL_TILES,
    narrow_tiles=_SMALL_TILES,
    split_tiles={tile: rate * 0.6 for tile, rate in _SMALL_TILES.items()},
    most_rows_to_expand=256,
    multiplications_per_cycle=1024,
    l2_bytes_per_cycle=40,
    l2_latency_cycles=800,
    memory_bytes_per_cycle=1200,
    launch_cycles=4000,
)


def _model(multiplications: int, memory_bytes: int) -> GemmModel:
    return replace(
        _MODEL, multiplications_per_cycle=multiplications, memory_bytes_per_cycle=memory_bytes
    )


SM80 = Architecture(
    "cuda", tensor_cores=True, most_shared_bytes=163 * 1024, gemm=_MODEL, measured=False
)
SM86 = replace(SM80, most_shared_bytes=99 * 1024, gemm=_model(256, 550))
SM89 = replace(SM86, fp8_mma=True, gemm=_model(256, 400))
# Compute capabilities above 9.0 keep Hopper's clusters and dependent launch, but not its wgmma.
SM120 = replace(SM89, clusters=True, dependent_launch=True, gemm=_model(256, 750))
SM100 = replace(
    SM120,
    most_shared_bytes=227 * 1024,
    gemm=_model(1024, 4000),
    costs=Costs(masked_vendor_attention=Costs.vendor_attention),  # It has faster tensor cores.
)
