"""Groups of pointwise nodes that would become one op, and whether a kernel can hold them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fusedk.lowering import ops
from fusedk.lowering.graph.nodes import SYMBOLIC, named_arguments, readers_of, value_of
from fusedk.lowering.kernels import table
from fusedk.lowering.kernels.norm.forward import plan_norm
from fusedk.lowering.kernels.norm.gradients import plan_norm_gradients
from fusedk.lowering.kernels.records import Step
from fusedk.lowering.ops.definition import OPS, Op
from fusedk.lowering.ops.policy import Policy
from fusedk.lowering.passes.expression_calls import expression_call
from fusedk.lowering.passes.op_nodes import device_of, example_key, in_example
from fusedk.lowering.regions.dataflow import Dataflow
from fusedk.lowering.regions.epilogues import with_epilogue
from fusedk.lowering.runtime.platform import Unsupported
from fusedk.lowering.torch_internals import storage_of, tree_map_only


@dataclass(eq=False)
class Growth:
    """The pointwise work that joins one core: groups in order, with views between them."""

    core: fx.Node
    groups: list[list[fx.Node]]  # The last node of each gives its result.
    before_core: bool = False  # The one group gives the rows of a norm.


class Judge:
    """Asks the planner about growths. A model repeats its layers, and each is planned once."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._verdicts: dict[Any, str | None] = {}

    def refusal(self, growth: Growth) -> str | None:
        """Why the core's kernel cannot also do this work, at the example's sizes."""
        try:
            calls = [(OPS[growth.core.target], [*named_arguments(growth.core).values()])]
            calls += [expression_call(group) for group in growth.groups]  # type: ignore[misc]
            results = [growth.core, *(group[-1] for group in growth.groups)]
            followers = [*growth.groups, []]
            stored = [
                set(readers_of(x)) - set(later) for x, later in zip(results, followers, strict=True)
            ]
            steps = _steps_of([(op, value_of(given)) for op, given in calls], value_of(results))
            outputs = [step.result for step, others in zip(steps, stored, strict=True) if others]
            key = (_key_of(steps, outputs), growth.before_core, device_of(growth.core))
        except Unsupported as reason:
            return str(reason)
        if key not in self._verdicts:
            self._verdicts[key] = self._plan(growth, steps, outputs)
        return self._verdicts[key]

    def _plan(self, growth: Growth, steps: list[Step], outputs: list[Tensor]) -> str | None:
        device, (core, *chain) = device_of(growth.core).under(self._policy), steps
        try:
            if not device.architecture.is_gpu:  # There a launch is only a call.
                table.plan(chain[-1], device)
            elif growth.before_core and core.op is ops.norm_gradient:
                plan_norm_gradients(core, None, device, chain[0], stores_first=True)
            elif growth.before_core:
                plan_norm(core, device, chain[0], stores_first=True)
            else:
                with_epilogue(core, chain, Dataflow(steps, outputs), device, self._policy)
        except Unsupported as reason:
            return str(reason)
        return None


def _steps_of(calls: Sequence[tuple[Op[..., Any], Any]], results: Sequence[Tensor]) -> list[Step]:
    """The calls as steps, whose planning tensors share memory as the traced ones do."""
    memory: dict[int, Tensor] = {}

    def planning(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return in_example(x)
        if storage_of(x) not in memory:
            size = in_example(x.untyped_storage().nbytes())
            memory[storage_of(x)] = torch.empty(size, dtype=torch.uint8, device="meta")
        layout = tree_map_only(SYMBOLIC, in_example, [x.storage_offset(), [*x.shape], x.stride()])
        room = torch.empty(0, dtype=x.dtype, device="meta")
        return room.set_(memory[storage_of(x)].untyped_storage(), *layout)

    given = tree_map_only((Tensor, *SYMBOLIC), planning, [arguments for _, arguments in calls])
    return [
        Step(op, op.bind(*arguments), planning(result))
        for (op, _), arguments, result in zip(calls, given, results, strict=True)
    ]


def _key_of(steps: Sequence[Step], outputs: Sequence[Tensor]) -> Any:
    tensors = [x for step in steps for x in (*step.operands.values(), step.result)]
    first_uses = {storage_of(x): place for place, x in reversed([*enumerate(tensors)])}
    sharing = [(first_uses[storage_of(x)], x.storage_offset()) for x in (*tensors, *outputs)]
    calls = [(step.op, [*step.arguments.values()], step.result) for step in steps]
    return example_key(calls), tuple(sharing)
