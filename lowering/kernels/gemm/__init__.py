"""GEMMs: the GEMV kernel for an M of up to 16, and tiled kernels for more."""
