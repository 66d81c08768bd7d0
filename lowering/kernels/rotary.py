"""Plans for portable/rotary.cu."""

from torch import Tensor

from fusedk.lowering.codegen.source import Constant
from fusedk.lowering.kernels.layouts import as_rows, ceil_div, widest_vector
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.ops.rotation import PAIRINGS
from fusedk.lowering.runtime.platform import Device

_THREADS = 128


def rotated_width(rotary: Step) -> int:
    return int(rotary["width"] or rotary["x"].shape[-1])


def rotation_constants(rotary: Step) -> dict[str, Constant]:
    supported(rotary["cos"].dtype == rotary["sin"].dtype, "the two tables have different dtypes")
    adjacent_in, adjacent_out = PAIRINGS[rotary["pairing"]]
    return {
        "Table": rotary["cos"].dtype,
        "ROTATED": rotated_width(rotary),
        "ADJACENT_IN": adjacent_in,
        "ADJACENT_OUT": adjacent_out,
        "FULL_TABLES": rotary["cos"].shape[-1] == rotated_width(rotary),
    }


def broadcast_tables(rotary: Step) -> tuple[Tensor, Tensor]:
    """The cosines and sines, with a row for each row of `x`."""
    shape = (*rotary["x"].shape[:-1], -1)
    return rotary["cos"].expand(shape), rotary["sin"].expand(shape)


def plan_rotary(step: Step, device: Device) -> list[Launch]:
    x, y = step["x"], step.result
    cos, sin = broadcast_tables(step)
    pairs = rotated_width(step) // 2
    vector = widest_vector([x, y, cos, sin], divides=pairs)
    rank, params = as_rows(x=x, cos=cos, sin=sin, y=y)
    constants = rotation_constants(step) | {
        "In": x.dtype,
        "Out": y.dtype,
        "RANK": rank,
        "WIDTH": x.shape[-1],
        "VECTOR": vector,
        "THREADS": _THREADS,
    }
    items = params["shape"]["rows"] * (x.shape[-1] - pairs) // vector
    return [Launch("portable/rotary", constants, params, ceil_div(items, _THREADS), _THREADS)]
