"""A gradient formula: an op's forward and backward passes, written in other ops."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.ops.definition import LIBRARY, Arguments, Op, without_views
from fusedk.lowering.ops.policy import POLICIES, Policy, default_policy
from fusedk.lowering.runtime.platform import Unsupported, runtime_for
from fusedk.lowering.torch_internals import is_fake, without_autocast

# Calls an op with these arguments. Planning passes one that only plans it.
Run = Callable[..., Any]


@dataclass(frozen=True)
class FormulaCall:
    """One call of the op. `wanted` names the arguments that need a gradient."""

    op: Op[..., Any]
    run: Run
    arguments: Arguments
    wanted: Collection[str]

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]


# A forward pass returns the result, and then the tensors to save. A backward pass takes the call,
# the result's gradient and the saved tensors, and returns the arguments' gradients by name.
# Several results, and their gradients, are one tuple.
Forward = Callable[[FormulaCall], Sequence[Any]]
Backward = Callable[..., dict[str, Tensor]]


def keep_nothing(call: FormulaCall) -> tuple[Tensor, ...]:
    """The forward pass of an op whose gradient needs only its arguments."""
    return (call.run(call.op, **call.arguments),)


class Formula:
    """An op's gradient formula, which defines `fusedk::name.training_<policy>` for each policy.

    Tracing leaves only the ops that the two passes call. `check` raises `Unsupported` for
    arguments that they do not take.
    """

    def __init__(
        self,
        op: Op[..., Any],
        forward: Forward,
        backward: Backward,
        check: Callable[[Arguments], None] = lambda _: None,
    ) -> None:
        self.op, self.forward, self.backward, self.check = op, forward, backward, check
        self.with_policy = {policy: self._define(policy) for policy in POLICIES}
        op.direct = self._call_directly

    def _define(self, policy: Policy) -> Any:
        name = f"{self.op.name}.training_{policy}"
        LIBRARY.define(name + self.op.schema)
        LIBRARY.impl(name, partial(self.apply, policy), "CompositeImplicitAutograd")
        return self.op.overload(f"training_{policy}")

    def apply(self, policy: Policy, *args: Any, **kwargs: Any) -> Any:
        arguments = self.op.bind(*args, **kwargs)
        self.op.layout(arguments)  # So that an error names this op, and not one of its parts.
        # Even without grad mode, an autograd Function would be told that gradients are needed.
        if not torch.is_grad_enabled():
            with without_autocast():
                return self.forward(FormulaCall(self.op, partial(_run, policy), arguments, ()))[0]
        return _Differentiated.apply(self, policy, *arguments.values())  # type: ignore[no-untyped-call]

    def _call_directly(self, *args: Any, **kwargs: Any) -> Any:
        # A rule calls the op on fake tensors, and must record the op itself.
        real = (x for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and not is_fake(x))
        learned = [x for x in real if x.requires_grad]
        if learned and torch.is_grad_enabled() and self._takes(learned[0].device, *args, **kwargs):
            return self.apply(default_policy(), *args, **kwargs)
        return self.op.opaque(*args, **kwargs)

    def _takes(self, device: torch.device, /, *args: Any, **kwargs: Any) -> bool:
        try:
            self.check(self.op.bind(*args, **kwargs))
            return runtime_for(device).device.platform != "cpu"
        except Unsupported:
            return False


def _run(policy: Policy, op: Op[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return op.with_policy[policy](*args, **kwargs)


def _call(
    formula: Formula, policy: Policy, args: Sequence[Any], needed: Sequence[bool]
) -> FormulaCall:
    arguments = formula.op.bind(*args)
    wanted = [name for name, needs in zip(arguments, needed, strict=True) if needs]
    return FormulaCall(formula.op, partial(_run, policy), arguments, wanted)


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, formula: Formula, policy: Policy, *args: Any) -> Any:
        with without_autocast():
            result, *kept = formula.forward(_call(formula, policy, args, ctx.needs_input_grad[2:]))
        ctx.formula, ctx.policy = formula, policy
        ctx.others = {place: x for place, x in enumerate(args) if not isinstance(x, Tensor)}
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in args), *kept)
        return without_views(result)

    @staticmethod
    def backward(ctx: Any, *of_results: Tensor) -> tuple[Tensor | None, ...]:
        incoming = of_results if len(of_results) > 1 else of_results[0]
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad[2:]
        args = [ctx.others.get(place, x) for place, x in enumerate(saved[: len(needed)])]
        call = _call(ctx.formula, ctx.policy, args, needed)
        with without_autocast():
            if torch.is_grad_enabled():
                found = _differentiable_gradients(call, incoming)
            else:
                found = ctx.formula.backward(call, incoming, *saved[len(needed) :])
        return None, None, *(found[n] if n in call.wanted else None for n in call.arguments)


def _differentiable_gradients(
    call: FormulaCall, incoming: Tensor | Sequence[Tensor]
) -> dict[str, Tensor]:
    """Differentiate the reference, for double backward: the saved tensors have no graph."""
    # One tensor may be two arguments, so each gets its own view.
    leaves = {name: call[name].view_as(call[name]) for name in call.wanted}
    result = call.op.fallback(call.arguments | leaves, call.op.reference)
    found = torch.autograd.grad(result, list(leaves.values()), incoming, create_graph=True)
    return dict(zip(leaves, found, strict=True))
