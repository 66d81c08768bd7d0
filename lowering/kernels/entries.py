"""Filling the kernel table. Each module of plans makes its own entries when it is imported."""

import importlib
import pkgutil
from types import ModuleType


def load_entries(package: ModuleType) -> None:
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
