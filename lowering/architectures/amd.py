"""AMD's GPUs, through HIP."""

from fusedk.lowering.architectures.architecture import Architecture

AMD = Architecture("hip", most_threads=2**32 - 1, timed=False, measured=False)
