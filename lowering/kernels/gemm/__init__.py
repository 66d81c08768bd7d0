"""Matrix products: GEMV for up to 16 rows, and tiled GEMMs for more."""
