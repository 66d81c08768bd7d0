"""How a plain-PyTorch reference becomes an op under `torch.ops.fusedk`."""

import inspect
import re
from collections.abc import Callable, Sequence
from functools import partial
from threading import Lock
from typing import Any, ClassVar, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fusedk.lowering.checks import ArgumentError, expect
from fusedk.lowering.ops.policy import Policy, default_policy
from fusedk.lowering.shapes import with_strides
from fusedk.lowering.torch_internals import (
    OpOverload,
    in_forward_mode,
    is_view_of_another,
    tree_flatten,
    tree_leaves,
    tree_unflatten,
    without_autocast,
)

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])
Arguments = dict[str, Any]

LIBRARY = torch.library.Library("fusedk", "FRAGMENT")
OPS: dict[object, "Op[..., Any]"] = {}  # By their overloads, as they stand in a graph.


class _Overloads(dict[Policy, "OpOverload[..., Any]"]):
    """An op's overload for each policy, defined on first use to keep the import fast."""

    _lock = Lock()

    def __init__(self, define: Callable[[Policy], "OpOverload[..., Any]"]) -> None:
        self._define = define

    def __missing__(self, policy: Policy) -> "OpOverload[..., Any]":
        with self._lock:
            return self.get(policy) or self.setdefault(policy, self._define(policy))


def define_overloads(policy: Policy) -> None:
    """Define every op's overload for `policy`, since cached or saved code looks them up by name."""
    for each in list(OPS.values()):
        each.with_policy[policy]


class Op(Generic[P, R]):
    """One operation, defined by its reference.

    `fusedk::name` is opaque to a compiler and runs our kernel where there is one.
    `fusedk::name.own`, and the like for the other policies, ignore FUSEDK_KERNELS.
    `fusedk::name.inline` has the same meaning, and dissolves into stock PyTorch ops when traced.
    If the reference is not `traceable`, as one that reads sizes off the device, it stays opaque.
    If the layout `refuses_overlap`, what the op writes may share a buffer with its other operands.
    If it `is_random`, no pass merges two calls of it, or changes their order.
    """

    # Runs an op on fusedk's kernels. A higher layer sets it, since ops may not import those.
    executor: ClassVar[Callable[["Op[..., Any]", Arguments, Policy], Any]] = staticmethod(
        lambda op, arguments, _: op.fallback(arguments)
    )

    def __init__(
        self,
        reference: Callable[P, R],
        layout: Callable[..., Any],
        writes: Sequence[str],
        traceable: bool = True,
        refuses_overlap: bool = False,
        is_random: bool = False,
    ) -> None:
        self.name = reference.__name__
        self.reference = reference
        self.writes = tuple(writes)
        self.refuses_overlap = refuses_overlap
        self.__doc__ = reference.__doc__
        self.__signature__ = inspect.signature(reference)
        self._defaults = {name: p.default for name, p in self.__signature__.parameters.items()}
        self._required = sum(x is inspect.Parameter.empty for x in self._defaults.values())
        self._layout = layout
        self.vendor: Callable[..., Any] = reference  # A quicker spelling in stock ops.

        # Torch 2.11 fails on a written argument that has its default, so `__call__` supplies that.
        schema = torch.library.infer_schema(reference, mutates_args=self.writes)
        self.schema = re.sub(r"(!\)\? \w+)=None", r"\1", schema)
        self._optional_writes = [
            (place, name)
            for place, (name, parameter) in enumerate(self.__signature__.parameters.items())
            if name in self.writes and parameter.default is None
        ]
        tags = [torch.Tag.nondeterministic_seeded] if is_random else []
        self.opaque = self._define_opaque("default", self._run_ours, tags)
        self.direct: Callable[..., Any] = self.opaque  # An op with a gradient formula has its own.
        self.with_policy = _Overloads(self._define_with_policy)
        if traceable:
            LIBRARY.define(f"{self.name}.inline{self.schema}")
            LIBRARY.impl(f"{self.name}.inline", self._run_stock, "CompositeImplicitAutograd")
        else:
            self._define_opaque("inline", self._run_stock, [torch.Tag.cudagraph_unsafe])
        self.inline = self.overload("inline")
        OPS[self.opaque] = self

    def vendor_spelling(self, spelling: F) -> F:
        self.vendor = spelling
        return spelling

    def overload(self, name: str) -> "OpOverload[..., Any]":
        return getattr(getattr(torch.ops.fusedk, self.reference.__name__), name)  # type: ignore[no-any-return]

    def execute(self, arguments: Arguments, policy: Policy) -> Any:
        return Op.executor(self, arguments, policy)

    def _run_ours(self, *args: Any, policy: Policy | None = None) -> Any:
        return self.execute(self.bind(*args), policy or default_policy())

    def _run_stock(self, *args: Any) -> Any:
        return self.fallback(self.bind(*args))

    def _define_with_policy(self, policy: Policy) -> "OpOverload[..., Any]":
        overload = self._define_opaque(policy, partial(self._run_ours, policy=policy))
        OPS[overload] = self
        return overload

    def _define_opaque(
        self, overload: str, run: Callable[..., Any], tags: Sequence[torch.Tag] = ()
    ) -> "OpOverload[..., Any]":
        definition = torch.library.custom_op(
            f"fusedk::{self.reference.__name__}.{overload}".removesuffix(".default"),
            lambda *args: without_views(run(*args)),
            mutates_args=self.writes,
            schema=self.schema,
            tags=tags,
        )
        definition.register_fake(lambda *args: self.layout(self.bind(*args)))
        if not self.writes:
            definition.register_autograd(
                partial(self._gradients, overload), setup_context=self._save
            )
        return self.overload(overload)

    def __repr__(self) -> str:
        return f"fusedk.ops.{self.name}"

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling():
            call: Callable[..., Any] = self.opaque
        elif _has_tangent(args, kwargs):  # An opaque op would drop it in silence.
            return self.fallback(self.bind(*args, **kwargs), self.reference)  # type: ignore[no-any-return]
        else:
            call = self.direct
        absent = {name: None for place, name in self._optional_writes if place >= len(args)}
        result: R = call(*args, **{**absent, **kwargs})
        return result

    def bind(self, *args: Any, **kwargs: Any) -> Arguments:
        """Every argument by name, defaults included."""
        if not kwargs and self._required <= len(args) <= len(self._defaults):  # Far quicker.
            return self._defaults | dict(zip(self._defaults, args, strict=False))
        bound = self.__signature__.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.arguments

    def layout(self, arguments: Arguments) -> Any:
        """Check the arguments and return an empty result. Every implementation has its strides."""
        try:
            _check_one_device(arguments)
            return self._layout(**arguments)
        except ArgumentError as error:
            raise ArgumentError(f"{self.name}: {error}") from None

    def check(self, arguments: Arguments) -> None:
        """Check the arguments within another op's layout, which puts its own name to an error."""
        self._layout(**arguments)

    def fallback(self, arguments: Arguments, spelling: Callable[..., Any] | None = None) -> Any:
        """Compute the result with stock PyTorch ops, by default in the vendor's `spelling`.

        Only the reference is sure to have second and forward-mode derivatives.
        """
        wanted = self.layout(arguments)
        with without_autocast():  # The op's dtypes follow from its arguments alone.
            result = (spelling or self.vendor)(**arguments)
        if isinstance(wanted, tuple):
            return tuple(map(with_strides, result, wanted))
        return None if wanted is None else with_strides(result, wanted)

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        leaves, ctx.structure = tree_flatten(tuple(inputs))
        ctx.leaves = [_SAVED if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        ctx.needed = [isinstance(leaf, Tensor) and leaf.requires_grad for leaf in leaves]
        ctx.save_for_backward(*(leaf for leaf in leaves if isinstance(leaf, Tensor)))

    def _gradients(self, overload: str, ctx: Any, *incoming: Tensor) -> tuple[Any, ...]:
        """Differentiate the reference, recomputing it."""
        leaves = saved_leaves(ctx)
        wanted = [i for i, needed in enumerate(ctx.needed) if needed]
        spelling = self.reference if torch.is_grad_enabled() else None
        with torch.enable_grad():
            for i in wanted:
                leaves[i] = leaves[i].view_as(leaves[i])  # One tensor may be two arguments.
            result = self.fallback(self.bind(*tree_unflatten(leaves, ctx.structure)), spelling)
        pairs = zip(results_in(result), incoming, strict=True)
        results, seeds = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
        found = torch.autograd.grad(
            results, [leaves[i] for i in wanted], seeds, create_graph=torch.is_grad_enabled()
        )
        by_leaf = dict(zip(wanted, found, strict=True))
        gradients = tree_unflatten([by_leaf.get(i) for i in range(len(leaves))], ctx.structure)
        return tuple(gradients[: len(ctx.needs_input_grad)])


def _has_tangent(*arguments: Any) -> bool:
    if not in_forward_mode():
        return False
    tensors = (x for x in tree_leaves(arguments) if isinstance(x, Tensor))
    return any(forward_ad.unpack_dual(x).tangent is not None for x in tensors)


def results_in(result: Any) -> tuple[Tensor, ...]:
    """Return an op's results as a tuple, whether it gives none, one or several."""
    if result is None:
        return ()
    return tuple(result) if isinstance(result, list | tuple) else (result,)


def without_views(result: Any) -> Any:
    """Detach the results that are views, since autograd would forbid writing to them."""
    if isinstance(result, tuple):
        return tuple(map(without_views, result))
    return result.detach() if isinstance(result, Tensor) and is_view_of_another(result) else result


_SAVED = object()


def saved_leaves(ctx: Any) -> list[Any]:
    saved = iter(ctx.saved_tensors)
    return [next(saved) if leaf is _SAVED else leaf for leaf in ctx.leaves]


def _check_one_device(arguments: Arguments) -> None:
    first = None
    for name, argument in arguments.items():
        for tensor in tree_leaves(argument) if isinstance(argument, list) else (argument,):
            if isinstance(tensor, Tensor):
                first = first or (name, tensor.device)
                expect(
                    tensor.device == first[1],
                    f"{name} is on {tensor.device}, but {first[0]} is on {first[1]}",
                )


def op(
    layout: Callable[..., Any],
    writes: Sequence[str] = (),
    traceable: bool = True,
    refuses_overlap: bool = False,
    is_random: bool = False,
) -> Callable[[Callable[P, R]], Op[P, R]]:
    """Define an op. `layout` takes the same arguments, checks them and returns an empty result."""
    return lambda reference: Op(reference, layout, writes, traceable, refuses_overlap, is_random)
