"""Programs: a region's ops and views, written as text so that torch's caches can hold it."""

import json
import logging
import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from typing import Any
from urllib.parse import quote, unquote

import torch
from torch import Tensor, fx

from fusedk import _C
from fusedk.lowering.checks import expect
from fusedk.lowering.kernels.layouts import VECTOR_BYTES
from fusedk.lowering.kernels.records import Launch, Step, StockCall
from fusedk.lowering.memo import Memo
from fusedk.lowering.ops.definition import OPS, Op, results_in
from fusedk.lowering.ops.policy import Policy
from fusedk.lowering.regions import contests
from fusedk.lowering.regions.executable import Executable
from fusedk.lowering.regions.placement import placed
from fusedk.lowering.regions.planner import plan
from fusedk.lowering.regions.tuning_sessions import SESSIONS, Session, current_session
from fusedk.lowering.runtime.controls import CONTROLS, Planning
from fusedk.lowering.runtime.disk_cache import sources_digest
from fusedk.lowering.runtime.platform import (
    Device,
    KernelError,
    Unsupported,
    runtime_for,
    warn_once,
)
from fusedk.lowering.shapes import example_size
from fusedk.lowering.torch_internals import without_modes

log = logging.getLogger("fusedk")
_MOST_PLANS = 256  # One for each batch size that a server runs.

# From a list of tensors to a key for their devices and signatures, and their addresses.
layout_key = _C.LayoutKey(Tensor, VECTOR_BYTES)

# A tensor's shape, strides, dtype, and its address modulo the widest vector.
Signature = tuple[Sequence[int], Sequence[int], torch.dtype, int]


@dataclass(frozen=True)
class Value:
    """A value by its number: the program's tensors, its sizes, then one for each call."""

    index: int


@dataclass(frozen=True)
class Instruction:
    target: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]

    @staticmethod
    def of(node: fx.Node, values: dict[fx.Node, Value]) -> "Instruction":
        arguments: Any = fx.map_arg((node.args, node.kwargs), values.__getitem__)  # type: ignore[arg-type]
        return Instruction(node.target, *arguments)


def stand_in(signature: Signature) -> Tensor:
    """A tensor to plan with."""
    shape, strides, dtype, misalignment = signature
    offset = misalignment // dtype.itemsize
    extent = offset + 1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True) if n)
    return torch.empty(extent, dtype=dtype, device="meta").as_strided(shape, strides, offset)


def _stand_in_for(x: Tensor) -> Tensor:
    return stand_in((x.shape, x.stride(), x.dtype, x.data_ptr() % VECTOR_BYTES))


def traced_signature(x: Tensor) -> Signature:
    """The signature that a tensor being traced has in the example."""
    sizes = [example_size(n) for n in (*x.shape, *x.stride(), x.storage_offset())]
    known = [size for size in sizes if size is not None]
    if len(known) < len(sizes):
        raise Unsupported("a size depends on the data")
    return known[: x.ndim], known[x.ndim : -1], x.dtype, known[-1] * x.element_size() % VECTOR_BYTES


class Program:
    """Calls that read and write the given tensors, and store their `outputs` in others.

    An output is named by the number of an op's value, and its place among that op's results.
    """

    def __init__(
        self,
        instructions: Sequence[Instruction],
        outputs: Sequence[Sequence[int]],
        policy: Policy,
        tokens_vary: bool = False,
    ) -> None:
        self.instructions, self.outputs = instructions, outputs
        self.policy, self.tokens_vary = policy, tokens_vary
        self._plans: Memo[Any, Executable | None] = Memo(_MOST_PLANS)

    def text(self) -> str:
        """JSON in single quotes, and percent-encoded: Inductor puts it into C++ unescaped."""
        calls = [[_name(call.target), call.args, call.kwargs] for call in self.instructions]
        parts = [calls, self.outputs, self.policy, self.tokens_vary, _edition()]
        plain = json.dumps(parts, default=_encode, separators=(",", ":"))
        return quote(plain, safe='"[]{}:,$+').replace('"', "'")

    @staticmethod
    @lru_cache(4096)
    def parse(text: str) -> "Program":
        calls, *others, edition = json.loads(unquote(text.replace("'", '"')), object_hook=_decode)
        expect(edition == _edition(), "another version of fusedk compiled this; compile it again")
        return Program([Instruction(_target(name), *rest) for name, *rest in calls], *others)

    def plan(
        self,
        tensors: Sequence[Tensor],
        sizes: Sequence[int],
        outputs: Sequence[Tensor],
        device: Device,
        with_stock: bool = False,
    ) -> tuple[list[Step], list[Launch]]:
        """The steps, and the launches that do them, for stand-ins of the tensors and outputs."""
        steps = placed(self._steps(tensors, sizes, outputs), outputs, device, self.policy)
        return steps, self._launches(steps, outputs, device, with_stock)

    def _launches(
        self,
        steps: Sequence[Step],
        outputs: Collection[Tensor],
        device: Device,
        with_stock: bool = True,
    ) -> list[Launch]:
        device = replace(device, tokens_vary=self.tokens_vary)
        return plan(steps, outputs, device, self.policy, with_stock)

    def _steps(
        self, tensors: Sequence[Tensor], sizes: Sequence[int], outputs: Sequence[Tensor]
    ) -> list[Step]:
        steps: list[Step] = []
        given = dict(zip(map(tuple, self.outputs), outputs, strict=True))

        def note(op: Op[..., Any], arguments: dict[str, Any], index: int) -> Any:
            fresh = results_in(op.layout(arguments))
            results = tuple(given.get((index, item), x) for item, x in enumerate(fresh))
            for result, wanted in zip(results, fresh, strict=True):
                expect(
                    result.shape == wanted.shape,
                    f"an operand of {op.name} has been resized since it was compiled",
                )
            steps.append(Step(op, arguments, results[0] if len(results) == 1 else results or None))
            return steps[-1].result

        self._evaluate([*tensors, *sizes], note)
        return steps

    def launch(
        self, tensors: Sequence[Tensor], sizes: Sequence[int], outputs: Sequence[Tensor]
    ) -> bool:
        """Run on fusedk's kernels, or return False and do nothing."""
        buffers = [*tensors, *outputs]
        if SESSIONS and (session := current_session()):
            self._tune(buffers, sizes, session)
        layouts, addresses = layout_key(buffers)
        planning = CONTROLS.now()
        key = (layouts, *sizes, planning)
        if (executable := self._plans.get(key)) is None and key not in self._plans:
            executable = self._plans.keep(key, self._prepare(buffers, sizes, planning))
        return executable is not None and executable.run(buffers, addresses)

    def run(
        self, tensors: Sequence[Tensor], sizes: Sequence[int], outputs: Sequence[Tensor]
    ) -> None:
        if not self.launch(tensors, sizes, outputs):
            # A kernel cannot be built or trusted, so each op chooses for itself.
            values = self._evaluate(
                [*tensors, *sizes], lambda op, given, _: op.execute(given, self.policy)
            )
            for (index, item), output in zip(self.outputs, outputs, strict=True):
                output.copy_(results_in(values[index])[item])

    def _prepare(
        self, given: Sequence[Tensor], sizes: Sequence[int], planning: Planning
    ) -> Executable | None:
        with without_modes():
            buffers = list(map(_stand_in_for, given))
            inputs = len(buffers) - len(self.outputs)
            try:
                runtime = runtime_for(given[0].device)
                usable = planning.applied_to(runtime.device)
                tensors, outputs = buffers[:inputs], buffers[inputs:]
                # One op alone needs no list, and its stock result then no copy.
                with_stock = len(self.instructions) > 1
                self._hold_contests(given, buffers, sizes, usable.under(self.policy))
                _, launches = self.plan(tensors, sizes, outputs, usable, with_stock)
                for call in (x for x in launches if isinstance(x, StockCall)):
                    log.info("%s is left to stock ops here: %s", call.steps[0].op.name, call.reason)
                return Executable(launches, buffers, runtime)
            except KernelError as error:
                warn_once(runtime.device.platform, error)
            except Unsupported:
                pass
            return None

    def _hold_contests(
        self, given: Sequence[Tensor], stand_ins: list[Tensor], sizes: Sequence[int], device: Device
    ) -> None:
        if not (device.name and contests.are_held(device, self.policy)):
            return
        inputs = len(stand_ins) - len(self.outputs)
        steps = self._steps(stand_ins[:inputs], sizes, outputs := stand_ins[inputs:])
        if contests.open_keys(steps, device):
            for settle in contests.REFEREES:
                settle(self._launches, steps, outputs, stand_ins, given, device)

    def _tune(self, buffers: Sequence[Tensor], sizes: Sequence[int], session: Session) -> None:
        with without_modes():
            stand_ins = list(map(_stand_in_for, buffers))
            inputs = len(buffers) - len(self.outputs)
            steps = self._steps(stand_ins[:inputs], sizes, stand_ins[inputs:])
            session.tune(self._launches, steps, stand_ins[inputs:], stand_ins, buffers)

    def _evaluate(
        self, values: list[Any], apply: Callable[[Op[..., Any], dict[str, Any], int], Any]
    ) -> list[Any]:
        for call in self.instructions:
            args = _resolved(call.args, values)
            kwargs = {name: _resolved(item, values) for name, item in call.kwargs.items()}
            if op := OPS.get(call.target):
                values.append(apply(op, op.bind(*args, **kwargs), len(values)))
            else:
                values.append(call.target(*args, **kwargs))
        return values


def _edition() -> str:
    """A saved function outlives the code that wrote its programs, whose ops may then differ."""
    return sources_digest("fusedk.lowering")[:8]


def _resolved(item: Any, values: Sequence[Any]) -> Any:
    if isinstance(item, list | tuple):
        return [_resolved(member, values) for member in item]
    return values[item.index] if isinstance(item, Value) else item


def _name(target: Any) -> str:
    """A program has one policy, so its ops go by the overloads that are always defined."""
    op = OPS.get(target)
    return "getitem" if target is operator.getitem else str(op.opaque if op else target)


def _target(name: str) -> Any:
    return operator.getitem if name == "getitem" else reduce(getattr, name.split("."), torch.ops)


def _encode(item: Any) -> dict[str, Any]:
    return {"$": item.index if isinstance(item, Value) else str(item).removeprefix("torch.")}


def _decode(item: dict[str, Any]) -> Any:
    if "$" not in item:
        return item
    return Value(item["$"]) if isinstance(item["$"], int) else getattr(torch, item["$"])
