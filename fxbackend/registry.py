"""The patterns that fusedk knows: its own, and those that users have added."""

from fusedk.lowering.passes import DROPOUT
from fusedk.lowering.passes.expression_calls import POINTWISE
from fusedk.patterns.direct_calls import LINEAR_ATTENTION
from fusedk.patterns.matcher import Rule
from fusedk.patterns.rules import PHASES

# By their function's qualified name, so that defining one again replaces it.
USER_RULES: dict[str, Rule] = {}

_USUAL_ORDER = ("linear", "rmsnorm", "layernorm", "rotary", "attention", "einsum", "gated_mlp")


def pattern_names() -> list[str]:
    rules = [rule for phase in (*PHASES, USER_RULES.values()) for rule in phase]
    named = (rule.site for rule in rules if rule.site)
    return list(dict.fromkeys([*_USUAL_ORDER, *named, LINEAR_ATTENTION, POINTWISE, DROPOUT]))
