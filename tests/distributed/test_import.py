"""Dynamo's DDPOptimizer is wrapped when the backend is first asked for, and not on import."""

import subprocess
import sys

PROGRAM = """
import torch
from torch._dynamo.backends.distributed import DDPOptimizer

stock = DDPOptimizer.compile_fn
import fusedk

torch.compile(torch.sin, backend="eager")(torch.ones(1))
assert DDPOptimizer.compile_fn is stock
torch.compile(torch.sin, backend="fusedk")
assert DDPOptimizer.compile_fn is not stock  # Before any graph is traced.
"""


def test_only_using_the_backend_changes_dynamo():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
