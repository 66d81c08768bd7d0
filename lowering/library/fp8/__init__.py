"""Block-scaled GEMMs into a tensor of the caller's, and the layouts of their scales."""
