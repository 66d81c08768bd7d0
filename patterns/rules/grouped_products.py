"""A grouped GEMM that no rule took is a miss, however the code around it is spelt."""

from collections.abc import Collection

from torch import fx

from fusedk.lowering.graph.sites import missed_sites, site_at
from fusedk.patterns.language import Match
from fusedk.patterns.pieces import sorted_rows
from fusedk.patterns.rules import experts

# Each GEMM's pattern. They go by name, since a call that was not respelt is no op, and since
# transformers registers its own only when it is imported.
_PATTERNS = {
    "_grouped_mm": "moe",
    "grouped_mm": "moe",
    "grouped_mm_fallback": "moe",
    "_scaled_grouped_mm": "linear",
    "_scaled_grouped_mm_v2": "linear",
    "scaled_grouped_mm": "linear",
}
_OTHER_SCALED = "the scaled grouped product is not torch._scaled_grouped_mm of plain tensors"
_OTHER_GROUPS = "the grouped product's offsets are not the cumsum of a histc of the ids"
_OTHER_MIXTURE = (
    "the grouped product is not one of two layers around a known gate, "
    "whose rows are then unsorted, weighted and summed"
)


def note_missed_products(graph: fx.Graph, disabled: Collection[str]) -> None:
    products = [node for node in graph.nodes if _pattern_of(node) not in (None, *disabled)]
    explained = _in_missed_mixtures(graph) if products else set()
    for node in products:
        if (pattern := _pattern_of(node)) and node not in explained and not missed_sites(node):
            reason = _why_no_mixture(node) if pattern == "moe" else _OTHER_SCALED
            missed_sites(node)[pattern] = site_at(node, pattern, reason)


def _pattern_of(node: fx.Node) -> str | None:
    return _PATTERNS.get(getattr(node.target, "__name__", "").partition(".")[0])


def _in_missed_mixtures(graph: fx.Graph) -> set[fx.Node]:
    """The nodes of the mixtures that a rule has refused, with a more exact reason."""
    roots = [node for node in graph.nodes if "moe" in missed_sites(node)]
    matches = (m for root in roots for r in experts.SORTED for m in r.pattern.match(root, Match()))
    return {node for match in matches for node in match.nodes}


def _why_no_mixture(product: fx.Node) -> str:
    by_expert = any(any(sorted_rows.ENDS.match(n, Match())) for n in product.all_input_nodes)
    return _OTHER_MIXTURE if by_expert else _OTHER_GROUPS
