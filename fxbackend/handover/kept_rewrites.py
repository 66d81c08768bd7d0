"""The rewrites of Inductor's joint graph that are sound.

Inductor runs them in one pass with others that are not: those mistake near misses of attention for
attention, drop casts, and move a scale out of a softmax.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import fx
from torch._inductor import config
from torch._inductor.fx_passes import joint_graph, pad_mm
from torch._inductor.pattern_matcher import (
    CallFunction,
    KeywordArg,
    Match,
    PatternMatcherPass,
    register_graph_pattern,
    stable_topological_sort,
)

from fusedk.handover.functional import SNAPSHOT, value_of
from fusedk.lowering.graph.nodes import aten
from fusedk.lowering.shapes import example_size

# Of a GEMM that gains more by aligned rows than a copy of its result costs.
_LEAST_DEPTH, _LEAST_MULTIPLICATIONS = 256, 2**29
# By name, since a torch that lacks one loses only that.
_SOUND = {
    "bmm_to_mm",
    "fix_iota_device",
    "pointless_permute_pair",
    "pointless_view",
    "pointless_view_pair",
    "scatter_upon_const_tensor",
}


def apply_sound_rewrites(graph: fx.Graph) -> None:
    if sum(rewrites.apply(graph) for rewrites in (_sound_rewrites(), _padding())):
        stable_topological_sort(graph)


@cache
def _sound_rewrites() -> PatternMatcherPass:
    sound = PatternMatcherPass()
    for stock in (getattr(joint_graph, "early_patterns", sound), *joint_graph.pass_patterns):
        for root, entries in list(stock.patterns.items()):
            sound.patterns[root] += [x for x in entries if _name_of(x) in _SOUND]
    return sound


def _name_of(entry: object) -> str:
    return getattr(getattr(entry, "handler", None), "__name__", "")


def _copy_would_cost_more(product: fx.Node, right: fx.Node) -> bool:
    """An output with padded rows is copied to get eager's strides, which Inductor does not time."""
    depth, columns = (example_size(n) or 0 for n in value_of(right).shape[-2:])
    is_odd = columns * value_of(right).itemsize % 16 != 0
    is_small = depth * (example_size(value_of(product).numel()) or 0) < _LEAST_MULTIPLICATIONS
    gains_little = depth < _LEAST_DEPTH or is_small
    return is_odd and gains_little and all(x.target is SNAPSHOT for x in product.users)


@cache
def _padding() -> PatternMatcherPass:
    """Padding a GEMM's odd sizes where Inductor finds that faster: cuBLAS needs aligned rows."""
    padding = PatternMatcherPass()

    def add(op: Any, repays: Callable[[Match], bool], padded: Any, *operands: str) -> None:
        def pad(match: Match, **nodes: fx.Node) -> None:
            match.replace_by_example(lambda *args: padded(*args), [nodes[x] for x in operands])

        def is_wanted(match: Match) -> bool:
            is_unscaled = all(x == 1 for x in match.output_node().kwargs.values())
            is_futile = _copy_would_cost_more(match.output_node(), match.kwargs["mat2"])
            match.kwargs.update(alpha=1, beta=1)  # From torch 2.14 on, `repays` reads them.
            return config.shape_padding and is_unscaled and not is_futile and repays(match)

        pattern = CallFunction(op, *map(KeywordArg, operands))
        register_graph_pattern(pattern, is_wanted, pass_dict=padding)(pad)

    add(aten.mm.default, pad_mm.should_pad_mm, pad_mm.mm_replace, "mat1", "mat2")
    add(aten.bmm.default, pad_mm.should_pad_bmm, pad_mm.bmm_replace, "mat1", "mat2")
    add(aten.addmm.default, pad_mm.should_pad_addmm, pad_mm.addmm_replace, "input", "mat1", "mat2")
    return padding
