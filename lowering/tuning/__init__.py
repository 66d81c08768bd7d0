"""Choosing the parameters of kernels, and measuring which are fastest. See docs/tuning.md."""
