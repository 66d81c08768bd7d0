"""From steps to launches: a pure function of shapes, strides, dtypes, alignment and device."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.graph.nodes import storage_of
from fusedk.lowering.kernels import attention, cache, few_rows, heads, norm, rotary
from fusedk.lowering.kernels.dataflow import Dataflow
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.ops.definition import Op
from fusedk.lowering.ops.policy import Policy
from fusedk.lowering.runtime.platform import Device, Unsupported

_PLANNERS: dict[Op[..., Any], Callable[[Step, Device], list[Launch]]] = {
    ops.attention: attention.plan_attention,
    ops.cache_append: cache.plan_append,
    ops.cache_roll: cache.plan_roll,
    ops.cache_write: cache.plan_write,
    ops.claim_slots: lambda step, _: [cache.plan_claims([step])],
    ops.gated_linear: few_rows.plan_product,
    ops.layer_norm: norm.plan_norm,
    ops.linear: few_rows.plan_product,
    ops.rms_norm: norm.plan_norm,
    ops.rotary: rotary.plan_rotary,
}
# The ops that compete with a vendor's kernel. Each check raises Unsupported where ours loses.
CONTESTED: dict[Op[..., Any], Callable[[Step], None]] = {
    ops.attention: attention.check_attention_is_faster,
    ops.gated_linear: few_rows.check_product_is_faster,
    ops.linear: few_rows.check_product_is_faster,
}


def plan(
    steps: Sequence[Step], outputs: Collection[Tensor], device: Device, policy: Policy
) -> list[Launch]:
    """The launches that do these steps. Results that are not `outputs` may never be stored."""
    device = device.portable() if policy == "portable" else device
    for step in steps:
        supported(step.op in _PLANNERS, f"fusedk has no kernel for {step.op.name}")
        if policy == "auto" and step.op in CONTESTED:
            CONTESTED[step.op](step)

    flow = Dataflow(steps, outputs)
    shared: dict[Step, Launch] = {}
    for step in steps:
        for launch in () if step in shared else _shared_launches(step, flow, device):
            if shared.keys().isdisjoint(launch.steps) and flow.gather(launch.steps):
                shared |= dict.fromkeys(launch.steps, launch)
                break

    launches: list[Launch] = []
    for step in flow.steps:
        if step not in shared:
            if step.op.writes or step.result.numel():
                launches += [
                    replace(each, steps=[step]) for each in _PLANNERS[step.op](step, device)
                ]
        elif step is shared[step].steps[0]:
            launches.append(shared[step])
    return _chained(launches) if device.dependent_launch else launches


def _shared_launches(step: Step, flow: Dataflow, device: Device) -> Iterator[Launch]:
    """Launches that do this step and others with it, the best first."""
    if step.op is ops.claim_slots:
        claims = [s for s in flow.steps[flow.index[step] :] if s.op is ops.claim_slots]
        claims = claims[: cache.MOST_CLAIMS]
        if len({storage_of(s["length"]) for s in claims}) == len(claims):
            yield replace(cache.plan_claims(claims), steps=claims)
    if step.op not in (ops.linear, ops.gated_linear) or not step.result.numel():
        return
    siblings = _siblings(step, flow)
    for linears, by_head in ((siblings, True), (siblings, False), ([step], False)):
        for before in dict.fromkeys((_sole_norm(linears, flow), None)):
            try:
                yield _plan_products(linears, before, by_head, flow, device)
            except Unsupported:
                continue


def _plan_products(
    linears: list[Step], before: Step | None, by_head: bool, flow: Dataflow, device: Device
) -> Launch:
    segments = []
    if by_head and _is_plain(linears[0]):
        segments = [segment for step in linears for segment in heads.segments_of(step, flow)]
    if segments or len(linears) > 1:
        launch = heads.plan_heads(linears, segments, before, device)
    else:
        (launch,) = few_rows.plan_product(linears[0], device, before)
    after = [stage for segment in segments for stage in segment.stages.values()]
    steps = [*filter(None, [before]), *linears, *after]
    # A kernel's blocks run in no order, so only its own pipeline may link the steps.
    written = {storage for step in steps for storage in step.writes}
    piped = ("x", "values", "cache")
    others = [x for step in steps for name, x in step.operands.items() if name not in piped]
    others.append((before or linears[0])["x"])
    supported(written.isdisjoint(map(storage_of, others)), "one step reads what another writes")
    return replace(launch, steps=steps)


def _is_plain(step: Step) -> bool:
    return step.op is ops.linear and step["activation"] is None and step["residual"] is None


def _is_same_matrix(a: Tensor, b: Tensor) -> bool:
    alike = (a.numel(), a.shape[-1], a.storage_offset()) == (
        b.numel(),
        b.shape[-1],
        b.storage_offset(),
    )
    same_view = (a.shape, a.stride()) == (b.shape, b.stride())
    return alike and (same_view or (a.is_contiguous() and b.is_contiguous()))


def _siblings(step: Step, flow: Dataflow) -> list[Step]:
    """This linear layer, and later ones that multiply the same rows."""
    later = [
        other
        for other, x in flow.readers(step["x"])
        if _is_plain(step) and _is_plain(other) and flow.index[other] > flow.index[step]
        if x is other["x"] and _is_same_matrix(x, step["x"]) and other.result.numel()
    ]
    return [step, *dict.fromkeys(later)][: heads.MOST_SEGMENTS]


def _sole_norm(linears: list[Step], flow: Dataflow) -> Step | None:
    """The norm that gives these layers their input, if nothing else wants its result."""
    x = linears[0]["x"]
    maker = flow.maker(x)
    if maker is None or maker.op not in (ops.rms_norm, ops.layer_norm):
        return None
    uses = flow.uses(maker.result)
    private = uses is not None and len(uses) == len(linears)
    return (
        maker
        if private and maker["x"].dtype == x.dtype and _is_same_matrix(x, maker.result)
        else None
    )


def _chained(launches: list[Launch]) -> list[Launch]:
    """Let each launch start early, unless it would then read what is still being written."""
    in_flight: set[int] = set()
    for index, launch in enumerate(launches):
        early = (storage_of(x) for x in launch.early if x is not None)
        launch.chained = index > 0 and in_flight.isdisjoint(early)
        if not launch.chained:
            in_flight.clear()
        in_flight.update(storage for step in launch.steps for storage in step.writes)
    return launches
