"""On a GPU that fusedk has not been measured on, the large products that the vendor may do faster.

Each is timed when it is first used, and its verdict is kept with the tuning results.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from fusedk.lowering import ops
from fusedk.lowering.checks import expect
from fusedk.lowering.configs.choice import in_words
from fusedk.lowering.configs.results import Key, results_for
from fusedk.lowering.kernels import table
from fusedk.lowering.kernels.attention import scores
from fusedk.lowering.kernels.gemm import linear, vendor
from fusedk.lowering.kernels.layouts import power_of_two_above
from fusedk.lowering.kernels.records import Step
from fusedk.lowering.ops.policy import Policy, weighs_stock
from fusedk.lowering.ops.softmax_attention import needs_scores
from fusedk.lowering.runtime.platform import Device, Unsupported

FAMILY = "contest"
# What times open contests. It lies above this module, and so enters itself.
REFEREES: list[Callable[..., None]] = []


@dataclass(frozen=True)
class Contender:
    vendor: bool


def are_held(device: Device, policy: Policy) -> bool:
    return weighs_stock(policy) and not device.architecture.measured


def key_of(step: Step, device: Device) -> Key | None:
    """The contest that decides this step, if one does. Numbers of tokens are rounded up."""
    if vendor.can_multiply(step):
        x, weight = step["x"], step["weight" if step.op is ops.linear else "up_weight"]
        sizes = {"columns": len(weight), "depth": x.shape[-1]}
        tokens = {"rows": x.shape[:-1].numel()}
        multiplications = tokens["rows"] * weight.numel()
        kind = {
            "operands": x.dtype,
            "b transposed": weight.stride(1) != 1,
            "a transposed": x.stride(-1) != 1,
            "activated": bool(step["activation"]),
            "adds": step.arguments.get("residual") is not None,
        }
    elif step.op is ops.attention and not needs_scores(step.arguments):
        kind, sizes, tokens = scores.kind_of(step), {}, scores.sizes_of(step)
        multiplications = 2 * step["query"].numel() * tokens["keys"]
    else:
        return None
    if multiplications <= vendor.SMALL:
        return None
    sizes |= {name: power_of_two_above(count) for name, count in tokens.items()}
    tf32 = device.allows_tf32 and step.result.itemsize == 4
    words = in_words({step.op.name: True, **kind, "tf32": tf32})
    return Key(FAMILY, words, tuple(sorted(sizes.items())))


def verdict_of(key: Key, device: Device) -> Contender | None:
    if forced := dict(device.forced).get(FAMILY):
        is_flag = [(name, type(x)) for name, x in forced] == [("vendor", bool)]
        expect(is_flag, f"{FAMILY} has one parameter, the flag 'vendor'")
        return Contender(**dict(forced))
    result = results_for(device, FAMILY).of_kind(key.kind).get(key) if device.name else None
    return Contender(result.timings[0][0].get("vendor") is True) if result else None


def open_keys(steps: Sequence[Step], device: Device) -> list[Key]:
    """The contests of these steps that have no verdict yet, each once."""
    keys = dict.fromkeys(key_of(step, device) for step in steps)
    return [key for key in keys if key and verdict_of(key, device) is None]


def _favours_vendor(step: Step, device: Device, policy: Policy) -> bool:
    """Until it is timed, a tiled GEMM on an NVIDIA GPU is the vendor's."""
    if (key := key_of(step, device)) is None:
        return False
    try:
        kernel = table.cheapest(step, device, policy)
    except Unsupported:
        return False
    verdict = verdict_of(key, device)
    return verdict.vendor if verdict else kernel is linear.TILED and device.architecture.timed


def with_verdicts(steps: Sequence[Step], device: Device, policy: Policy) -> list[Step]:
    def decided(step: Step) -> list[Step]:
        if not _favours_vendor(step, device, policy):
            return [step]
        if step.op is ops.attention:
            return [replace(step, whole=step, is_stock=True)]
        return vendor.steps_for(step)

    return [part for step in steps for part in decided(step)]
