"""Plans for portable/sum_pieces.cu."""

from collections.abc import Sequence

from torch import Tensor

from fusedk.lowering.codegen.source import Constant
from fusedk.lowering.kernels.layouts import power_of_two_above
from fusedk.lowering.kernels.records import Launch
from fusedk.lowering.shapes import ceil_div

_THREADS = 256


def plan_sum_of_partials(
    stored: Sequence[Tensor], results: Sequence[Tensor], splits: int, pieces: int
) -> Launch:
    """Plan adding up two tensors of partials, each [splits, pieces, size] to [splits, size]."""
    lanes = min(power_of_two_above(ceil_div(pieces, 16)), 32)
    sizes = [x.numel() // splits for x in results]
    blocks = [ceil_div(size * lanes, _THREADS) for size in sizes]
    first, second = (
        {"pieces": parts, "sums": sums, "size": size}
        for parts, sums, size in zip(stored, results, sizes, strict=True)
    )
    params = {"first": first, "second": second, "pieces": pieces, "first_blocks": blocks[0]}
    constants: dict[str, Constant] = {"Sum": results[0].dtype, "LANES": lanes, "THREADS": _THREADS}
    return Launch(
        "portable/sum_pieces", constants, params, sum(blocks), _THREADS, splits, auxiliary=True
    )
