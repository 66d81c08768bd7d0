"""The functions of transformers whose loops Dynamo unrolls, or whose broadcasts are huge."""

from torch import fx

from fusedk.lowering.graph.nodes import graphs_in
from fusedk.lowering.graph.sites import source_of
from fusedk.remarks import remark

GATED_DELTA_RULE = "torch_chunk_gated_delta_rule"
KIMI_DELTA_RULE = "chunk_kimi_delta_attention"
MAMBA_SCAN = "mamba2_chunk_scan"


def remark_on_unrolled_loops(module: fx.GraphModule) -> None:
    """Each sums its decays, unless a rule has taken it."""
    wanted = {f", in {name}\n": name for name in (GATED_DELTA_RULE, KIMI_DELTA_RULE, MAMBA_SCAN)}
    for node in (node for body in graphs_in(module) for node in body.graph.nodes):
        trace = (node.meta.get("stack_trace") or "") if "cumsum" in str(node.target) else ""
        for frame in [frame for frame in wanted if frame in trace]:
            remark(
                f"{wanted.pop(frame)} ({source_of(node)}) is linear attention in plain PyTorch, "
                "which is slow to compile and to run; fusedk.optimize(model) replaces it"
            )
