"""Linear layers, what follows them element by element, and the gated pair."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.graph.nodes import aten, base_of, value_of
from fusedk.lowering.ops.blocks import block_of
from fusedk.lowering.ops.narrow_weights import PARTS, STORAGE, NarrowWeight
from fusedk.lowering.shapes import same, same_layout, same_shape
from fusedk.lowering.torch_internals import storage_of
from fusedk.patterns.language import ANYTHING, Call, Pattern, argument, call, tensor
from fusedk.patterns.matcher import Miss, require, rule
from fusedk.patterns.spellings import (
    Channels,
    activated,
    as_dtype,
    as_vector,
    cast,
    channels,
    made_contiguous,
    maybe_cast,
    require_floats,
    reshaped,
    square,
    upcast,
)

x, addend = tensor("x"), tensor("addend")
matrix = tensor("matrix").where(lambda node: value_of(node).ndim == 2)


def linear_in(dtype: torch.dtype, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A linear layer whose operands are cast as autocast casts them."""
    require_floats(x, weight)
    bias = None if bias is None else as_dtype(bias, dtype)
    return ops.linear(as_dtype(x, dtype), as_dtype(weight, dtype), bias)


def _linear(name: str = "layer", **arguments: Any) -> Pattern:
    return call(ops.linear, keep=name, residual=None, **arguments)


def _scaled(name: str = "layer", **arguments: Any) -> Pattern:
    return call(ops.scaled_linear, keep=name, residual=None, gate_weight=None, **arguments)


def _layer(**arguments: Any) -> Pattern:
    return _linear(**arguments) | _scaled(**arguments)


def _before_activation() -> Pattern:
    """In training, what follows a layer on stored weights becomes its epilogue only later."""
    fixed = _scaled(activation=None).where(lambda node: not value_of(node).requires_grad)
    return _linear(activation=None) | fixed


def _product_with(addend: Tensor | None, x: Tensor, weight: Tensor, result: Tensor) -> Tensor:
    if addend is not None and addend.ndim > 1 and same_shape(addend.shape, result.shape):
        require_floats(x, weight)
        x, weight, addend = (as_dtype(t, result.dtype) for t in (x, weight, addend))
        return ops.linear(x, weight, residual=addend)
    bias = None if addend is None else as_vector(addend, result, "the bias")
    return linear_in(result.dtype, x, weight, bias)


@rule(call(aten.linear.default, x, matrix, argument("bias")), site="linear")
def recognise_linear(x: Tensor, matrix: Tensor, bias: Tensor | None, result: Tensor) -> Tensor:
    return _product_with(bias, x, matrix, result)


@rule(call(aten.matmul.default, x, matrix) | call(aten.mm.default, x, matrix), site="linear")
def recognise_product(x: Tensor, matrix: Tensor, result: Tensor) -> Tensor:
    return linear_in(result.dtype, x, matrix.t())


@rule(call(aten.addmm.default, addend, x, matrix, keep="addmm"), site="linear")
def recognise_addmm(
    addend: Tensor, x: Tensor, matrix: Tensor, addmm: Call, result: Tensor
) -> Tensor:
    require(
        same(addmm["alpha"], 1) and same(addmm["beta"], 1),
        "addmm has an alpha or a beta other than 1",
    )
    return _product_with(addend, x, matrix.t(), result)


_flattened = maybe_cast(reshaped(x))


@rule(reshaped(_linear(x=_flattened) | _scaled(x=_flattened, x_scales=None)))
def absorb_flattening(layer: Call, x: Tensor, result: Tensor) -> Tensor:
    require(same_shape(x.shape[:-1], result.shape[:-1]), "the rows are regrouped")
    require(x.ndim and same(x.shape[-1], layer["x"].shape[-1]), "the rows are regrouped")
    return layer(x=as_dtype(x, result.dtype))  # type: ignore[no-any-return]


@rule(reshaped(_scaled(x_scales=tensor("x_scales"))))
def absorb_unflattening(layer: Call, x_scales: Tensor, result: Tensor) -> Any:
    """Rows are quantised after they are flattened, so they and their scales are reshaped back."""
    require(result.ndim > layer.result.ndim and same(result.shape[-1], layer.result.shape[-1]))
    tokens, blocks = result.shape[:-1], x_scales.shape[-1]
    shared = same(x_scales.numel(), blocks)
    require(shared or same_shape(x_scales.shape[:-1], layer["x"].shape[:-1]))
    x_scales = x_scales.reshape(*([1] * len(tokens) if shared else tokens), blocks)
    return layer(x=layer["x"].reshape(*tokens, layer["x"].shape[-1]), x_scales=x_scales)


@rule(call(ops.linear, keep="layer", x=made_contiguous(x)))
def absorb_copy(layer: Call, x: Tensor, result: Tensor) -> Any:
    """A GEMM reads a slice of each sequence in place. That for a weight's gradient cannot."""
    require(x.ndim == 3 and same(x.stride(1), x.shape[2]) and not result.requires_grad)
    return layer(x=x)


@rule(_layer() + addend)
def absorb_addend(layer: Call, addend: Tensor, result: Tensor) -> Any:
    require(addend.dtype == result.dtype, "the addend has another dtype")
    plain = layer["bias"] is None and layer["activation"] is None
    if same_shape(addend.shape, result.shape) and (addend.ndim > 1 or not plain):
        return layer(residual=addend)
    require(plain, "the layer has its bias already")
    return layer(bias=as_vector(addend, result, "the addend"))


@rule(activated(_before_activation()))
def absorb_activation(layer: Call, activation: str) -> Any:
    return layer(activation=activation)


@rule(cast(activated(upcast(_before_activation()))))
def absorb_wide_activation(layer: Call, activation: str, result: Tensor) -> Any:
    """The op takes its activation in float32 anyway."""
    require(result.dtype == layer.result.dtype)
    return layer(activation=activation)


@rule(square(_layer(activation="relu")))
def absorb_square(layer: Call) -> Any:
    return layer(activation="relu_squared")


_TWO_INPUTS = "the gate and the up projection read different tensors"
_with_activation = argument("activation").where(lambda name: name is not None)


def _gated(
    gate_input: Pattern, up_input: Pattern, layer: Callable[..., Pattern] = _linear
) -> Pattern:
    gate = layer("gate", x=gate_input, activation=_with_activation)
    return gate * layer("up", x=up_input, activation=None)


def _gated_pair(gate: Call, up: Call, activation: str) -> Any:
    if gate.target is ops.linear.opaque:
        weights = (gate["weight"], up["weight"], gate["bias"], up["bias"])
        return ops.gated_linear(gate["x"], *weights, activation)
    parts = {f"gate_{name}": gate[name] for name in (*PARTS, "bias")}
    alike = all(gate[name] == up[name] for name in STORAGE)
    require(alike, "the gate and the up projection are stored differently")
    return up(activation=activation, **parts)


def _part(layer: Call, part: Channels) -> Call:
    """The layer that has only these outputs."""
    changes = {name: part.of(layer[name]) for name in ("weight", "bias") if layer[name] is not None}
    scales = layer.arguments.get("scales")
    by_rows = scales is None or NarrowWeight.of(layer.arguments).is_by_rows
    require(by_rows, "the gate and the up projection are packed together")
    if layer.arguments.get("torch_summing"):
        whole = part.step == 1 and part.start % 16 == 0 and part.count % 16 == 0
        require(whole, "the gate and the up projection are not runs of a multiple of 16 rows")
    if scales is not None and scales.dtype == torch.uint8:
        changes["scales"] = part.of(scales)
    elif scales is not None and (block := block_of("", layer["weight"].shape[0], scales.shape[0])):
        whole = part.step == 1 and part.start % block == 0 and part.count % block == 0
        require(block == 1 or whole, "the gate and the up projection share a block of scales")
        blocks = Channels(part.start // block, part.count // block, part.step)
        changes |= {n: blocks.of(layer[n]) for n in ("scales", "zeros") if layer[n] is not None}
    return replace(layer, arguments=layer.arguments | changes)


# Under autocast each of the two layers has cast its input for itself.
@rule(_gated(x, x) | _gated(cast(x), cast(x)), site="gated_mlp")
def recognise_gated_pair(gate: Call, up: Call, activation: str) -> Any:
    return _gated_pair(gate, up, activation)


def _is_same_view(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None:
        return a is b
    starts_alike = storage_of(a) == storage_of(b) and same(a.storage_offset(), b.storage_offset())
    return starts_alike and same_layout(a, b)


@rule(_gated(ANYTHING, ANYTHING, _scaled), site="gated_mlp")
def recognise_scaled_gated_pair(gate: Call, up: Call, activation: str) -> Any:
    alike = all(_is_same_view(gate[name], up[name]) for name in ("x", "x_scales"))
    require(alike, _TWO_INPUTS)
    require(gate["dtype"] == up["dtype"], "the gate and the up projection have different dtypes")
    require(gate["torch_summing"] == up["torch_summing"], "the two projections sum differently")
    return _gated_pair(gate, up, activation)


@rule(_gated(ANYTHING, ANYTHING), site="gated_mlp")
def refuse_two_inputs() -> NoReturn:
    raise Miss(_TWO_INPUTS)


@rule(
    activated(channels(_before_activation().named("packed"), "gate"))
    * channels(tensor("packed"), "up"),
    site="gated_mlp",
)
def recognise_packed_gated_pair(layer: Call, gate: Channels, up: Channels, activation: str) -> Any:
    return _gated_pair(_part(layer, gate), _part(layer, up), activation)


_given = x.where(lambda node: base_of(node).op == "placeholder")


@rule(activated(channels(_given, "gate")) * channels(x, "up"), site="gated_mlp")
def refuse_bare_gate() -> NoReturn:
    raise Miss("its two halves are not the output of a linear layer in the same graph")


@rule(call(ops.linear, call(ops.gated_linear, keep="pair"), activation=None, keep="down"))
def join_gated_mlp(pair: Call, down: Call, result: Tensor) -> Any:
    require(pair.result.requires_grad)
    last = {"down_weight": down["weight"], "down_bias": down["bias"], "residual": down["residual"]}
    return ops.gated_mlp(**pair.arguments, **last)


FOR_TRAINING = (join_gated_mlp,)
RECOGNISE = (recognise_linear, recognise_product, recognise_addmm)
ABSORB = (
    absorb_flattening,
    absorb_unflattening,
    absorb_copy,
    absorb_addend,
    absorb_activation,
    absorb_wide_activation,
    absorb_square,
    recognise_gated_pair,
    recognise_scaled_gated_pair,
    recognise_packed_gated_pair,
    refuse_two_inputs,
    refuse_bare_gate,
)
