"""fusedk: a `torch.compile` backend that runs a model's patterns on fused kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fusedk.collector import collector_paused
from fusedk.loading import load_packed

with collector_paused():
    from fusedk import ops, templates, tuning

if TYPE_CHECKING:
    from fusedk import extend
    from fusedk.explanation import explain, explain_with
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

# These import the rules and the passes, which a process that loads a saved function never runs.
_MODULES = {
    "Report": "report",
    "explain": "explanation",
    "explain_with": "explanation",
    "extend": "extend",
    "optimize": "optimization",
}


def _imported_on_first_use(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'fusedk' has no attribute {name!r}")
    module = import_module(f"fusedk.{_MODULES[name]}")
    return globals().setdefault(name, module if name == _MODULES[name] else getattr(module, name))


if not TYPE_CHECKING:  # A checker would then take any name for one of these.
    __getattr__ = _imported_on_first_use


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
