"""The ops whose gradients run on fusedk's kernels. The others differentiate their references."""

from fusedk.lowering import ops
from fusedk.lowering.training import (
    adapters,
    attention,
    experts,
    losses,
    norms,
    products,
    recurrences,
    rotations,
    stored_weights,
)
from fusedk.lowering.training.formula import Formula, keep_nothing

FORMULAS = {
    formula.op: formula
    for formula in (
        Formula(ops.add_low_rank, keep_nothing, adapters.sum_backward, products.check),
        Formula(ops.apply_gate, keep_nothing, adapters.gate_backward),
        Formula(ops.attention, attention.forward, attention.backward),
        Formula(ops.attention_with_dropout, attention.forward, attention.backward),
        Formula(ops.cross_entropy, losses.forward, losses.backward),
        Formula(ops.experts, experts.forward, experts.backward, experts.check),
        Formula(ops.gated_linear, products.gated_forward, products.gated_backward, products.check),
        Formula(ops.gated_mlp, products.mlp_forward, products.mlp_backward, products.check),
        Formula(ops.layer_norm, keep_nothing, norms.backward),
        Formula(ops.linear, products.forward, products.backward, products.check),
        Formula(ops.linear_attention, keep_nothing, recurrences.backward),
        Formula(ops.linear_cross_entropy, losses.forward_in_chunks, losses.backward_in_chunks),
        Formula(ops.project_down, keep_nothing, adapters.projection_backward, products.check),
        Formula(ops.rms_norm, keep_nothing, norms.backward),
        Formula(ops.rotary, keep_nothing, rotations.backward),
        Formula(ops.scaled_linear, keep_nothing, stored_weights.backward, stored_weights.check),
    )
}
ops.rotary.direct = ops.rotary.opaque  # Outside a graph, its own gradient need not keep the heads.
# The formulas that selection may take under `auto`. Inductor fuses the other ops with their
# neighbours, except that passes/losses.py decides on `linear_cross_entropy`.
TAKEN_BY_AUTO = {
    ops.add_low_rank,
    ops.apply_gate,
    ops.project_down,
    ops.layer_norm,
    ops.rms_norm,
    ops.attention,
    ops.attention_with_dropout,
    ops.cross_entropy,
    ops.experts,
    ops.gated_mlp,
    ops.linear,
    ops.linear_attention,
    ops.rotary,
    ops.scaled_linear,
}
