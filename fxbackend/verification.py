"""Comparing each site, and each whole graph, with eager PyTorch.

A graph runs three times: as it was traced; rewritten, op by op; and as fusedk runs it. In the
second run each op's result is replaced by eager's, so that a site answers only for its own error.
"""

import copy
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx

from fusedk.lowering import ops
from fusedk.lowering.graph.effects import all_writes
from fusedk.lowering.graph.nodes import (
    graphs_in,
    is_tensor,
    named_arguments,
    storages,
    tensors_in,
    value_of,
)
from fusedk.lowering.graph.sites import Site, fused_sites, site_at, sites_in
from fusedk.lowering.ops.definition import OPS
from fusedk.lowering.ops.policy import Policy
from fusedk.lowering.passes.op_nodes import is_result
from fusedk.lowering.passes.select import select
from fusedk.lowering.torch_internals import is_fake

_ORIGIN = "fusedk_origin"
# A row's relative error, by the narrowest dtype involved. Rounding adds up along a whole graph.
_SITE_TOLERANCE = {torch.bfloat16: 0.05, torch.float16: 0.01}
_WIDE_TOLERANCE = 1e-4
_FP8_TOLERANCE = 0.08
_GRAPH_FACTOR = 4


class Verdict:
    """What all comparisons of one run come to."""

    def __init__(self) -> None:
        self.sites: set[Site] = set()
        self.compared: set[Site] = set()
        self.largest_error = 0.0
        self.first_difference: dict[str, Any] | None = None

    def judge(self, site: Site, error: float, tolerance: float) -> None:
        if error > tolerance and self.first_difference is None:
            detail = f"a row's relative error is {error:.1e}, and {tolerance:.0e} is allowed"
            self.first_difference = {
                "pattern": site.pattern or None,
                "module": site.module,
                "source": site.source,
                "detail": "NaN or infinity stand in other places" if math.isinf(error) else detail,
            }

    def to_dict(self) -> dict[str, Any]:
        return {
            "compared": len(self.compared),
            "skipped": len(self.sites - self.compared),
            "largest_error": self.largest_error,
            "first_difference": self.first_difference,
        }


class Verifier:
    """Made before a graph is rewritten; `prepare` comes after that, and before lowering."""

    def __init__(self, module: fx.GraphModule, verdict: Verdict, fp8: bool) -> None:
        for index, node in enumerate(_nodes(module)):
            node.meta[_ORIGIN] = index  # The nodes made in its place inherit this.
        self._verdict = verdict
        self._least_tolerance = _FP8_TOLERANCE if fp8 else 0
        self._eager = _copy(module)
        self._expected: dict[int, deque[Tensor]] = defaultdict(deque)

    def prepare(self, module: fx.GraphModule, policy: Policy) -> None:
        self._verdict.sites.update(site for site in sites_in(module) if not site.reason)
        self._stepwise = _copy(module)
        written = all_writes(module.graph.nodes)
        inputs = module.graph.find_nodes(op="placeholder")
        self._written = [i for i, node in enumerate(inputs) if storages([node]) & written]
        calls = [node for node in module.graph.nodes if node.op.startswith("call")]
        self._ending = site_at(calls[-1] if calls else module.graph.output_node(), "")
        self._graph_tolerance = _GRAPH_FACTOR * self._tolerance_for(_nodes(module))
        originals = _nodes(self._eager)
        for node in filter(fused_sites, _nodes(self._stepwise)):
            later = [user for user in node.users if is_result(user) and user.args[1]]
            for ids in () if node.target is ops.quantise_rows.opaque else later:
                self._follow_eager(ids, originals[ids.meta[_ORIGIN]])
            self._watch(node, originals[node.meta[_ORIGIN]])
        for body in graphs_in(self._stepwise):
            select(body.graph, policy)
        for body in (*graphs_in(self._stepwise), *graphs_in(self._eager)):
            body.recompile()

    def run(self, compiled: Callable[..., Any], *args: Any) -> Any:
        written = tensors_in([args[index] for index in self._written])
        with _undone(written):
            results = [
                x.detach().clone() for x in tensors_in([self._eager.forward(*args), written])
            ]
        with _undone(written):
            self._stepwise.forward(*args)
        self._expected.clear()
        outputs = compiled(*args)
        for ours, eager in zip(tensors_in([outputs, written]), results, strict=True):
            if eager.is_floating_point():  # Indices may differ on a near tie.
                self._verdict.judge(self._ending, row_error(ours, eager), self._graph_tolerance)
        return outputs

    def _tolerance_for(self, nodes: Sequence[fx.Node]) -> float:
        """A number halfway between two of fp8 may go to either."""
        quantises = any(node.target is ops.quantise_rows.opaque for node in nodes)
        return max(_tolerance(nodes), _FP8_TOLERANCE if quantises else self._least_tolerance)

    def _watch(self, node: fx.Node, original: fx.Node) -> None:
        origin, sites = node.meta[_ORIGIN], fused_sites(node)
        tolerance = self._tolerance_for([node, *node.all_input_nodes])
        last = node  # The rule may have added views and casts, to give what the original gave.
        while more := [user for user in last.users if user.meta.get(_ORIGIN) == origin]:
            last = max(more)
        writes = OPS[node.target].writes

        def compare(value: Tensor) -> None:
            if is_fake(value) or not self._expected[origin]:
                return
            eager = self._expected[origin].popleft()
            if value.shape == eager.shape:
                error = row_error(value, eager)
                self._verdict.compared.update(sites)
                self._verdict.judge(sites[-1], error, tolerance)
                if math.isfinite(error):
                    self._verdict.largest_error = max(self._verdict.largest_error, error)
                value.data.copy_(eager)

        record = self._recorder(origin)
        _call_after(original, record, original if is_tensor(original) else original.args[0])
        _call_after(last, compare, named_arguments(node)[writes[0]] if writes else last)

    def _follow_eager(self, node: fx.Node, original: fx.Node) -> None:
        """Take eager's choice among tied experts, where a router may choose any."""
        origin = node.meta[_ORIGIN]

        def replace(value: Tensor) -> None:
            if not is_fake(value) and self._expected[origin]:
                value.data.copy_(self._expected[origin].popleft())

        _call_after(original, self._recorder(origin), original)
        _call_after(node, replace, node)

    def _recorder(self, origin: int) -> Callable[[Tensor], None]:
        def record(value: Tensor) -> None:
            if not is_fake(value):  # Autograd traces the branches of a `cond` again.
                self._expected[origin].append(value.detach().clone())

        return record


def _nodes(module: fx.GraphModule) -> list[fx.Node]:
    return [node for body in graphs_in(module) for node in body.graph.nodes]


def _copy(module: fx.GraphModule) -> fx.GraphModule:
    twin = fx.GraphModule(module, copy.deepcopy(module.graph))
    twin.meta = dict(module.meta)
    for name, child in twin.named_children():
        if isinstance(child, fx.GraphModule):
            setattr(twin, name, _copy(child))
    return twin


def _call_after(node: fx.Node, probe: Callable[[Tensor], None], value: Any) -> None:
    with node.graph.inserting_after(node):
        node.graph.call_function(probe, (value,))


@contextmanager
def _undone(written: Sequence[Tensor]) -> Iterator[None]:
    """Leave the inputs, the random generators and the grad mode as they were."""
    saved = [x.untyped_storage().clone() for x in written]
    with torch.random.fork_rng(), torch.set_grad_enabled(torch.is_grad_enabled()):
        yield
    for x, contents in zip(written, saved, strict=True):
        x.untyped_storage().copy_(contents)


def _tolerance(nodes: Sequence[fx.Node]) -> float:
    values = tensors_in(value_of(nodes))
    dtypes = {x.dtype for x in values}
    if any(x.is_cuda for x in values) and torch.backends.cuda.matmul.fp32_precision == "tf32":
        dtypes.add(torch.float16)  # TF32 has its precision.
    return max(map(site_tolerance, dtypes), default=0)


def site_tolerance(dtype: torch.dtype) -> float:
    return _SITE_TOLERANCE.get(dtype, _WIDE_TOLERANCE)


def row_error(ours: Tensor, eager: Tensor) -> float:
    """The largest distance between two rows, relative to eager's row plus its average row."""
    ours, eager = (torch.atleast_1d(x.detach().cpu().double()) for x in (ours, eager))
    special = ~(ours.isfinite() & eager.isfinite())
    if not torch.allclose(ours[special], eager[special], equal_nan=True):
        return math.inf
    ours, eager = ours.masked_fill(special, 0), eager.masked_fill(special, 0)
    sizes = eager.norm(dim=-1)
    errors = (ours - eager).norm(dim=-1) / (sizes + sizes.mean()).clamp_min(1e-30)
    return float(errors.max()) if errors.numel() else 0.0
