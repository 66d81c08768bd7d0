"""What runs when torch's dispatcher reaches a fusedk op, or a joined list of them."""

from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.graph.nodes import storage_of
from fusedk.lowering.kernels import vendor
from fusedk.lowering.kernels.program import Instruction, Program, Value
from fusedk.lowering.ops.definition import LIBRARY, OPS, Arguments, Op
from fusedk.lowering.ops.policy import Policy
from fusedk.lowering.runtime.platform import RUNTIMES

LIBRARY.define(
    "run(str program, Tensor[] reads, Tensor(a!)[] writes, SymInt[] sizes, Tensor(b!)[] outputs) -> ()"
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
def _single_call(op: Op[..., Any], args: tuple[Any, ...], outputs: int, policy: Policy) -> Program:
    result = sum(isinstance(arg, Value) for arg in args)
    return Program([Instruction(op.opaque, args, {})], [result] * outputs, policy)


def _execute(op: Op[..., Any], arguments: Arguments, policy: Policy) -> Any:
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
    if not tensors or next(iter(tensors.values())).device.type not in RUNTIMES:
        return op.fallback(arguments)
    result = op.layout(arguments)
    outputs = [] if result is None else [result]
    values = {name: Value(index) for index, name in enumerate(tensors)}
    program = _single_call(op, tuple((arguments | values).values()), len(outputs), policy)
    if _may_overlap(op, tensors) or not program.launch(list(tensors.values()), (), outputs):
        return op.fallback(arguments)
    return result


def _may_overlap(op: Op[..., Any], tensors: dict[str, Tensor]) -> bool:
    """A kernel would read what it is writing; torch's own ops detect that, or cope."""
    memory = [storage_of(x) for x in tensors.values()]
    return any(memory.count(storage_of(tensors[name])) > 1 for name in op.writes)


ops.attention.vendor = vendor.attention
for _op in set(OPS.values()):
    _op.execute = partial(_execute, _op)
