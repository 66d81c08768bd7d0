"""Importing this fills the kernel table, since each module of plans makes its own entries."""

import importlib
import pkgutil

from fusedk.lowering import kernels

for _module in pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}."):
    importlib.import_module(_module.name)
