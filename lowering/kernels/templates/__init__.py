"""The elementwise and reduction kernels that run any expression."""
