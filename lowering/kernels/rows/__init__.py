"""Plans for the kernels that pass once over rows: norms, rotations and copies."""
