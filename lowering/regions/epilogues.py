"""Merging the pointwise steps after a GEMM or a norm into that step, as its epilogue."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.expression.ir import Expression, inputs
from fusedk.lowering.kernels import table
from fusedk.lowering.kernels.epilogue import Epilogue, Kept, activation_of
from fusedk.lowering.kernels.gemm import linear
from fusedk.lowering.kernels.gemm.formats import with_outputs
from fusedk.lowering.kernels.layouts import (
    check_coalesced,
    covers,
    in_memory_order,
    is_same_view,
    shaped_like,
)
from fusedk.lowering.kernels.pointwise.expressions import expression_of, is_pointwise
from fusedk.lowering.kernels.records import Step, supported
from fusedk.lowering.ops.narrow_weights import PARTS, STORAGE
from fusedk.lowering.ops.policy import Policy
from fusedk.lowering.regions.dataflow import Dataflow
from fusedk.lowering.runtime.platform import Device, Unsupported
from fusedk.lowering.torch_internals import storage_of

NORMS = (ops.rms_norm, ops.layer_norm)
# The ops whose pass can do the pointwise work that gives this argument, which is their first.
ROW_PASSES: dict[object, str] = {**dict.fromkeys(NORMS, "x"), ops.norm_gradient: "incoming"}
_OF_A_WEIGHT = (*PARTS, "bias", "adapters")
_LONGEST_CHAIN = 8  # Of pointwise steps, with views between them.


def merge_epilogues(flow: Dataflow, device: Device, policy: Policy) -> Dataflow:
    """A step that reads two cores goes to the later, which has the other's result as an input."""
    if not any(map(is_pointwise, flow.steps)):
        return flow
    taken: set[Step] = set()
    merged: list[Step] = []
    for core in [step for step in reversed(flow.steps) if table.takes_epilogue(step.op)]:
        for chain in _chains(core, flow, taken, device):
            with suppress(Unsupported):
                step = with_epilogue(core, chain, flow, device, policy)
                if flow.gather(step.merged):
                    taken.update(chain)
                    merged.append(step)
                    break
    return _merge_pairs(flow.with_merged(merged), device, policy)


def _chains(core: Step, flow: Dataflow, taken: set[Step], device: Device) -> list[list[Step]]:
    """Pointwise steps that each read the one before, the longest run first."""
    chain: list[Step] = []
    last = core
    while len(chain) < _LONGEST_CHAIN and last.result.numel() and flow.maker(last.result):
        readers = (step for step, _ in flow.readers(last.result))
        reader = next((x for x in readers if is_pointwise(x) and x not in taken), None)
        if reader is None or _suits_a_norm_better(core, last, reader, flow, device):
            break
        chain.append(last := reader)
    return [chain[:length] for length in range(len(chain), 0, -1)]


def starts_a_pass(step: Step, x: Tensor) -> bool:
    return step.op in ROW_PASSES and x is step[ROW_PASSES[step.op]]


def _suits_a_norm_better(
    core: Step, last: Step, reader: Step, flow: Dataflow, device: Device
) -> bool:
    """Whether a later norm should do this work in its own pass, which then moves fewer bytes.

    At a GEMV's sizes only launches count, and a norm without such work joins the next GEMV.
    """
    costs_bytes = not flow.is_read_only_by(last.result, reader) or (
        reader.result.itemsize > last.result.itemsize
    )
    feeds_norm = any(starts_a_pass(*use) for use in flow.readers(reader.result))
    if not (costs_bytes and feeds_norm):
        return False
    try:
        return table.cheapest(core, device) is not linear.GEMV
    except Unsupported:
        return True


def with_epilogue(
    core: Step, chain: Sequence[Step], flow: Dataflow, device: Device, policy: Policy
) -> Step:
    """Merge the core and the chain into one step. Raises `Unsupported` if no kernel holds it."""
    merged = [core, *chain]
    if len(_views_of(core.result, expression_of(chain[0])[1])) > 1:
        supported(flow.is_read_only_by(core.result, chain[0]), "its halves are also used elsewhere")
        step, last = _of_two_slices(core, chain[0]), chain[0]
        epilogue, chain = step.epilogue, chain[1:]
        result = in_memory_order(step.result, step.result)
    else:
        step, last, epilogue = core, core, core.epilogue
        result = in_memory_order(core.result, core.result)
    for reader in chain:
        keeps = not flow.is_read_only_by(last.result, reader)
        supported(not (keeps and epilogue.kept), "two values within it are also used elsewhere")
        later, result = _link(last.result, result, reader, keeps)
        epilogue, last = epilogue.then(later), reader
    written = {storage for part in merged for storage in part.writes}
    apart = written.isdisjoint(map(storage_of, epilogue.inputs))
    supported(apart, "it reads a result a second time, in another order")
    step = replace(step, result=shaped_like(result, step.result), epilogue=epilogue, merged=merged)
    step.stores_slice = last.stores_slice
    table.plan(step, device, policy)
    return step


def _views_of(result: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
    """The distinct views of `result` among the operands."""
    views: list[Tensor] = []
    for x in operands:
        if storage_of(x) == storage_of(result) and not any(is_same_view(x, y) for y in views):
            views.append(x)
    return views


def _of_sources(
    expression: Expression, operands: Sequence[Tensor], sources: Sequence[Tensor]
) -> tuple[Expression, list[Tensor]]:
    """Reorder the expression's inputs to the `sources` first, and return the other operands."""
    places = [
        next((i for i, y in enumerate(sources) if is_same_view(x, y)), None) for x in operands
    ]
    others = [x for x, place in zip(operands, places, strict=True) if place is None]
    terms = inputs(len(sources) + len(others))
    later = iter(terms[len(sources) :])
    arguments = [next(later) if place is None else terms[place] for place in places]
    return Expression.of(expression(*arguments), len(terms)), others


def _link(source: Tensor, in_order: Tensor, reader: Step, keeps: bool) -> tuple[Epilogue, Tensor]:
    """A step's work on `source`, and its result, with elements in the order of the core's."""
    expression, operands = expression_of(reader)
    view, *more = _views_of(source, operands)
    supported(
        covers(view, source) and not more, "it reads a part of the result, or repeats its elements"
    )
    supported(in_order.is_contiguous(), "its elements change their order twice")
    expression, others = _of_sources(expression, operands, [view])
    kept = Kept(Expression.building(lambda x, *_: x, expression.arity), in_order) if keeps else None
    ordered = [in_memory_order(x, view) for x in others]
    result = in_memory_order(reader.result, view)
    check_coalesced([*ordered, result])
    return Epilogue(expression, ordered, source.dtype, kept), result


def _is_bare_linear(step: Step) -> bool:
    extras = map(step.arguments.get, ("residual", "gate_weight", "x_scales"))
    is_ours = step.op in (ops.linear, ops.scaled_linear) and not step.is_stock
    return is_ours and all(x is None for x in extras)


def _gated(
    first: Step, second: Step, whole: Expression, others: Sequence[Tensor], y: Tensor
) -> Step:
    """Make a gated pair of two layers. `whole` is an expression of their results and others."""
    dtype = first["x"].dtype
    a, b, *rest = inputs(whole.arity)
    results = (
        activation_of(layer["activation"], dtype)(x).rounded_to(dtype)
        for layer, x in ((first, a), (second, b))
    )
    parts = Expression.of(whole(*results, *rest), whole.arity).split(leading=2)
    if parts is None:
        raise Unsupported("two accumulators meet other tensors before they meet each other")
    activation, expression, rounding = parts
    epilogue = Epilogue(expression, others, rounding)
    gate = {f"gate_{name}": x for name, x in first.arguments.items() if name in _OF_A_WEIGHT}
    if second.op is ops.scaled_linear:
        arguments = second.arguments | gate | {"activation": activation}
        return Step(second.op, arguments, y, epilogue=epilogue)
    up = {f"up_{name}": x for name, x in second.arguments.items() if name in _OF_A_WEIGHT}
    arguments = {"x": first["x"], **gate, **up, "activation": activation}
    return Step(ops.gated_linear, arguments, y, epilogue=epilogue)


def _of_two_slices(core: Step, reader: Step) -> Step:
    """A gate on two slices of one layer's columns, as a gated pair of two slices of its weight."""
    expression, operands = expression_of(reader)
    slices = _views_of(core.result, operands)
    dense = core.op is ops.linear and _is_bare_linear(core)
    supported(dense and len(slices) == 2, "it reads several parts of the result")
    supported(reader.result.is_contiguous(), "its result is laid out in another way")
    first, second = (_layer_of_slice(core, x) for x in slices)
    y = reader.result.view(*core.result.shape[:-1], -1)
    return _gated(first, second, *_of_sources(expression, operands, slices), y)


def _layer_of_slice(core: Step, view: Tensor) -> Step:
    rows = core.result.view(-1, core.result.shape[-1])
    start, count, step = int(view.storage_offset()), view.shape[-1], view.stride(-1)
    columns = slice(start, start + (count - 1) * step + 1, max(step, 1))
    part = rows[:, columns]
    is_slice = part.numel() == view.numel() and part.shape[1] == count
    with suppress(RuntimeError, ValueError):
        if is_slice and is_same_view(view.view(part.shape), part):
            return Step(ops.linear, with_outputs(core, columns), part)
    raise Unsupported("it reads parts of the result that are not slices of its columns")


def _merge_pairs(flow: Dataflow, device: Device, policy: Policy) -> Dataflow:
    """Merge two layers with one input into a gated pair, if one only feeds the other's epilogue."""
    merged: list[Step] = []
    taken: set[Step] = set()
    for second in flow.steps:
        for place, x in enumerate(second.epilogue.inputs if _is_bare_linear(second) else ()):
            if (first := flow.maker(x)) and first not in taken and second not in taken:
                with suppress(Unsupported):
                    pair = _pair(first, second, place, flow)
                    table.plan(pair, device, policy)
                    if flow.gather([first, second]):
                        taken.update([first, second])
                        merged.append(pair)
    return flow.with_merged(merged)


def _pair(first: Step, second: Step, place: int, flow: Dataflow) -> Step:
    """Merge `second` with `first`, which gives the input at this place of its epilogue."""
    x, others = second.epilogue.inputs[place], list(second.epilogue.inputs)
    alike = (
        _is_bare_linear(first)
        and all(first.arguments.get(name) == second.arguments.get(name) for name in STORAGE)
        and first.op is second.op
        and is_same_view(first["x"], second["x"])
        and first["weight"].shape == second["weight"].shape
        and flow.sole_reader(first.result) is second
        and x.numel() == first.result.numel()
        and all(y.is_contiguous() for y in (x, first.result))
        and not (first.epilogue.tensors or second.epilogue.kept)
    )
    supported(alike, "the layers are no pair")
    del others[place]
    a, b, *rest = inputs(2 + len(others))
    of_first = first.epilogue.expression(a).rounded_to(x.dtype)
    whole = second.epilogue.expression(b, *rest[:place], of_first, *rest[place:])
    pair = _gated(first, second, Expression.of(whole, 2 + len(others)), others, second.result)
    return replace(pair, merged=[first, second], stores_slice=second.stores_slice)
