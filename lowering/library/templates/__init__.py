"""Kernels for a user's expression, each with parameters that a search may set."""
