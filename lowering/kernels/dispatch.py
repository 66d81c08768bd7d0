"""What runs when torch's dispatcher reaches a fusedk op, or a joined list of them."""

from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.kernels import vendor
from fusedk.lowering.kernels.cpu import onednn
from fusedk.lowering.kernels.program import Instruction, Program, Value
from fusedk.lowering.kernels.records import Step
from fusedk.lowering.kernels.reference import STATE
from fusedk.lowering.ops.definition import LIBRARY, OPS, Arguments, Op, results_in
from fusedk.lowering.ops.policy import Policy
from fusedk.lowering.runtime.platform import RUNTIMES

LIBRARY.define(
    "run(str program, Tensor[] reads, Tensor(a!)[] writes, SymInt[] sizes, Tensor(b!)[] outputs)"
    " -> ()"
)
RUN = torch.ops.fusedk.run.default


def _run(
    program: str, reads: list[Tensor], writes: list[Tensor], sizes: list[int], outputs: list[Tensor]
) -> None:
    Program.parse(program).run([*reads, *writes], sizes, outputs)
    torch.autograd.graph.increment_version(writes)


LIBRARY.impl("run", _run, "CompositeExplicitAutograd")
torch.library.register_fake("fusedk::run", lambda *_: None, lib=LIBRARY)


@lru_cache(1024)
def _single_call(
    op: Op[..., Any], args: tuple[Any, ...], tensors: int, results: int, policy: Policy
) -> Program:
    outputs = [(tensors, item) for item in range(results)]
    return Program([Instruction(op.opaque, args, {})], outputs, policy)


def _numbered(item: Any, tensors: list[Tensor]) -> Any:
    """Not a closure: one that calls itself is a cycle, and would keep the tensors alive."""
    if isinstance(item, Tensor):
        tensors.append(item)
        return Value(len(tensors) - 1)
    return tuple(_numbered(x, tensors) for x in item) if isinstance(item, list | tuple) else item


def _execute(op: Op[..., Any], arguments: Arguments, policy: Policy) -> Any:
    tensors: list[Tensor] = []
    args = _numbered(list(arguments.values()), tensors)
    if not tensors or tensors[0].device.type not in RUNTIMES or STATE.stock_only:
        return op.fallback(arguments)
    result = op.layout(arguments)
    outputs = results_in(result)
    program = _single_call(op, args, len(tensors), len(outputs), policy)
    # A plan cannot see that two of its inputs overlap. Torch's own ops detect that, or cope.
    if Step(op, arguments, result).reads_what_it_writes() or not program.launch(
        tensors, (), outputs
    ):
        return op.fallback(arguments)
    return result


ops.einsum.vendor = vendor.einsum
ops.attention.vendor = vendor.attention
ops.scaled_linear.vendor = vendor.scaled_linear
ops.scaled_expert_linear.vendor = vendor.scaled_expert_linear
ops.linear.vendor = onednn.linear
ops.gated_linear.vendor = onednn.gated_linear
for _op in set(OPS.values()):
    _op.execute = partial(_execute, _op)
