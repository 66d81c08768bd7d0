"""The ways in which several steps can share their launches."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, dropwhile, islice

from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.kernels.cache import writes
from fusedk.lowering.kernels.cpu.gemv import LAYERS, plan_gemvs
from fusedk.lowering.kernels.gemm import gemv_heads, gemv_layer, linear, low_rank, tiled
from fusedk.lowering.kernels.gemm.formats import layer_of
from fusedk.lowering.kernels.gemm.gemv_input import Input
from fusedk.lowering.kernels.gemm.prologue import ScaledLast
from fusedk.lowering.kernels.layouts import is_same_view
from fusedk.lowering.kernels.norm import forward
from fusedk.lowering.kernels.norm.rows import NormRows
from fusedk.lowering.kernels.pointwise import casts
from fusedk.lowering.kernels.pointwise.expressions import is_pointwise
from fusedk.lowering.kernels.pointwise.quantise import QUANTISERS, Quantising
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.recurrence.step import HEADS, plan_step
from fusedk.lowering.kernels.rotary import plans
from fusedk.lowering.kernels.rotary.plans import RopeSteps
from fusedk.lowering.regions import gradients, heads
from fusedk.lowering.regions.adapters import is_bare_layer
from fusedk.lowering.regions.dataflow import Dataflow
from fusedk.lowering.regions.epilogues import NORMS
from fusedk.lowering.regions.sharing import Attempts, Fusion, fused
from fusedk.lowering.runtime.platform import Device, Unsupported
from fusedk.lowering.torch_internals import storage_of

_MOST_CAST_BYTES = 2**24
_NEARBY = 4  # How many steps may stand between those for queries, keys and values.


def fusions_of(step: Step, flow: Dataflow, device: Device) -> Iterator[Fusion]:
    """Launches that do this step and others with it, the best first."""
    finder = (_CPU_FINDERS if device.platform == "cpu" else _FINDERS).get(step.op)
    is_empty = isinstance(step.result, Tensor) and not step.result.numel()
    for attempt in finder(step, flow, device) if finder and not is_empty else ():
        try:
            yield attempt()
        except Unsupported:
            continue


def _claims(step: Step, flow: Dataflow, device: Device) -> Attempts:
    claims = [s for s in flow.steps[flow.index[step] :] if s.op is ops.claim_slots]
    claims = claims[: min(writes.MOST_CLAIMS, device.architecture.most_buffers // 2)]
    if len({storage_of(s["length"]) for s in claims}) == len(claims):
        yield lambda: Fusion(claims, [writes.plan_claims(claims)])


def _casts(step: Step, flow: Dataflow, device: Device) -> Attempts:
    """Fuse casts of the list's own inputs, as many as L2 can hold until their GEMMs read them."""

    def is_ready(other: Step) -> bool:
        return casts.is_narrowing(other) and flow.is_constant(other["operands"][0])

    if is_ready(step):
        later = list(islice(filter(is_ready, flow.steps[flow.index[step] :]), casts.MOST_TENSORS))
        sizes = accumulate(other.result.nbytes for other in later)
        group = later[: max(sum(size <= _MOST_CAST_BYTES for size in sizes), 1)]
        yield lambda: Fusion(group, [casts.plan_casts(group)])


def _after_pointwise(step: Step, flow: Dataflow, device: Device) -> Attempts:
    yield from _before_norm(step, flow, device)
    yield from gradients.after_pointwise(step, flow, device)
    yield from _casts(step, flow, device)


def _gemms(step: Step, flow: Dataflow, device: Device) -> Attempts:
    siblings = _siblings(step, flow)
    for linears, by_head in ((siblings, True), (siblings, False), ([step], False)):
        for norm in dict.fromkeys((_sole_norm(linears, flow), None)):
            yield partial(_few_rows, linears, Input(step["x"], norm), by_head, flow, device)
    yield from _tiled_gemms(step, flow, device)
    for quantiser in _quantisers(step, flow):
        if flow.sole_reader(step.result) is quantiser:
            yield partial(_quantising_gemm, step, quantiser, device)


def _tiled_gemms(
    step: Step, flow: Dataflow, device: Device, prologue: NormRows | None = None
) -> Attempts:
    parts = _siblings(step, flow)[: tiled.MOST_PARTS]

    def fuse(after: Sequence[Step], launches: list[Launch]) -> Fusion:
        if prologue is None:
            return fused([*parts, *after], [step["x"]], launches)
        before = prologue.steps
        return fused([*before, *parts, *after], [*before[0].operands.values()], launches)

    def by_head(stages: heads.Stages) -> Fusion:
        segments = [x for part in parts for x in heads.segments_of(part, flow, stages)]
        supported(segments, "no layer has heads")
        after = [stage for segment in segments for stage in segment.stages.values()]
        return fuse(after, linear.plan_by_head(parts, segments, device, prologue))

    if is_bare_layer(step):
        for stages in (heads.ALL_STAGES, heads.ALL_STAGES[:2], [heads.ROTARY_STAGE]):
            yield partial(by_head, stages)
    if len(parts) > 1 or prologue:
        yield lambda: fuse([], linear.plan_tiled(parts, device, prologue))


def _norm_in_gemm(rows: NormRows, flow: Dataflow, device: Device) -> Attempts:
    """A norm as the prologue of the first layer that multiplies its rows."""
    for reader, x in flow.readers(rows.norm.result):
        kernel = flow.kernels.get(reader)
        if kernel not in (linear.TILED, linear.GEMV) or x is not reader["x"]:
            continue
        if kernel is linear.GEMV:
            yield from _norm_in_gemv(rows, reader, flow, device)
        elif not _quantisers(reader, flow):
            if not rows.first and _sole_norm(_siblings(reader, flow)[: tiled.MOST_PARTS], flow):
                yield from _tiled_gemms(reader, flow, device, ScaledLast(rows.norm))
            yield from _tiled_gemms(reader, flow, device, rows)
        return


def _norm_in_gemv(rows: NormRows, step: Step, flow: Dataflow, device: Device) -> Attempts:
    """A norm that the GEMV cannot apply on the way, as it does a plain one that only it reads."""
    siblings, y = _siblings(step, flow), rows.norm.result
    on_the_way = _sole_norm(siblings, flow) and not layer_of(step).weights[0].is_transposed
    if _is_same_matrix(step["x"], y) and (rows.first or not on_the_way):
        stored = len(flow.uses(y) or ()) != len(siblings)
        given = Input(step["x"], rows=rows, stores_rows=stored)
        for by_head in (True, False):
            yield partial(_few_rows, siblings, given, by_head, flow, device)


def _quantising_gemm(step: Step, quantiser: Step, device: Device) -> Fusion:
    launches = linear.plan_quantising(step, Quantising.of(quantiser), device)
    return fused([step, quantiser], [step["x"]], launches)


def _few_rows(
    linears: list[Step], given: Input, by_head: bool, flow: Dataflow, device: Device
) -> Fusion:
    supported(all(flow.kernels.get(step) is linear.GEMV for step in linears), "there are many rows")
    segments = []
    if by_head and is_bare_layer(linears[0]):
        segments = [segment for step in linears for segment in heads.segments_of(step, flow)]
    if segments or len(linears) > 1:
        launches = [gemv_heads.plan_heads(linears, segments, given, device)]
    else:
        launches = gemv_layer.plan_layer(linears[0], device, given)
    after = [stage for segment in segments for stage in segment.stages.values()]
    steps = [*given.steps, *linears, *after]
    return fused(steps, [*steps[0].operands.values()] if given.rows else [steps[0]["x"]], launches)


def _projections(step: Step, flow: Dataflow, device: Device) -> Attempts:
    """Those of the adapters that read the same rows. They and the GEMV each apply a norm."""
    readers = [x for x, _ in flow.readers(step["x"]) if flow.index[x] >= flow.index[step]]
    alike = [x for x in readers if "x" in x.arguments and _is_same_matrix(x["x"], step["x"])]
    group = [x for x in alike if x.op is ops.project_down]
    layer = next((x for x in alike if flow.kernels.get(x) is linear.GEMV), None)
    linears = _siblings(layer, flow) if layer else []

    def with_layers(norm: Step, by_head: bool) -> Fusion:
        rest = _few_rows(linears, Input(linears[0]["x"], norm), by_head, flow, device)
        launches = [low_rank.plan_few_rows(group, norm), *rest.launches]
        return Fusion([norm, *group, *rest.steps[1:]], launches)

    if linears and (norm := _sole_norm([*group, *linears], flow)):
        yield from (partial(with_layers, norm, by_head) for by_head in (True, False))
    yield lambda: fused(group, [step["x"]], [low_rank.plan_few_rows(group)])
    parts = group[: tiled.MOST_PARTS]
    yield lambda: fused(parts, [step["x"]], low_rank.plan_tiled(parts, device))


def _cpu_gemvs(step: Step, flow: Dataflow, device: Device) -> Attempts:
    def fuse(linears: list[Step], before: Step | None) -> Fusion:
        steps = [*filter(None, [before]), *linears]
        return fused(steps, [steps[0]["x"]], [plan_gemvs(linears, before)])

    for linears in (_siblings(step, flow), [step]):
        for before in dict.fromkeys((_sole_norm(linears, flow), None)):
            yield partial(fuse, linears, before)


def _is_alike(a: Step, b: Step) -> bool:
    """Whether two layers with the same rows also scale them alike, and give one dtype."""
    p, q = (step.arguments.get("x_scales") for step in (a, b))
    same_scales = p is q or (
        p is not None and q is not None and storage_of(p) == storage_of(q) and _is_same_matrix(p, q)
    )
    return a.op is b.op and a.result.dtype == b.result.dtype and same_scales


def _is_same_matrix(a: Tensor, b: Tensor) -> bool:
    alike = a.shape[-1] == b.shape[-1] and a.storage_offset() == b.storage_offset()
    same_view = (a.shape, a.stride()) == (b.shape, b.stride())
    dense = a.numel() == b.numel() and a.is_contiguous() and b.is_contiguous()
    return alike and (same_view or dense)


def _siblings(step: Step, flow: Dataflow) -> list[Step]:
    """This linear layer, and later ones that multiply the same rows."""
    # Readers are in the program's order, which gathering other steps may have changed since.
    readers = dropwhile(lambda use: use[0] is not step, flow.readers(step["x"]))
    later = [
        other
        for other, x in readers
        if is_bare_layer(step) and is_bare_layer(other) and other is not step
        if x is other["x"] and _is_same_matrix(x, step["x"]) and other.result.numel()
        if _is_alike(step, other)
    ]
    return [step, *dict.fromkeys(later)][: gemv_heads.MOST_SEGMENTS]


def _sole_norm(linears: list[Step], flow: Dataflow) -> Step | None:
    """The norm that gives these layers their input, if nothing else wants its result."""
    x = linears[0]["x"]
    maker = flow.maker(x)
    if maker is None or maker.op not in NORMS or maker.merged:
        return None
    private = len(flow.uses(maker.result) or ()) == len(linears)
    fits = maker["x"].dtype == x.dtype and _is_same_matrix(x, maker.result)
    return maker if private and fits else None


def _before_norm(step: Step, flow: Dataflow, device: Device) -> Attempts:
    """A pointwise step or a norm, in the pass of the norm that reads its result."""

    def fuse(norm: Step, stored: bool, quantiser: Step | None) -> Fusion:
        ending = _quantised_ending(norm, quantiser, flow) if quantiser else ()
        launches = forward.plan_norm(norm, device, step, stored, *ending)
        return fused([step, norm, *filter(None, [quantiser])], [*step.operands.values()], launches)

    for norm, x in flow.readers(step.result) if step.op in NORMS or is_pointwise(step) else ():
        if norm.op in NORMS and x is norm["x"] and is_same_view(x, step.result):
            stored = flow.sole_reader(step.result) is not norm
            for quantiser in _quantisers(norm, flow):
                yield partial(fuse, norm, stored, quantiser)
            yield from _norm_in_gemm(NormRows(norm, step, stored), flow, device)
            yield partial(fuse, norm, stored, None)


def _quantisers(step: Step, flow: Dataflow) -> list[Step]:
    """The steps that quantise the whole of this one's result."""
    return [
        reader
        for reader, x in flow.readers(step.result)
        if reader.op in QUANTISERS and reader.arguments.get("up") is None
        if x is reader["x"] and _is_same_matrix(x, step.result)
    ]


def _quantised_ending(step: Step, quantiser: Step, flow: Dataflow) -> tuple[Quantising, bool]:
    """How a norm's result is quantised, and whether it is also stored as it is."""
    return Quantising.of(quantiser), flow.sole_reader(step.result) is not quantiser


def _after_norm(step: Step, flow: Dataflow, device: Device) -> Attempts:
    def fuse(quantiser: Step) -> Fusion:
        ending = _quantised_ending(step, quantiser, flow)
        launches = forward.plan_norm(step, device, None, False, *ending)
        return fused([step, quantiser], [step["x"]], launches)

    yield from _before_norm(step, flow, device)
    for quantiser in _quantisers(step, flow):
        yield partial(fuse, quantiser)
    yield from _norm_in_gemm(NormRows(step), flow, device)


def _rotation_from(step: Step, flow: Dataflow) -> RopeSteps | None:
    """The rotation that starts with this step."""
    before = step if step.op is ops.rms_norm else None
    rope = flow.sole_reader(step.result) if before else step
    if rope is None or rope.op is not ops.rotary or not rope.result.numel():
        return None
    if before and (flow.maker(rope["x"]) is not before or before.merged):
        return None
    write = flow.sole_reader(rope.result)
    writes = write and write.op is ops.cache_write and flow.maker(write["values"]) is rope
    return RopeSteps(rope, before, write if writes else None)


def _rotations(step: Step, flow: Dataflow, device: Device) -> Attempts:
    def fuse(*rotations: RopeSteps) -> Fusion:
        steps = [step for rotation in rotations for step in rotation.steps]
        inputs = [rotation.source for rotation in rotations]
        return fused(steps, inputs, [plans.plan_rotations(rotations, device)])

    def with_values(*rotations: RopeSteps) -> Attempts:
        for keys in (rotation.write for rotation in rotations if rotation.write):
            at = flow.index[keys]
            for other in flow.steps[max(at - _NEARBY, 0) : at + _NEARBY]:
                if other.op is ops.cache_write and all(other is not r.write for r in rotations):
                    yield partial(fuse, *rotations, RopeSteps(None, write=other))
        yield partial(fuse, *rotations)

    if first := _rotation_from(step, flow):
        for other in flow.steps[flow.index[step] + 1 :][:_NEARBY]:
            if other.op is step.op and (second := _rotation_from(other, flow)):
                yield from with_values(first, second)
        yield from with_values(first)


def _cache_pairs(step: Step, flow: Dataflow, device: Device) -> Attempts:
    """The keys' write or roll, in one launch with the values'."""

    def fuse(pair: list[Step]) -> Fusion:
        return fused(pair, [x["values"] for x in pair], [writes.plan_pair(pair, device)])

    for other in flow.steps[flow.index[step] + 1 :][:_NEARBY]:
        if other.op is step.op and step["values"].numel():
            yield partial(fuse, [step, other])


def _after_rms_norm(step: Step, flow: Dataflow, device: Device) -> Attempts:
    yield from _rotations(step, flow, device)
    yield from _after_norm(step, flow, device)


def _recurrence_after(step: Step, flow: Dataflow, device: Device) -> Attempts:
    """A short convolution, in the launch of the one token's linear attention that reads it."""

    def fuse(reader: Step) -> Fusion:
        others = [x for name, x in reader.operands.items() if name not in (*HEADS, "state")]
        read = map(
            storage_of, [*others, *(step.operands[x] for x in step.operands.keys() - {"history"})]
        )
        written = step.writes | reader.writes
        apart = written.isdisjoint(read) and step.writes.isdisjoint(reader.writes)
        supported(apart, "one step reads what another writes")
        return Fusion([step, reader], plan_step(reader, device, step))

    readers = [reader for reader, _ in flow.uses(step.result) or ()]
    takes_all = len(readers) == len(HEADS) and len(set(readers)) == 1
    if takes_all and readers[0].op is ops.linear_attention_step:
        yield partial(fuse, readers[0])


_FINDERS: dict[object, Callable[[Step, Dataflow, Device], Attempts]] = {
    ops.add: _before_norm,
    ops.map_expression: _after_pointwise,
    ops.cache_roll: _cache_pairs,
    ops.cache_write: _cache_pairs,
    ops.claim_slots: _claims,
    ops.convolution_step: _recurrence_after,
    ops.gated_linear: _gemms,
    ops.layer_norm: _after_norm,
    ops.linear: _gemms,
    ops.norm_gradient: gradients.of_norm,
    ops.project_down: _projections,
    ops.reduce_expression: gradients.of_bias,
    ops.rms_norm: _after_rms_norm,
    ops.rotary: _rotations,
    ops.scaled_linear: _gemms,
}
# A launch costs a CPU next to nothing, so only GEMVs gain from sharing one.
_CPU_FINDERS = dict.fromkeys(LAYERS, _cpu_gemvs)
