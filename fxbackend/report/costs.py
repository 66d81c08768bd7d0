"""What an op costs: arithmetic and memory traffic, worked out from its shapes."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from fusedk.lowering.graph.nodes import SYMBOLIC, aten, tensors_in
from fusedk.lowering.ops.definition import OPS
from fusedk.lowering.passes.op_nodes import in_example
from fusedk.lowering.torch_internals import (
    HigherOrderOperator,
    OpOverload,
    OpOverloadPacket,
    TorchDispatchMode,
    backward_pass_number,
    is_composite,
    run_composite,
    schema_of,
    tree_map_only,
    without_modes,
)

# Roughly what a GPU computes while it moves a byte. It serves only to rank ops.
_FLOPS_PER_BYTE = 100
_FREE = {aten._unsafe_view, aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}
_COPIES = {
    *(aten._to_copy, aten.cat, aten.clone, aten.copy_, aten.repeat, aten.roll, aten.stack),
    *(aten.embedding, aten.gather, aten.index, aten.index_select),
    *(aten.index_copy_, aten.index_put_),
}
_WHOLE_LAYERS = {aten._native_multi_head_attention, aten._transformer_encoder_layer_fwd}
# Torch's own ops that do more than one operation for each element, and may have no formula.
_COSTLY = re.compile(r"mm\b|mm_|rnn|lstm|linalg|fft|dist\b|dist_|conv(?!ert)|attention|trilinear")
_PRODUCTS = re.compile(r"linear|matmul|einsum|tensordot|mlp|experts|product")
_PLAIN_NAMESPACES = re.compile(r"aten|prims?|fusedk|inductor|streams|profiler|_dtensor|_?c10d.*")
# Higher-order ops whose bodies run any number of times, or cannot be read.
_OPAQUE = re.compile(r"while_loop|scan|map_impl|triton_kernel|call_torchbind|flat_apply")


@dataclass(frozen=True)
class Cost:
    flops: int = 0
    bytes: int = 0
    is_known: bool = True  # If not, the FLOPs are only those that could be seen.

    def __add__(self, other: "Cost") -> "Cost":
        is_known = self.is_known and other.is_known
        return Cost(self.flops + other.flops, self.bytes + other.bytes, is_known)

    def times(self, calls: int) -> "Cost":
        return Cost(self.flops * calls, self.bytes * calls, self.is_known or not calls)

    @property
    def weight(self) -> int:
        return max(self.flops, self.bytes * _FLOPS_PER_BYTE)


class Meter(TorchDispatchMode):
    """Notes the cost of each op of a forward pass that runs under it, and shows it to `watch`."""

    supports_higher_order_operators = True

    def __init__(self, watch: Callable[[Any, Any, Any], None] = lambda *_: None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[tuple[str, Cost]] = []
        self._watch = watch

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Or Dynamo would compile nothing under this mode.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (
            not isinstance(func, OpOverload)
            or func.namespace == "prim"
            or backward_pass_number() >= 0
        ):
            return func(*args, **kwargs)
        if is_composite(func):
            with self:  # Under inference mode, `linear` and its like arrive whole.
                return run_composite(func, *args, **kwargs)
        result = func(*args, **kwargs)
        self._watch(func, args, kwargs)
        if not func.is_view and func.overloadpacket not in _FREE:
            self.calls.append((func.overloadpacket.__name__, _cost(func, args, kwargs, result)))
        return result


def _cost(func: Any, args: Any, kwargs: Any, result: Any) -> Cost:
    operands, results = tensors_in((args, kwargs)), tensors_in(result)
    if not all(map(_is_countable, operands + results)):
        return _unmeasured(func)
    if func in OPS:
        return cost_of_call(func, args, kwargs)
    if func.overloadpacket in _COPIES:  # They touch no more of a table or cache than they move.
        return Cost(0, 2 * _bytes(operands[1:] if schema_of(func).is_mutable else results))
    traffic = _bytes(operands + results)
    flops = _gemm_flops(func.overloadpacket, args, kwargs, result)
    if flops is None and _may_hide_work(func):
        return Cost(0, traffic, is_known=False)
    if flops is None and any(x.is_floating_point() or x.is_complex() for x in operands):
        flops = max(x.numel() for x in operands + results)
    return Cost(int(flops or 0), traffic)


def cost_of_call(target: Any, args: Any, kwargs: Any) -> Cost:
    """Run the call on shapes alone. One of fusedk's ops costs what its reference does."""
    function = OPS[target].reference if target in OPS else target
    try:
        with without_modes():
            args, kwargs = tree_map_only((Tensor, *SYMBOLIC), in_example, (args, kwargs))
            if isinstance(target, HigherOrderOperator):
                return _higher_order_cost(target.name(), args)
            with Meter() as meter:
                (getattr(Tensor, target) if isinstance(target, str) else function)(*args, **kwargs)
    except Exception:  # Any call may stand in a graph, and one such as `nonzero` needs values.
        return _unmeasured(target)
    return sum((cost for _, cost in meter.calls), Cost())


def _unmeasured(target: Any) -> Cost:
    """For a call whose shapes are not known. Only one that may be costly is then unknown."""
    if isinstance(target, OpOverload | OpOverloadPacket | HigherOrderOperator):
        is_foreign = _may_hide_work(target)
    else:
        package = (getattr(target, "__module__", None) or "torch").partition(".")[0]
        is_foreign = package not in ("torch", "builtins", "_operator", "fusedk")
    name = getattr(target, "__name__", str(target))
    return Cost(is_known=not (is_foreign or _COSTLY.search(name) or _PRODUCTS.search(name)))


def _may_hide_work(target: Any) -> bool:
    """Whether an op's shapes say nothing of its FLOPs, unless it has a formula."""
    if isinstance(target, OpOverload):
        target = target.overloadpacket
    if not isinstance(target, OpOverloadPacket):
        return isinstance(target, HigherOrderOperator) and bool(_OPAQUE.search(target.name()))
    namespace, _, name = str(target).partition(".")
    return not _PLAIN_NAMESPACES.fullmatch(namespace) or bool(_COSTLY.search(name))


def _higher_order_cost(name: str, args: Any) -> Cost:
    """Beyond that of its bodies' nodes, which are counted themselves."""
    if name == "flex_attention":
        return Cost(_attention_flops(*args[:3]), _bytes([*args[:3], args[0]]))
    return Cost(is_known=not _OPAQUE.search(name))


def _attention_flops(query: Tensor, key: Tensor, value: Tensor) -> int:
    """Torch 2.11's count refuses grouped-query attention."""
    return 2 * query.shape[:-1].numel() * key.shape[-2] * (key.shape[-1] + value.shape[-1])


def _gemm_flops(op: Any, args: Any, kwargs: Any, result: Any) -> Any:
    """Torch's count of FLOPs, extended to the GEMMs that it does not know."""
    if op.__name__.startswith("_scaled_dot_product") and "backward" not in op.__name__:
        return _attention_flops(*args[:3])
    if op in flop_registry:
        return flop_registry[op](*args, **kwargs, out_val=result)
    is_grouped = "grouped_mm" in op.__name__ or op.__name__ == "ragged_product"
    if is_grouped or op in (aten._int_mm, aten._weight_int8pack_mm, aten._weight_int4pack_mm):
        return 2 * result.numel() * args[0].shape[-1]
    if op in _WHOLE_LAYERS:
        x = args[0]
        weights = sum(w.numel() for w in tensors_in(args) if w.ndim == 2)
        return 2 * x.shape[:-1].numel() * weights + 4 * x.numel() * x.shape[-2]
    return None


def _is_countable(x: Tensor) -> bool:
    return x.layout == torch.strided and not x.is_nested and isinstance(x.numel(), int)


def _bytes(tensors: list[Tensor]) -> int:
    """An expanded axis is read once."""
    distinct = (
        torch.Size(n for n, stride in zip(x.shape, x.stride(), strict=True) if stride).numel()
        * x.element_size()
        for x in tensors
    )
    return sum(distinct)
