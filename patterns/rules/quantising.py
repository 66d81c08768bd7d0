"""Quantising to fp8 as models write it out, and the gate that it takes into its pass."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from fusedk.lowering import ops
from fusedk.lowering.graph.effects import all_writes
from fusedk.lowering.graph.nodes import aten, storages, value_of
from fusedk.lowering.ops.blocks import FP8
from fusedk.lowering.ops.quantisation import LARGEST, ROW_BLOCK
from fusedk.lowering.shapes import same, same_shape
from fusedk.patterns.language import (
    ANYTHING,
    PREVIOUS,
    Call,
    Pattern,
    Steps,
    argument,
    call,
    chain,
    longest_chain,
    number,
    one_of,
    tensor,
)
from fusedk.patterns.matcher import SECOND, SEVERAL, require, rule
from fusedk.patterns.spellings import (
    activated,
    as_shape,
    is_last,
    item,
    maybe_upcast,
    reordered_nowhere,
    require_floats,
    reshaped,
    specialised,
    upcast,
)

_LARGEST = LARGEST["fp8"]
# The ops multiply by the inverse of a scale, which must be finite.
_LEAST_SCALE = torch.finfo(torch.float32).tiny


@dataclass(frozen=True)
class _Scaling:
    """`factor * max(x, least) ** power`."""

    factor: float = 1.0
    power: int = 1
    least: float = 0.0

    def then(self, steps: Steps) -> "_Scaling":
        result = self
        for step in steps:
            name = next((name for name in ("times", "over", "least") if name in step), None)
            constant = specialised(step[name]) if name else 1.0
            require(0 < constant < math.inf)
            if "inverts" in step:
                result = replace(result, factor=1 / result.factor, power=-result.power)
            elif name == "least":
                require(result.power == 1)
                result = replace(result, least=max(result.least, constant / result.factor))
            else:
                constant = 1 / constant if name == "over" else constant
                result = replace(result, factor=result.factor * constant)
        return result

    def is_times(self, factor: float, power: int) -> bool:
        return self.power == power and math.isclose(self.factor, factor, rel_tol=1e-6)


def _rows(name: str) -> Pattern:
    steps = upcast(PREVIOUS) | reshaped(PREVIOUS)
    return longest_chain(f"{name}_steps", tensor("x"), steps).named(name)


def _saturated(x: Pattern) -> Pattern:
    return one_of(*(call(op.default, x, -_LARGEST, _LARGEST) for op in (aten.clamp, aten.clip)))


def _in_fp8(x: Pattern) -> Pattern:
    return call(aten.to.dtype, x, FP8)


_sizes = maybe_upcast(call(aten.abs.default, _rows("measured")))
_amaxes = call(aten.amax.default, _sizes, argument("axes"), ANYTHING) | item(
    call(aten.max.dim, _sizes, argument("axes"), ANYTHING), 0
)
_arithmetic = one_of(
    reordered_nowhere(PREVIOUS),
    PREVIOUS * number("times"),
    PREVIOUS / number("over"),
    call(aten.reciprocal.default, PREVIOUS).meaning("inverts", True),
)
_bounding = one_of(
    upcast(PREVIOUS),
    *(call(op.default, PREVIOUS, number("least")) for op in (aten.clamp, aten.clip)),
    call(aten.clamp_min.default, PREVIOUS, number("least")),
)
# The scales that the model keeps branch off at `SECOND`, or later.
_kept = chain("finding", _amaxes, _bounding | _arithmetic).named(SECOND).named("branch")
_factor = chain("using", _kept, _arithmetic.all_shared()).named("factor")
_scaled = (_rows("rows") / _factor).meaning("power", 1) | (_rows("rows") * _factor).meaning(
    "power", -1
)


@rule(_in_fp8(_saturated(_scaled) | _scaled), site="quantise")
def recognise_by_amax(
    x: Tensor,
    rows: Tensor,
    measured: Tensor,
    axes: Any,
    finding: Steps,
    branch: Tensor,
    using: Steps,
    factor: Tensor,
    power: int,
    result: Tensor,
) -> tuple[Tensor, Tensor]:
    require(rows.ndim > 1 and same_shape(rows.shape, measured.shape) and is_last(axes, rows))
    require(same_shape(factor.shape, [*rows.shape[:-1], 1]))
    require_floats(x)
    kept = _Scaling().then(finding)
    require(kept.then(using).is_times(_LARGEST**-power, power), "a peak does not become 448")
    computed = [step["result"] for step in finding if step.keys() & {"times", "over", "inverts"}]
    wide = all(y.dtype == torch.float32 for y in (branch, *computed))
    require(wide, "its scales are not computed in float32")
    require(not result.requires_grad, "a gradient flows through it")

    least = kept.least and max(kept.least, _LARGEST * _LEAST_SCALE)
    width = rows.shape[-1]
    if x.ndim > 1 and not same(x.shape[-1], width) and same(x.shape[-1] % width, 0):
        values, scales = ops.quantise_rows(x, int(width), least)
    else:
        values, scales = ops.quantise_rows(as_shape(x, rows.shape), None, least)
    scales = scales.reshape(branch.shape)
    scales = scales if kept.power == 1 else scales.reciprocal()
    if not kept.is_times(_LARGEST**-kept.power, kept.power):
        scales = scales * (kept.factor * _LARGEST**kept.power)
    return values.reshape(result.shape), scales


def _may_be_a_view(node: fx.Node) -> bool:
    """Whether nothing would notice if the node shared the memory of the quantiser's scales."""
    source = node
    while source.target is not ops.quantise_rows.opaque:
        source = next(n for n in source.all_input_nodes if not isinstance(value_of(n), int))
    own, theirs = storages([node]), storages(u for u in source.users if u.args[1] == 1)
    returned = storages(node.graph.output_node().all_input_nodes)
    aliased = own & returned and theirs & returned
    return not aliased and not (own | theirs) & all_writes(node.graph.nodes)


_scales = item(call(ops.quantise_rows, keep="quantiser"), 1).named("scales").all_shared()
_last_step = one_of(
    call(aten.mul.Tensor, ANYTHING, ANYTHING),
    call(aten.div.Tensor, ANYTHING, ANYTHING),
    call(aten.reciprocal.default, ANYTHING),
)
_detour = replace(chain("steps", _scales, _arithmetic.all_shared()), roots=_last_step.roots)


@rule(_detour.where(_may_be_a_view))
def drop_detour(scales: Tensor, steps: Steps, result: Tensor) -> Tensor:
    """Drop the steps from the op's scales to the model's amax, and from that back to scales."""
    require(_Scaling().then(steps).is_times(1, 1))
    return scales.reshape(result.shape)


_given = tensor("scale").where(lambda node: same(value_of(node).numel(), 1))
_inverse = call(aten.reciprocal.default, _given).shared()


@rule(_in_fp8(_saturated(_rows("rows") / _given | _rows("rows") * _inverse)), site="quantise")
def recognise_by_one_scale(x: Tensor, rows: Tensor, scale: Tensor, result: Tensor) -> Tensor:
    require(rows.ndim > 1 and scale.device == x.device)
    require_floats(x)
    require(scale.dtype == torch.float32, "its scale is not float32")
    require(not result.requires_grad, "a gradient flows through it")
    values, _ = ops.quantise_rows(as_shape(x, rows.shape), scale=scale.reshape(()))
    return values.reshape(result.shape)


_gated = activated(tensor("gate")) * tensor("up")
_gate = _gated | reshaped(_gated)
_of_gate = call(ops.quantise, _gate, keep="quantiser", format="fp8", power_of_two=False) | call(
    ops.quantise_rows, _gate, keep="quantiser", up=None
)


@rule(item(_of_gate.named(SEVERAL), 0))
def absorb_gate(quantiser: Call, gate: Tensor, up: Tensor, activation: str) -> Any:
    require(same_shape(gate.shape, up.shape) and gate.dtype == up.dtype)
    require(not quantiser["x"].requires_grad)
    gate, up = (as_shape(y, quantiser["x"].shape) for y in (gate, up))
    if quantiser.target is ops.quantise_rows.opaque:
        return quantiser(x=gate, up=up, activation=activation)
    rows, width = quantiser["block"] or ROW_BLOCK
    require(rows == 1)
    return ops.quantise_rows(gate, width, up=up, activation=activation)


RECOGNISE = (recognise_by_amax, recognise_by_one_scale, drop_detour)
ABSORB = (absorb_gate,)
