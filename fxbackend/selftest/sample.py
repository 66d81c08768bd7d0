"""A few calls of ops on small inputs, which can be planned for any device and run on one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from fusedk.lowering.checks import FLOATS
from fusedk.lowering.graph.nodes import tensors_in
from fusedk.lowering.kernels.records import Launch, Step
from fusedk.lowering.ops.policy import Policy
from fusedk.lowering.passes.op_nodes import is_result
from fusedk.lowering.regions.program import Instruction, Program, Value, stand_in, traced_signature
from fusedk.lowering.runtime.platform import Device

# The shape of a random tensor of the dtype under test, or the tensor itself.
Input = tuple[int, ...] | Callable[[], Tensor]


@dataclass(frozen=True)
class Plan:
    steps: Sequence[Step]
    launches: Sequence[Launch]
    inputs: Sequence[Tensor]  # These two are the planning tensors.
    outputs: Sequence[Tensor]


@dataclass(frozen=True, eq=False)
class Sample:
    function: Callable[..., Any]  # Calls only ops and views, and returns only results of ops.
    inputs: Sequence[Input]
    dtypes: Sequence[torch.dtype]

    @property
    def name(self) -> str:
        return self.function.__name__.replace("_", " ")

    def arguments(self, dtype: torch.dtype) -> list[Tensor]:
        """On the CPU, and the same each time. The product of two random rows is about 1."""
        with torch.random.fork_rng([]), torch.device("cpu"):
            torch.default_generator.manual_seed(0)
            return [
                x() if callable(x) else (torch.randn(x) * x[-1] ** -0.25).to(dtype)
                for x in self.inputs
            ]

    def plan(self, dtype: torch.dtype, device: Device, policy: Policy) -> Plan:
        inputs = [stand_in(traced_signature(x)) for x in self.arguments(dtype)]
        nodes = list(make_fx(self.function)(*inputs).graph.nodes)
        values = {node: Value(index) for index, node in enumerate(nodes)}
        calls = [Instruction.of(node, values) for node in nodes[len(inputs) : -1]]

        def place(result: fx.Node) -> tuple[int, Any]:
            op, item = (
                (result.all_input_nodes[0], result.args[1]) if is_result(result) else (result, 0)
            )
            return values[op].index, item

        program = Program(calls, list(map(place, nodes[-1].all_input_nodes)), policy)
        outputs = tensors_in(self.function(*inputs))
        return Plan(*program.plan(inputs, (), outputs, device), inputs, outputs)


def sample(
    dtypes: Sequence[torch.dtype] = FLOATS, /, **inputs: Input
) -> Callable[[Callable[..., Any]], Sample]:
    """`inputs` are the function's parameters, in their order."""
    return lambda function: Sample(function, list(inputs.values()), dtypes)


def ints(*values: int) -> Callable[[], Tensor]:
    return lambda: torch.tensor(values, dtype=torch.int32)
