"""A linear layer whose weight is stored in fp8 or as small integers, and is dequantised."""

from typing import Any

import torch
from torch import Tensor, fx

from fusedk.lowering import ops
from fusedk.lowering.checks import FLOATS
from fusedk.lowering.graph.nodes import aten, is_tensor, value_of
from fusedk.lowering.ops.blocks import FP8, block_of
from fusedk.lowering.ops.narrow_weights import PACKINGS, ZERO_DTYPES
from fusedk.lowering.shapes import ceil_div, same, same_shape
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
from fusedk.patterns.matcher import require, rule
from fusedk.patterns.pieces.packed_integers import converted, unpacked
from fusedk.patterns.pieces.repetition import Repetition
from fusedk.patterns.spellings import (
    as_shape,
    cast,
    expanded,
    maybe_cast,
    maybe_upcast,
    reordered_nowhere,
    specialised,
    transposed,
)


def _is_narrow(node: fx.Node) -> bool:
    return is_tensor(node) and value_of(node).dtype.itemsize == 1


SAME_NUMBERS = cast(PREVIOUS) | reordered_nowhere(PREVIOUS)
_stored = tensor("stored").where(_is_narrow)
_widened = call(aten.to.dtype, _stored, ANYTHING).where(lambda n: value_of(n).dtype in FLOATS)
_WIDE = (torch.int16, torch.int32, torch.int64, *FLOATS)


def _keeps_integers(node: fx.Node) -> bool:
    before, after = value_of(node.args[0]), value_of(node)
    widens = after.is_floating_point() or after.itemsize >= before.itemsize
    return widens and not before.is_floating_point()


_EXACT = SAME_NUMBERS | converted(PREVIOUS, *_WIDE).where(_keeps_integers)
_unpacked = unpacked(torch.int8, *_WIDE)
_in_int8 = converted(chain("narrowing", _unpacked, reordered_nowhere(PREVIOUS)), torch.int8)
# Unpacked numbers are bytes too, so the bytes that they come from are tried first.
_numbers = one_of(
    chain("widening", _unpacked | _in_int8.named("narrowed"), _EXACT),
    chain("widening", _widened | _stored, _EXACT),
)
_spreading = one_of(
    SAME_NUMBERS,
    call(aten.expand.default, PREVIOUS, ANYTHING).meaning("broadcasts", True),
    call(aten.repeat_interleave.self_int, PREVIOUS, number("times"), argument("axis")),
)
_start = ANYTHING.where(lambda start: start in (0, None))
_cut = cast(PREVIOUS) | call(aten.slice.Tensor, PREVIOUS, ANYTHING, _start, ANYTHING)


def _for_each_block(name: str, step: Pattern) -> Pattern:
    spread = longest_chain(f"{name}_spreading", tensor(name), step)
    repeated = spread.where(lambda node: node.target is aten.repeat_interleave.self_int)
    return (chain(f"{name}_cutting", repeated, _cut) | spread).named(f"spread_{name}")


_scales = _for_each_block("scales", _spreading)
_widened_byte = converted(PREVIOUS.where(_is_narrow), *_WIDE)
_zeros = _for_each_block("zeros", _spreading | _widened_byte)
_less_constant = (_numbers - number("zero_point")).named("difference")
_centred = chain("centring", _less_constant, _EXACT) | _numbers
_less_zeros = chain("centring", (_numbers - _zeros).named("difference"), _EXACT)
_dequantised = one_of(
    ((_centred | _less_zeros) * _scales).named("product"),
    ((_centred * _scales).named("product") + _zeros).named("sum"),
)


def spread_from(scales: Pattern) -> Pattern:
    return chain("spreading", scales, _spreading).named("factor")


def _turned(matrix: Pattern) -> Pattern:
    """Several layers may dequantise one weight, so all that leads to it may have other users."""
    turn = cast(PREVIOUS) | transposed(PREVIOUS).meaning("flips", True)
    return chain("turning", matrix, turn).all_shared()


def is_flipped(turning: Steps) -> bool:
    return sum("flips" in step for step in turning) % 2 == 1


def layer_of(dequantised: Pattern) -> Pattern:
    """A linear layer whose weight is `dequantised`, cast, reshaped and perhaps transposed."""
    matrix = chain("shaping", dequantised, SAME_NUMBERS).named("matrix")
    return call(ops.linear, weight=_turned(matrix), keep="layer")


def reading(layer: Call, weight: Tensor, scales: Tensor, **integers: Any) -> Tensor:
    rest = (layer[name] for name in ("bias", "activation", "residual"))
    return ops.scaled_linear(layer["x"], None, weight, scales, *rest, **integers)


def require_no_coarser(layer: Call, steps: Steps, *harmless: torch.dtype) -> None:
    """The op rounds a dequantised weight at most once, to the dtype of its rows."""
    for dtype in (step["result"].dtype for step in steps):
        name = str(dtype).removeprefix("torch.")
        allowed = dtype in (layer["x"].dtype, torch.float32, *harmless)
        require(allowed, f"the weight passes through {name}, unlike the layer's rows")


def _require_stored(stored: Tensor) -> None:
    name = str(stored.dtype).removeprefix("torch.")
    is_known = stored.dtype in (FP8, torch.int8, torch.uint8, torch.int32)
    require(is_known, f"the weight is {name}, not float8_e4m3fn or integers")
    require(stored.numel() > 0)


def scale_counts(
    scales: Tensor, steps: Steps, factor: Tensor, product: Tensor, matrix: Tensor
) -> list[int]:
    """How many blocks `matrix` has down and across. `factor` is the scales as multiplied."""
    require(scales.numel() > 0)
    spread, shape = Repetition.none(scales.numel()), scales.shape
    for step in steps:
        if "broadcasts" in step:
            spread = spread.broadcast(shape, step["result"].shape)
        elif "times" in step:
            axes = len(shape) if step["axis"] is None else step["axis"] % max(len(shape), 1) + 1
            spread = spread.repeated(shape[:axes], step["times"])
        shape = step["result"].shape
    if same_shape(factor.shape, shape):
        axes_of = spread.broadcast(shape, product.shape).split(matrix.shape[0])
    else:  # Ragged blocks are repeated in full, and cut to size.
        fits = same_shape(product.shape, matrix.shape) and same_shape(factor.shape, matrix.shape)
        require(fits, "the scales are cut, and not as a matrix")
        axes_of = spread.split(shape[0])
    counts = []
    for size, axis in zip(matrix.shape, axes_of, strict=True):
        count, block = axis.runs()
        require(count == 1 or block & (block - 1) == 0, f"a block of {block} is no power of two")
        fitting = count == 1 or (
            ceil_div(size, block) == count and block_of("", size, count) == block
        )
        require(fitting, "the number of scales does not tell the size of their blocks")
        counts.append(count)
    return counts


def _by_block(name: str, shaped: Tensor, layer: Call, found: dict[str, Any]) -> Tensor:
    """The scales or the zeros as a matrix. They are applied to the weight when it is `shaped`."""
    x, spreading = found[name], found[f"{name}_spreading"]
    steps = [*spreading, *found.get(f"{name}_cutting", ())]
    require_no_coarser(layer, [s for s in steps if s["result"].is_floating_point()], x.dtype)
    require(x.device == shaped.device, f"the {name} are on another device")
    return as_shape(x, scale_counts(x, spreading, found[f"spread_{name}"], shaped, found["matrix"]))


def _zero_arguments(layer: Call, scales: Tensor, packing: str | None, found: dict[str, Any]) -> Any:
    zero_point, difference = specialised(found.get("zero_point", 0)), found.get("difference")
    require(zero_point.is_integer(), "the zero point is no whole number")
    arguments: dict[str, Any] = {"zero_point": int(zero_point), "adds_zeros": "sum" in found}
    if difference is not None and difference.is_floating_point():
        require_no_coarser(layer, [{"result": difference}, *found["centring"]])
    elif difference is not None and difference.itemsize == 1:
        is_small = PACKINGS[packing] == 4 and "zero_point" in found and abs(zero_point) <= 16
        require(is_small and difference.is_signed(), "subtracting the zero point may wrap around")
    if "zeros" in found:
        zeros = _by_block("zeros", found["sum" if "sum" in found else "difference"], layer, found)
        alike = same(zeros.numel(), 1) or same_shape(zeros.shape, scales.shape)
        require(alike, "the zeros and the scales stand for different blocks")
        # Wider integers have no kernel, and there are few of them.
        zeros = zeros if zeros.dtype in ZERO_DTYPES else zeros.float()
        arguments["zeros"] = expanded(zeros, scales.shape)
    return arguments


@rule(layer_of(_dequantised), site="dequantise")
def recognise_scaled_weight(layer: Call, stored: Tensor, **found: Any) -> Tensor:
    matrix, turning = found["matrix"], found["turning"]
    _require_stored(stored)
    packing = found.get("packing", "bytes" if stored.dtype == torch.uint8 else None)
    require("narrowed" not in found or PACKINGS[packing] == 4, "int8 does not hold its bytes")
    per_element = 8 * stored.itemsize // PACKINGS[packing]
    require(found["scales"].dtype in FLOATS, "the scales are not float32, float16 or bfloat16")
    require(stored.numel() * per_element == matrix.numel(), "the weight is broadcast")
    results = [{"result": found[name]} for name in ("product", "sum") if name in found]
    require_no_coarser(layer, [*results, *found["shaping"], *turning])
    along_k = per_element == 1 or (not is_flipped(turning) and matrix.shape[1] % per_element == 0)
    require(along_k, "the numbers are not packed along the rows of the weight")
    parts = {
        "weight": as_shape(stored, [matrix.shape[0], matrix.shape[1] // per_element]),
        "scales": _by_block("scales", found["product"], layer, found),
    }
    parts |= _zero_arguments(layer, parts["scales"], packing, found)
    if is_flipped(turning):
        parts = {name: x.t() if isinstance(x, Tensor) else x for name, x in parts.items()}
    return reading(layer, packing=packing, **parts)


_plain = call(
    ops.linear,
    weight=_turned(_widened),
    bias=None,
    activation=None,
    residual=None,
    keep="layer",
)
_scaled_after = maybe_upcast(_plain) * maybe_cast(tensor("scales")).named("factor")


@rule(_scaled_after | cast(_scaled_after), site="dequantise")
def recognise_scaled_result(
    layer: Call, stored: Tensor, scales: Tensor, factor: Tensor, turning: Steps, result: Tensor
) -> Tensor:
    require(result.dtype == layer["x"].dtype and scales.dtype in FLOATS)
    require(scales.device == result.device and all(same(n, 1) for n in scales.shape[:-1]))
    _require_stored(stored)
    require_no_coarser(layer, [{"result": factor}], scales.dtype)
    weight = stored.t() if is_flipped(turning) else stored
    packing = "bytes" if stored.dtype == torch.uint8 else None
    return reading(layer, weight, scales.reshape(-1, 1), packing=packing)


RECOGNISE = (recognise_scaled_weight, recognise_scaled_result)
