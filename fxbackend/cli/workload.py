"""A model with the inputs of one call, and what the command line asks of them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fusedk.cli.errors import refuse_unless
from fusedk.cli.known_values import KnownValues
from fusedk.lowering.graph.nodes import tensors_in
from fusedk.lowering.torch_internals import (
    FakeTensorMode,
    is_traceable_wrapper_subclass,
    tree_map_only,
)

Weights = Literal["none", "random", "pretrained"]
Attention = Literal["sdpa", "eager"]
_INPUTS_DESCRIBED = 4


@dataclass(frozen=True)
class Request:
    """None and False leave a thing to the target. `device` is where to put the tensors."""

    device: torch.device | None = None
    needs_values: bool = False
    dtype: torch.dtype | None = None
    batch: int | None = None
    length: int | None = None
    decode: bool = False
    train: bool = False
    attention: Attention | None = None
    weights: Weights | None = None
    trust_remote_code: bool = False
    target: str | None = None  # The platform or the card that is reported.

    def __post_init__(self) -> None:
        refuse_unless(not (self.decode and self.train), "--decode and --train exclude each other")

    def refuse(self, *names: str, because: str) -> None:
        for name in names:
            refuse_unless(not getattr(self, name), f"--{name} does not apply: {because}")


@dataclass
class Workload:
    model: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    train: bool = False
    fake_mode: FakeTensorMode | None = None
    is_cheap_to_fill: bool = False  # With random weights, should fake ones not do.
    remark: str = ""
    quantisation: dict[str, Any] | None = None  # As the report's key of that name.
    known_values: KnownValues = field(default_factory=KnownValues)
    # Undoes what a call does to its inputs, so that the next call is the same.
    rewind: Callable[[], None] = lambda: None

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as modes, torch.set_grad_enabled(self.train):
            if self.fake_mode:
                modes.enter_context(self.fake_mode)
                modes.enter_context(self.known_values)
            yield

    def tensors(self) -> list[Tensor]:
        weights = self.model.parameters() if isinstance(self.model, nn.Module) else ()
        return [*weights, *tensors_in((self.args, self.kwargs))]

    def device(self) -> torch.device:
        devices = (x.device for x in self.tensors() if x.device.type != "cpu")
        return next(devices, torch.device("cpu"))

    def describe(self) -> str:
        inputs = [
            f"{name} {list(x.shape)}".strip()
            for name, x in (*(("", x) for x in self.args), *self.kwargs.items())
            if isinstance(x, Tensor)
        ]
        if len(inputs) > _INPUTS_DESCRIBED:
            inputs[_INPUTS_DESCRIBED:] = ["..."]
        dtypes = [str(x.dtype) for x in self.tensors() if x.is_floating_point()]
        parts = [
            getattr(self.model, "__name__", type(self.model).__name__),
            *(dtype.removeprefix("torch.") for dtype in dtypes[:1]),
            "training" if self.train else "inference",
            self.remark,
            *inputs,
        ]
        return ", ".join(filter(None, parts))

    def move(self, device: torch.device | None, dtype: torch.dtype | None) -> None:
        def moved(x: Tensor) -> Tensor:
            return x.to(device, dtype if x.is_floating_point() else None)

        if isinstance(self.model, nn.Module):
            self.model.to(device, dtype)
        self.args, self.kwargs = tree_map_only(Tensor, moved, (self.args, self.kwargs))

    def fake_meta_tensors(self) -> None:
        """Let `meta` tensors pose as CPU tensors, since models and Dynamo refuse the former."""
        mode = self.fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        fakes: dict[Tensor, Tensor] = {}  # Tied weights stay tied.

        def faked(x: Tensor) -> Tensor:
            if x.is_meta and x not in fakes:
                with mode:
                    fake = _remade(x, faked) if is_traceable_wrapper_subclass(x) else _on_cpu(x)
                    is_weight = isinstance(x, nn.Parameter)
                    fakes[x] = nn.Parameter(fake, x.requires_grad) if is_weight else fake
            return fakes.get(x, x)

        for module in self.model.modules() if isinstance(self.model, nn.Module) else ():
            for table in (module._parameters, module._buffers, vars(module)):
                table.update({k: faked(x) for k, x in table.items() if isinstance(x, Tensor)})  # type: ignore[misc]
        self.args, self.kwargs = tree_map_only(Tensor, faked, (self.args, self.kwargs))


def _on_cpu(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cpu")


def _remade(wrapper: Any, change: Callable[[Tensor], Tensor]) -> Tensor:
    """A tensor subclass, such as a quantised weight, around other parts."""
    names, settings = wrapper.__tensor_flatten__()
    parts = {name: change(getattr(wrapper, name)) for name in names}
    remade: Tensor = wrapper.__tensor_unflatten__(parts, settings, wrapper.shape, wrapper.stride())
    return remade
