"""A linear layer whose weight is stored in fp8 or int8, and multiplied by its scales."""

import torch
from torch import Tensor, fx

from fusedk.lowering import ops
from fusedk.lowering.checks import FLOATS
from fusedk.lowering.graph.nodes import aten, is_tensor, value_of
from fusedk.lowering.ops.blocks import FP8, block_of, count_of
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
from fusedk.patterns.matcher import require, rule
from fusedk.patterns.repetition import Repetition
from fusedk.patterns.spellings import (
    as_shape,
    cast,
    maybe_cast,
    maybe_upcast,
    reordered_nowhere,
    transposed,
)


def _is_narrow(node: fx.Node) -> bool:
    return is_tensor(node) and value_of(node).dtype.itemsize == 1


SAME_NUMBERS = cast(PREVIOUS) | reordered_nowhere(PREVIOUS)
_stored = tensor("stored").where(_is_narrow)
_widened = call(aten.to.dtype, _stored, ANYTHING).where(lambda n: value_of(n).dtype in FLOATS)
_numbers = chain("widening", _widened | _stored, SAME_NUMBERS)
_spreading = one_of(
    SAME_NUMBERS,
    call(aten.expand.default, PREVIOUS, ANYTHING).meaning("broadcasts", True),
    call(aten.repeat_interleave.self_int, PREVIOUS, number("times"), argument("axis")),
)
_spread = longest_chain("spreading", tensor("scales"), _spreading)
_start = ANYTHING.where(lambda start: start in (0, None))
_cut = cast(PREVIOUS) | call(aten.slice.Tensor, PREVIOUS, ANYTHING, _start, ANYTHING)
_repeated = _spread.where(lambda node: node.target is aten.repeat_interleave.self_int)
_factor = (chain("cutting", _repeated, _cut) | _spread).named("factor")
_product = (_numbers * _factor).named("product")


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


def reading(layer: Call, weight: Tensor, scales: Tensor) -> Tensor:
    rest = (layer[name] for name in ("bias", "activation", "residual"))
    return ops.scaled_linear(layer["x"], None, weight, scales, *rest)


def require_no_coarser(layer: Call, steps: Steps, *harmless: torch.dtype) -> None:
    """The op rounds a dequantised weight at most once, to the dtype of its rows."""
    for dtype in (step["result"].dtype for step in steps):
        name = str(dtype).removeprefix("torch.")
        allowed = dtype in (layer["x"].dtype, torch.float32, *harmless)
        require(allowed, f"the weight passes through {name}, unlike the layer's rows")


def _require_stored(stored: Tensor) -> None:
    name = str(stored.dtype).removeprefix("torch.")
    require(stored.dtype in (FP8, torch.int8), f"the weight is {name}, not float8_e4m3fn or int8")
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
            count_of(size, block) == count and block_of("", size, count) == block
        )
        require(fitting, "the number of scales does not tell the size of their blocks")
        counts.append(count)
    return counts


@rule(layer_of(_product), site="dequantise")
def recognise_scaled_weight(
    layer: Call,
    stored: Tensor,
    scales: Tensor,
    product: Tensor,
    matrix: Tensor,
    factor: Tensor,
    spreading: Steps,
    shaping: Steps,
    turning: Steps,
    cutting: Steps = (),
) -> Tensor:
    _require_stored(stored)
    require(scales.dtype in FLOATS, "the scales are not float32, float16 or bfloat16")
    require(stored.numel() == matrix.numel(), "the weight is broadcast")
    require_no_coarser(layer, [{"result": product}, *shaping, *turning])
    require_no_coarser(layer, [*spreading, *cutting], scales.dtype)
    require(scales.device == stored.device, "the scales are on another device")
    weight = as_shape(stored, matrix.shape)
    scales = as_shape(scales, scale_counts(scales, spreading, factor, product, matrix))
    return reading(layer, *(x.t() if is_flipped(turning) else x for x in (weight, scales)))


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
    return reading(layer, stored.t() if is_flipped(turning) else stored, scales.reshape(-1, 1))


RECOGNISE = (recognise_scaled_weight, recognise_scaled_result)
