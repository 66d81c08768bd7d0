"""How many threads share a row of a norm."""

from dataclasses import dataclass
from typing import Any

from fusedk.lowering.configs.choice import Choice, Rules, powers_of_two
from fusedk.lowering.kernels.layouts import power_of_two_above
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.shapes import ceil_div

MOST_THREADS = 1024
MOST_VALUES = 32  # The most values of a row that one thread holds.


@dataclass(frozen=True)
class Team:
    threads: int  # So many share a row.


def choose_team(vectors: int, rows: int, device: Device) -> int:
    """Choose the threads for a row. Few rows want low latency, and many want loads in flight."""
    items = 1 if rows < 2 * device.multiprocessors else 4
    return min(power_of_two_above(ceil_div(vectors, items)), MOST_THREADS)


def team_choice(
    kind: dict[str, Any], rows: int, width: int, default: int, most: int, device: Device
) -> Choice[Team]:
    def rules(team: Team) -> Rules:
        values = ceil_div(width, kind["vector"] * team.threads) * kind["vector"]
        yield values <= MOST_VALUES, f"a thread would hold over {MOST_VALUES} values"

    return Choice(
        *("norm", kind, {"rows": rows, "width": width}, device, Team(default)),
        space={"threads": powers_of_two(min(default, 32), most)},
        rules=rules,
        is_sensible=lambda team: team.threads * kind["vector"] < 2 * width,
    )
