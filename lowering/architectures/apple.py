"""Apple's GPUs, through Metal."""

from fusedk.lowering.architectures.architecture import Architecture
from fusedk.lowering.codegen.metal import MOST_BUFFERS

APPLE = Architecture(
    "mps",
    shared_bytes=32 * 1024,
    most_shared_bytes=32 * 1024,
    most_buffers=MOST_BUFFERS,
    most_threads=2**32 - 1,
    timed=False,
    measured=False,
)
