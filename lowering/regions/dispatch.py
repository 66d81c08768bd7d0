"""What runs when torch's dispatcher reaches a fusedk op, or a joined list of them."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import profiler

from fusedk.lowering.kernels.records import Step
from fusedk.lowering.memo import Memo
from fusedk.lowering.ops.definition import LIBRARY, Arguments, Op, results_in
from fusedk.lowering.ops.policy import Policy
from fusedk.lowering.oracle.reference import STATE
from fusedk.lowering.regions.program import Instruction, Program, Value, layout_key
from fusedk.lowering.runtime.platform import RUNTIMES

LIBRARY.define(
    "run(str program, Tensor[] reads, Tensor(a!)[] writes, SymInt[] sizes, Tensor(b!)[] outputs)"
    " -> ()"
)
RUN = torch.ops.fusedk.run.default
_LAYOUTS: Memo[Any, list[Any]] = Memo(1024)


def _run(
    program: str, reads: list[Tensor], writes: list[Tensor], sizes: list[int], outputs: list[Tensor]
) -> None:
    Program.parse(program).run([*reads, *writes], sizes, outputs)
    if writes:
        torch.autograd.graph.increment_version(writes)


def _run_directly(*arguments: Any) -> None:
    """A profile shows only the calls that the dispatcher has seen."""
    (RUN if profiler._is_profiler_enabled else _run)(*arguments)


# Inductor's code calls this, also where it is loaded and nothing is compiled.
torch.ops.fusedk.run.directly = _run_directly  # type: ignore[attr-defined]
LIBRARY.impl("run", _run, "CompositeExplicitAutograd")
torch.library.register_fake("fusedk::run", lambda *_: None, lib=LIBRARY)


@lru_cache(1024)
def _single_call(
    op: Op[..., Any], args: tuple[Any, ...], tensors: int, results: int, policy: Policy
) -> Program:
    outputs = [(tensors, item) for item in range(results)]
    return Program([Instruction(op.opaque, args, {})], outputs, policy)


def _numbered(items: Iterable[Any], tensors: list[Tensor]) -> tuple[Any, ...]:
    """Replace tensors by `Value`s. A recursive closure is a cycle, and would keep them alive."""
    numbered = []
    for item in items:
        if isinstance(item, Tensor):
            tensors.append(item)
            item = Value(len(tensors) - 1)
        elif isinstance(item, (list, tuple)):
            item = _numbered(item, tensors)
        numbered.append(item)
    return tuple(numbered)


def _execute(op: Op[..., Any], arguments: Arguments, policy: Policy) -> Any:
    tensors: list[Tensor] = []
    args = _numbered(arguments.values(), tensors)
    if not tensors or (device := tensors[0].device).type not in RUNTIMES or STATE.stock_only:
        return op.fallback(arguments)
    if op.writes:
        result = op.layout(arguments)
        # A plan cannot see that two of its inputs overlap. Torch's own ops detect that, or cope.
        if Step(op, arguments, result).reads_what_it_writes():
            return op.fallback(arguments)
    else:
        result = _empty_result(op, arguments, (op, args, layout_key(tensors)[0]), device)
    outputs = results_in(result)
    program = _single_call(op, args, len(tensors), len(outputs), policy)
    return result if program.launch(tensors, (), outputs) else op.fallback(arguments)


def _empty_result(op: Op[..., Any], arguments: Arguments, key: Any, device: torch.device) -> Any:
    """The op's layout. Arguments that have passed its checks once are not checked again."""
    if not (layouts := _LAYOUTS.get(key)):
        result = op.layout(arguments)
        _LAYOUTS.keep(key, [(x.shape, x.stride(), x.dtype) for x in results_in(result)])
        return result
    results = [
        torch.empty_strided(*layout, dtype=dtype, device=device) for *layout, dtype in layouts
    ]
    return results[0] if len(results) == 1 else tuple(results)


Op.executor = staticmethod(_execute)
