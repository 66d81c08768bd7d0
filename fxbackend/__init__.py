"""fusedk: a `torch.compile` backend that runs a model's patterns on fused kernels."""

from fusedk import ops
from fusedk.explanation import explain
from fusedk.report import Report

__all__ = ["Report", "explain", "ops"]
