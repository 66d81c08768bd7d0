"""The rules, a file for each family, and the order in which they are applied."""

from fusedk.patterns.rules import (
    activation,
    attention,
    attention_operands,
    cache,
    chosen_linear,
    convolution,
    dequantise,
    einsum,
    encoder_layer,
    experts,
    indexer,
    latent_attention,
    linear,
    losses,
    low_rank,
    mxfp4,
    norm,
    patches,
    picked_weights,
    prenorm,
    quantising,
    recurrence_step,
    rotary,
    rotary_lookup,
    router,
    scaled_mm,
    state_space,
)

PHASES = (
    # Before the rules that would take their norms, products and sigmoids.
    (*convolution.RECOGNISE, *recurrence_step.RECOGNISE, *state_space.RECOGNISE),
    encoder_layer.WRITE_OUT,
    (*activation.RECOGNISE, *einsum.RECOGNISE, *norm.RECOGNISE, *rotary.RECOGNISE),
    (*router.RECOGNISE, *chosen_linear.RECOGNISE, *experts.RECOGNISE),
    experts.ABSORB,
    # Before linear layers, as which its GEMMs could also be read.
    indexer.RULES,
    # Before linear layers, since attention on matrices is also two GEMMs.
    attention.RECOGNISE,
    (*linear.RECOGNISE, *patches.RECOGNISE, *einsum.AS_LINEAR, *scaled_mm.RECOGNISE),
    # Before quantising, which would take a launch of its own.
    cache.IN_8_BITS,
    (*dequantise.RECOGNISE, *mxfp4.RECOGNISE, *quantising.RECOGNISE),
    # Before a layer can take its adapter for a residual.
    low_rank.RECOGNISE,
    (*norm.ABSORB, *rotary.ABSORB, *attention_operands.ABSORB, *linear.ABSORB),
    rotary_lookup.ABSORB,
    # Again, since a layer that has absorbed something has lost its note of a near miss.
    (*dequantise.RECOGNISE, *mxfp4.RECOGNISE),
    # After MXFP4, whose tables need not be computed at all.
    picked_weights.RULES,
    (*prenorm.RECOGNISE, *losses.RECOGNISE),
    linear.FOR_TRAINING,
    # Late, since a growing cache is known by the attention that reads it.
    (*cache.RECOGNISE, *latent_attention.ABSORB),
)
