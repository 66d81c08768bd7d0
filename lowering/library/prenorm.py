"""The GEMM before a hyper-connection's norm, with the squares that the norm will need."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from fusedk.lowering.checks import expect, expect_tensor
from fusedk.lowering.codegen.source import Constant
from fusedk.lowering.configs.choice import Choice
from fusedk.lowering.kernels.copies import as_matrix, dense
from fusedk.lowering.kernels.layouts import is_vectorised
from fusedk.lowering.kernels.pointwise.partials import plan_sum_of_partials
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.table import Kernel, enter
from fusedk.lowering.ops.definition import op
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.shapes import ceil_div

SPLIT_UNIT = 64  # Splits start at multiples of this many channels.
MOST_COLUMNS = 32  # The largest N that the kernel takes.


def _layout(a: Tensor, b: Tensor, splits: int | None) -> tuple[Tensor, Tensor]:
    expect_tensor("a", a, [*a.shape[:-1], "k"], [torch.bfloat16])
    expect_tensor("b", b, ["n", a.shape[-1]], [torch.float32])
    expect(splits is None or splits > 0, f"splits is {splits}, expected 1 or more")
    rows = a.shape[:-1] if splits is None else (splits, *a.shape[:-1])
    return b.new_empty([*rows, b.shape[0]]), b.new_empty(rows)


@op(_layout)
def prenorm_product(a: Tensor, b: Tensor, splits: int | None = None) -> tuple[Tensor, Tensor]:
    """`a @ b.T` and each row's sum of squares, in float32, from one pass over `a`.

    Hyper-connections need both. Nothing is normalised. The result has float32's accuracy, since `b`
    reaches the tensor cores as three bfloat16 terms and not as TF32.

    - `a`, `b`: bfloat16 `[..., k]` and float32 `[n, k]`.
    - `splits`: both results get a first axis of that many split-K partials, which the caller adds
      up. The kernel fills the GPU without them too.
    """

    def both(rows: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        return rows.float() @ weight.T, rows.float().square().sum(-1)

    if splits is None:
        return both(a, b)
    units = ceil_div(a.shape[-1], SPLIT_UNIT)
    bounds = (split * units // splits * SPLIT_UNIT for split in range(splits + 1))
    parts = (both(a[..., start:end], b[:, start:end]) for start, end in pairwise(bounds))
    products, squares = zip(*parts, strict=True)
    return torch.stack(products), torch.stack(squares)


_SPACE = {"warps": (2, 4, 8), "tiles": (1, 2), "step": (64, 128), "resident_blocks": (1, 2, 3, 4)}


@dataclass(frozen=True)
class Tiling:
    warps: int
    tiles: int  # How many tiles of 16 rows each warp computes.
    step: int
    resident_blocks: int

    @property
    def rows(self) -> int:
        return 16 * self.tiles * self.warps


def choose_tiling(rows: int, device: Device) -> Tiling:
    if not device.architecture.tensor_cores:
        return Tiling(4, 1, 64, 2)
    return Tiling(4, 1, 128, 3) if rows <= 64 else Tiling(4, 2, 128, 2)


def plan_prenorm(step: Step, device: Device) -> list[Launch]:
    launches: list[Launch] = []
    a, b, splits = as_matrix(step["a"], launches), step["b"], step["splits"] or 1
    (rows, depth), columns = a.shape, len(b)
    supported(0 < columns <= MOST_COLUMNS, f"b has no rows, or more than {MOST_COLUMNS}")
    supported(depth % 8 == 0, "the rows are not whole vectors")
    a, b = (x if is_vectorised(x, 8) else dense(x, launches) for x in (a, b))

    padded_columns, tensor_cores = columns + -columns % 8, device.architecture.tensor_cores
    choice = Choice(
        "pre-norm product",
        {"columns": padded_columns, "tensor cores": tensor_cores},
        {"rows": rows, "depth": depth, "splits": splits},
        device,
        choose_tiling(rows, device),
        space=_SPACE if tensor_cores else {"resident_blocks": _SPACE["resident_blocks"]},
        is_sensible=lambda tiling: 8 <= tiling.warps * tiling.resident_blocks <= 16,
    )
    tiling = choice.config
    works = splits * ceil_div(rows, tiling.rows)
    room = device.multiprocessors * tiling.resident_blocks
    pieces = max(min(room // works, depth // splits // tiling.step), 1)
    supported(splits * pieces * depth < 2**37 and depth < 2**30, "the tensors are too large")
    results = step.results
    stored = results if pieces == 1 else [x.new_empty(pieces * x.numel()) for x in results]
    constants: dict[str, Constant] = {
        "COLUMNS": padded_columns,
        "WARPS": tiling.warps,
        "TILES": tiling.tiles,
        "STEP": tiling.step,
        "UNIT": SPLIT_UNIT,
        "RESIDENT_BLOCKS": tiling.resident_blocks,
        "TENSOR_CORES": tensor_cores,
    }
    params = {
        "a": a,
        "b": b,
        "a_stride": a.stride(0),
        "b_stride": b.stride(0),
        "rows": rows,
        "columns": columns,
        "depth": depth,
        "splits": splits,
        "pieces": pieces,
        "products": stored[0],
        "squares": stored[1],
    }
    grid = works * pieces, 32 * tiling.warps
    launches.append(Launch("portable/prenorm_product", constants, params, *grid, choice=choice))
    if pieces > 1:
        launches.append(plan_sum_of_partials(stored, results, splits, pieces))
    return launches


enter([prenorm_product], Kernel(plan_prenorm, anchors=True))
