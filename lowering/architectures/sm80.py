"""NVIDIA's GPUs other than Hopper, which run the portable kernels on mma.sync."""

from dataclasses import replace

from fusedk.lowering.architectures.architecture import Architecture

SM80 = Architecture("cuda", tensor_cores=True, most_shared_bytes=99 * 1024)
# Compute capabilities above 9.0 keep Hopper's clusters and dependent launch, but not its wgmma.
SM100 = replace(SM80, clusters=True, dependent_launch=True)
