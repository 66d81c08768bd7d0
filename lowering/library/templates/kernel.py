"""A user's function as a callable: checked, traced and planned once for each signature."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual

from fusedk.lowering.checks import ArgumentError, expect, expect_choice, expect_dtype
from fusedk.lowering.expression.tracing import trace
from fusedk.lowering.kernels.layouts import VECTOR_BYTES
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.templates.configs import Config
from fusedk.lowering.kernels.templates.operands import TemplateProblem, template_function
from fusedk.lowering.kernels.templates.template import Description, Template
from fusedk.lowering.ops.definition import Arguments, Op
from fusedk.lowering.oracle.reference import STATE
from fusedk.lowering.regions.executable import Executable
from fusedk.lowering.regions.program import Signature, stand_in
from fusedk.lowering.regions.tuning_sessions import SESSIONS, Session, current_session
from fusedk.lowering.runtime.controls import CONTROLS, Planning
from fusedk.lowering.runtime.platform import (
    Device,
    KernelError,
    Unsupported,
    runtime_for,
    warn_once,
)
from fusedk.lowering.runtime.targets import description_of
from fusedk.lowering.torch_internals import without_autocast, without_modes

Argument = Tensor | float
# A number's signature is its text, since 0.0 equals -0.0 and NaN does not equal itself.
Signatures = tuple[Signature | str, ...]
_PLANS_KEPT = 256
_MOST_TENSORS = 16


@dataclass(frozen=True)
class Traced:
    """A traced call, whose tensors are replaced with `meta` tensors for planning."""

    arguments: Sequence[Argument]
    problem: TemplateProblem

    @property
    def tensors(self) -> list[Tensor]:
        return _tensors_in(self.arguments)


class Kernel(ABC):
    """A user's function as a kernel of tensors and numbers. `config` forces a configuration."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        expect(callable(function), f"expected a function, not {type(function).__name__}")
        self.function = function
        self._trace = lru_cache(_PLANS_KEPT)(self._trace_anew)
        self._prepare = lru_cache(_PLANS_KEPT)(self._prepare_anew)

    def _operands(self, arguments: Sequence[Argument]) -> tuple[list[str], Sequence[Argument]]:
        """Return the C++ names of the operands that the kernel computes, and all the operands."""
        return [], arguments

    @abstractmethod
    def _layout(self, value: Tensor) -> Tensor:
        """An empty result, given what the function returns."""

    @abstractmethod
    def _templates(self, traced: Traced) -> Sequence[Template[Any]]:
        """The templates that can do the call, with the default first."""

    def _finish(self, value: Tensor) -> Tensor:
        """The result, given what the function returns."""
        return value

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *arguments: Argument, config: Config | None = None) -> Tensor:
        signatures, tensors = _signatures(arguments), _tensors_in(arguments)
        device = tensors[0].device
        for x in tensors:
            if x.device != device:
                raise ArgumentError(f"the tensors are on {device} and on {x.device}")
        expect(config is None or isinstance(config, Config), "config is not a configuration")
        if SESSIONS and config is None and (session := current_session()):
            self._tune(signatures, tensors, session)
        like, executable = self._prepare(signatures, config, device, CONTROLS.planning)
        result = _room_for(like, device)
        if executable and not STATE.stock_only and all(map(_is_plain, tensors)):
            buffers = [*tensors, result]
            if executable.run(buffers, [x.data_ptr() for x in buffers]):
                return result
        return result.copy_(self._in_float32(arguments))

    def describe(
        self, *arguments: Argument, config: Config | None = None, platform: str = "cuda"
    ) -> Description:
        """Describe the launch for such a call. The tensors may be on `meta`, with no GPU."""
        expect_choice("platform", platform, ("cuda", "hip", "mps"))
        with without_modes():
            traced = self._traced(_signatures(arguments))
            try:
                template = self._template(traced, config)
            except Unsupported as reason:
                raise ArgumentError(str(reason)) from None
            device = CONTROLS.planning.applied_to(description_of(platform))
            if config:
                return template.describe(config, device)
            chosen, origin = template.choice(device).decision
            return replace(template.describe(chosen, device), origin=origin)

    def plan(
        self, arguments: Sequence[Argument], config: Config | None, device: Device
    ) -> tuple[Traced, list[Launch]]:
        traced = self._traced(_signatures(arguments))
        return traced, self._launches(traced, config, device)

    def _template(self, traced: Traced, config: Config | None) -> Template[Any]:
        supported(all(x.numel() for x in traced.tensors), "a tensor is empty")
        templates = self._templates(traced)
        for template in templates:
            if config is None or isinstance(config, template.config_type):
                return template
        wanted = " or ".join(template.config_type.__name__ for template in templates)
        raise ArgumentError(f"config is a {type(config).__name__}, expected a {wanted}")

    def _launches(self, traced: Traced, config: Config | None, device: Device) -> list[Launch]:
        template = self._template(traced, config)
        if config and (reason := template.describe(config, device).reason):
            raise ArgumentError(f"{template.name} cannot run as {config}: {reason}")
        supported(device.platform != "cpu", "templates have no CPU kernels")
        return template.launches(config, device) if config else template.plan(device)

    def _checked_launches(
        self, traced: Traced, config: Config | None, device: Device
    ) -> list[Launch]:
        """The launches, with a step that says what they must compute."""
        launches = self._launches(traced, config, device)
        check = Step(_Check(self._in_float32), {"given": traced.arguments}, traced.problem.result)
        steps = [check]
        return [replace(launch, steps=steps) for launch in launches]

    def _prepare_anew(
        self,
        signatures: Signatures,
        config: Config | None,
        device: torch.device,
        planning: Planning,
    ) -> tuple[Tensor, Executable | None]:
        with without_modes():
            traced = self._traced(signatures)
            result = traced.problem.result
            try:
                runtime = runtime_for(device)
                launches = self._checked_launches(
                    traced, config, planning.applied_to(runtime.device)
                )
                return result, Executable(launches, [*traced.tensors, result], runtime)
            except KernelError as error:
                warn_once(runtime.device.platform, error)
            except Unsupported:
                pass
            return result, None

    def _tune(self, signatures: Signatures, tensors: list[Tensor], session: Session) -> None:
        if STATE.stock_only or not all(map(_is_plain, tensors)):
            return
        with without_modes():
            traced = self._traced(signatures)
            result = traced.problem.result
            session.tune(
                lambda _, __, device: self._checked_launches(traced, None, device),
                (),
                [result],
                [*traced.tensors, result],
                [*tensors, _room_for(result, tensors[0].device)],
            )

    def _traced(self, signatures: Signatures) -> Traced:
        """Trace once for each layout of the tensors. Numbers stay run-time parameters."""
        traced = self._trace(tuple(None if isinstance(x, str) else x for x in signatures))
        pairs = zip(signatures, traced.arguments, strict=True)
        arguments = [float(x) if isinstance(x, str) else tensor for x, tensor in pairs]
        numbers = [x for x in arguments if isinstance(x, float)]
        return Traced(arguments, replace(traced.problem, numbers=numbers))

    def _trace_anew(self, signatures: tuple[Signature | None, ...]) -> Traced:
        arguments = [0.0 if x is None else stand_in(x) for x in signatures]
        tensors = _tensors_in(arguments)
        expect(len(tensors) <= _MOST_TENSORS, f"a call may have {_MOST_TENSORS} tensors at most")
        for index, x in enumerate(arguments):
            if isinstance(x, Tensor):
                expect_dtype(f"argument {index}", x.dtype)
        names, operands = self._operands(arguments)
        read, counts = operands[len(names) :], {"tensors": 0, "numbers": 0}
        for x in read:
            kind = "tensors" if isinstance(x, Tensor) else "numbers"
            names.append(f"{kind}[{counts[kind]}]")
            counts[kind] += 1
        try:
            shape = torch.broadcast_shapes(*(x.shape for x in _tensors_in(operands)))
            examples = _as_tensors(operands, tensors[0].device)
            value = self.function(*examples)
            expect(isinstance(value, Tensor), "the function must return one tensor")
            expression, _ = trace(self.function, [x.float() for x in examples])
        except (RuntimeError, TypeError) as error:
            raise ArgumentError(f"the function cannot be traced: {error}") from error
        expect_dtype("the function's result", value.dtype)
        expect(
            value.shape == shape,
            f"the function's result has shape {list(value.shape)}, and its arguments {list(shape)}",
        )
        inputs = [x.expand(shape) for x in _tensors_in(read)]
        return Traced(
            arguments,
            TemplateProblem(template_function(expression, names), inputs, (), self._layout(value)),
        )

    def _in_float32(self, arguments: Sequence[Argument]) -> Tensor:
        """What the kernel computes, in stock ops."""
        wide = [x.float() if isinstance(x, Tensor) else x for x in arguments]
        with without_autocast():
            operands = _as_tensors(self._operands(wide)[1], _tensors_in(wide)[0].device)
            return self._finish(self.function(*operands).float())


class _Check(Op[..., Tensor]):
    """A stand-in op, unregistered with torch, that gives the first-use check its reference."""

    def __init__(self, stock: Callable[[Sequence[Argument]], Tensor]) -> None:
        self.reference, self.writes = stock, ()

    def fallback(self, arguments: Arguments, spelling: Callable[..., Any] | None = None) -> Tensor:
        return self.reference(arguments["given"])


def _room_for(like: Tensor, device: torch.device) -> Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)


def _tensors_in(arguments: Sequence[Argument]) -> list[Tensor]:
    return [x for x in arguments if isinstance(x, Tensor)]


def _as_tensors(arguments: Sequence[Argument], device: torch.device) -> list[Tensor]:
    one = torch.ones((), dtype=torch.float32, device=device)
    return [x if isinstance(x, Tensor) else one * x for x in arguments]


def _is_plain(x: Tensor) -> bool:
    """Whether a kernel may read `x`: it is no subclass or lazy negation, and needs no gradient."""
    tracked = (x.requires_grad and torch.is_grad_enabled()) or unpack_dual(x).tangent is not None
    return type(x) in (Tensor, nn.Parameter) and not (tracked or x.is_neg())


def _signatures(arguments: Sequence[Argument]) -> Signatures:
    expect(_tensors_in(arguments), "a call needs at least one tensor")
    return tuple(map(_signature, arguments))


def _signature(x: Argument) -> Signature | str:
    if isinstance(x, Tensor):
        return x.shape, x.stride(), x.dtype, x.data_ptr() % VECTOR_BYTES
    expect(isinstance(x, int | float), f"expected a tensor or a number, not {type(x).__name__}")
    return repr(float(x))
