"""The ops and kernels that users call directly or define themselves."""
