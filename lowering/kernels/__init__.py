"""Which kernel, in which configuration, with which launches. Importing this registers them."""

from fusedk.lowering.kernels import dispatch
from fusedk.lowering.runtime import cuda

__all__ = ["cuda", "dispatch"]
