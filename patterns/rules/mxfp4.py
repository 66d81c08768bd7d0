"""A linear layer whose weight is dequantised from MXFP4: a table lookup, times powers of two."""

import torch
from torch import Tensor, fx

from fusedk.lowering.checks import FLOATS, INDICES
from fusedk.lowering.graph.effects import all_writes
from fusedk.lowering.graph.nodes import aten, is_tensor, storages, value_of
from fusedk.lowering.ops.blocks import FP4
from fusedk.lowering.ops.mxfp4 import BLOCK, E2M1
from fusedk.lowering.shapes import same, same_shape
from fusedk.patterns.language import (
    PREVIOUS,
    Call,
    Pattern,
    Steps,
    call,
    chain,
    one_of,
    tensor,
)
from fusedk.patterns.matcher import require, rule
from fusedk.patterns.pieces.packed_integers import converted, high_nibble, low_bits, stored_as
from fusedk.patterns.rules.dequantise import (
    SAME_NUMBERS,
    is_flipped,
    layer_of,
    reading,
    require_no_coarser,
    scale_counts,
    spread_from,
)
from fusedk.patterns.spellings import as_shape, indexed, joined_last, maybe_cast, reordered_nowhere

_BIAS = 127


def _is_table(node: fx.Node) -> bool:
    """Only a table that is made in the graph is known to hold these numbers on every call."""
    literal = node.target is torch.tensor and node.args and not node.all_input_nodes
    if not literal or not isinstance(node.args[0], list | tuple) or tuple(node.args[0]) != E2M1:
        return False
    return not storages([node]) & all_writes(node.graph.nodes)


def _looked_up(nibbles: Pattern) -> Pattern:
    table = tensor("table").where(lambda node: value_of(node).dtype in FLOATS)
    table = maybe_cast(table.where(_is_table)).meaning("known", True) | table
    indices = nibbles.where(lambda node: value_of(node).dtype in INDICES)
    return indexed(table, indices)


def _as_indices(name: str, x: Pattern) -> Pattern:
    return chain(name, x, converted(PREVIOUS, *INDICES) | reordered_nowhere(PREVIOUS))


def _maybe_wide(x: Pattern) -> Pattern:
    return x | converted(x, *INDICES)


_blocks = _maybe_wide(stored_as("blocks", FP4))
_nibbles = [_maybe_wide(low_bits(_blocks)), _maybe_wide(high_nibble(_blocks))]
_pairs = joined_last(list(map(_looked_up, _nibbles)), stack=True) | _looked_up(
    _as_indices("indexing", joined_last(_nibbles, stack=True))
)
_numbers = chain("widening", _pairs, SAME_NUMBERS)

# In bytes, the subtraction would wrap around.
_signed = converted(PREVIOUS, *INDICES, *FLOATS) | reordered_nowhere(PREVIOUS)
_exponents = (chain("signing", stored_as("exponents", FP4), _signed) - _BIAS).where(
    lambda node: is_tensor(node) and value_of(node).dtype != FP4
)
_reshaped = chain("arranging", _exponents, _signed)
_powers = one_of(call(aten.exp2.default, _reshaped), call(aten.pow.Scalar, 2, _reshaped))
_float_powers = _powers.where(lambda node: value_of(node).dtype in FLOATS).named("scales")
_product = _numbers * spread_from(_float_powers) | call(
    aten.ldexp.Tensor, _numbers, spread_from(_exponents.named("scales"))
)


@rule(layer_of(_product.named("product")), site="dequantise")
def recognise_mxfp4(
    layer: Call,
    blocks: Tensor,
    exponents: Tensor,
    scales: Tensor,
    spreading: Steps,
    factor: Tensor,
    product: Tensor,
    shaping: Steps,
    matrix: Tensor,
    turning: Steps,
    known: bool = False,
) -> Tensor:
    require(known, "the table is not made by torch.tensor, from the 16 numbers of MXFP4")
    require(not is_flipped(turning), "the blocks run along the outputs")
    require(same(2 * blocks.numel(), matrix.numel()), "the weight is broadcast")
    require_no_coarser(layer, [{"result": product}, *shaping, *turning])
    dtypes = {scales.dtype, *(step["result"].dtype for step in spreading)}
    require(torch.float16 not in dtypes, "the scales pass through float16")
    shape = (matrix.shape[0], matrix.shape[1] // BLOCK)
    found = scale_counts(scales, spreading, factor, product, matrix)
    fits = same(matrix.shape[1] % BLOCK, 0) and same_shape(found, shape)
    require(fits, f"there is not one scale for each {BLOCK} numbers of a row")
    return reading(layer, as_shape(blocks, (*shape, BLOCK // 2)), as_shape(exponents, shape))


RECOGNISE = (recognise_mxfp4,)
