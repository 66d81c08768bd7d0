"""Sites that come as calls of an op, since `optimize` has put them there before tracing."""

from torch import fx

from fusedk.lowering import ops
from fusedk.lowering.graph.sites import set_fused_sites, site_at

LINEAR_ATTENTION = "linear_attention"
_PATTERNS = {
    ops.linear_attention.opaque: [LINEAR_ATTENTION],
    ops.scaled_linear.opaque: ["linear", "dequantise"],
}


def note_direct_calls(graph: fx.Graph) -> None:
    for op, patterns in _PATTERNS.items():
        for node in graph.find_nodes(op="call_function", target=op):
            set_fused_sites(node, tuple(site_at(node, pattern) for pattern in patterns))
