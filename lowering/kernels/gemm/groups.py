"""A GEMM's groups, whose sizes are on the device, and plans for portable/schedule_groups.cu."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fusedk.lowering.codegen.source import Constant, Enumerator
from fusedk.lowering.kernels.records import Launch
from fusedk.lowering.ops.grouped import ALIGNMENT
from fusedk.lowering.shapes import ceil_div

_ENTRY_WORDS = 5


@dataclass(frozen=True)
class Groups:
    """The outer batch axis counts the groups. Operands that they share are expanded along it.

    `sizes` are in one of these forms:
    - `ids`: the group of each row;
    - `offsets`: each group's first row, and the row after the last;
    - `ends`: the row after each group, which starts at an aligned row;
    - `counts`: how many of its own rows each group uses;
    - `lengths`: how much of K is each group's.
    """

    form: str
    sizes: Tensor
    expected_rows: int  # Of one group, along the axis that is cut.
    schedule: Tensor | None = None

    @property
    def cuts_sum(self) -> bool:
        return self.form == "lengths"

    @property
    def alignment(self) -> int:
        """What a group's rows are likely to be a multiple of."""
        return ALIGNMENT if self.form in ("ids", "ends") else 1

    def most_tiles(self, groups: int, rows: int, tile_rows: int) -> int:
        if self.form == "counts":
            return groups * ceil_div(rows, tile_rows)
        runs = ceil_div(rows, ALIGNMENT) if self.form == "ids" else min(groups, rows)
        return rows // tile_rows + runs


def plan_schedule(
    given: Groups, groups: int, rows: int, tile_rows: int, band: int
) -> tuple[Launch, Groups]:
    """The launch, and the groups with their schedule. `rows` is the axis that is cut."""
    entries = groups if given.cuts_sum else given.most_tiles(groups, rows, tile_rows)
    schedule = given.sizes.new_empty(1 + entries, _ENTRY_WORDS, dtype=torch.int32)
    threads = 1024 if given.form == "ids" else 128
    constants: dict[str, Constant] = {
        "FORM": Enumerator("Groups", given.form),
        "ALIGNMENT": ALIGNMENT,
        "TILE_M": tile_rows,
        "THREADS": threads,
    }
    params = {
        "sizes": given.sizes,
        "step": given.sizes.stride(0),
        "runs": ceil_div(rows, ALIGNMENT) if given.form == "ids" else groups,
        "groups": groups,
        "rows": rows,
        "band": band,
        "most_tiles": entries,
        "schedule": schedule,
    }
    launch = Launch(
        "portable/schedule_groups", constants, {"scheduling": params}, 1, threads, auxiliary=True
    )
    return launch, replace(given, schedule=schedule)
