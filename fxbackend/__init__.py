"""fusedk: a `torch.compile` backend that runs a model's patterns on fused kernels."""

from fusedk import extend, ops, templates, tuning
from fusedk.explanation import explain, explain_with
from fusedk.loading import load_packed
from fusedk.optimization import optimize
from fusedk.report import Report

__all__ = [
    "Report",
    "explain",
    "explain_with",
    "extend",
    "load_packed",
    "ops",
    "optimize",
    "templates",
    "tuning",
]
