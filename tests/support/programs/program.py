"""A program as Python text, which is also its reproduction."""

from dataclasses import dataclass, replace

import torch

PRELUDE = """\
import torch
import torch.nn.functional as F
from support.tensors import BF16, F16, F32, INF, column_major, embedded

FP8 = torch.float8_e4m3fn
"""
STEPS = 3  # A program is called so often on the same inputs, which hold its state.
TEXT = ("results", "lines", "inputs")


@dataclass(frozen=True)
class Program:
    seed: int
    inputs: tuple[tuple[str, str], ...]  # Names, and expressions of a trial `t` and a length `n`.
    lines: tuple[str, ...]
    results: tuple[str, ...]
    lengths: tuple[int, ...]  # It takes its steps for the first `n`, and one for the second.
    dynamic: bool | None
    autocast: bool
    kernels: str
    cuts: float  # The chance that a launch list is cut before an op, for no reason.
    checks_memory: bool
    planned_for: str | None  # The passes may choose as they would for a GPU that is absent.

    def __str__(self):
        names = ", ".join(name for name, _ in self.inputs)
        inputs = [f"{name} = {expression}" for name, expression in self.inputs]
        body = list(self.lines)
        if any("set_grad_enabled" in line for line in body):
            body.append("torch.set_grad_enabled(True)")
        settings = {name: x for name, x in vars(self).items() if name not in TEXT}
        parts = [
            "# " + ", ".join(f"{name}={x}" for name, x in settings.items()),
            PRELUDE,
            "\n    ".join(["def inputs(t, n):", *inputs, f"return [{names}]"]),
            "",
            "\n    ".join([f"def program({names}):", *body, f"return [{', '.join(self.results)}]"]),
        ]
        return "\n".join(parts)

    def load(self):
        """A function that makes the same inputs each time, and the program itself."""
        namespace = {}
        exec(compile(str(self), "random_program.py", "exec"), namespace)

        def inputs(trial, length):
            torch.manual_seed(self.seed)
            return namespace["inputs"](trial, length)

        return inputs, namespace["program"]

    def shrunk(self, still_fails):
        """Without each result, line and input that the failure does not need."""
        program = self
        for field in TEXT:
            for index in reversed(range(len(getattr(self, field)))):
                items = getattr(program, field)
                smaller = replace(program, **{field: items[:index] + items[index + 1 :]})
                program = smaller if still_fails(smaller) else program
        return program
