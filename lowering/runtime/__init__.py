"""Compile, cache, load and launch, with a small file for each platform."""

from fusedk.lowering.runtime import cpu, gpus

__all__ = ["cpu", "gpus"]
