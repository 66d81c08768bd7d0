"""Running a function under fusedk beside eager, and seeing what the rules made of it."""

from collections import Counter
from unittest import mock

import torch
from torch._guards import CompileContext
from torch._ops import OpOverload

from fusedk.lowering.graph.nodes import graphs_in, is_tensor, is_view, named_arguments, value_of
from fusedk.lowering.graph.sites import fused_sites, missed_sites
from fusedk.lowering.ops.definition import OPS
from fusedk.lowering.passes.op_nodes import is_result
from fusedk.patterns import rewrite
from support.tensors import BF16, F16, F32, assert_agrees, memory, overlap, tensors_in, twins


class Trial:
    """Makes inputs on one device and runs functions of them.

    After `run` or `call` these describe the graph that was compiled last:

    - `fused`: the number of sites of each pattern;
    - `missed`: the reason for each near miss;
    - `ops`: the names of fusedk's ops, in order, and `arguments`, those of each;
    - `others`: the names of the other calls that compute or write a tensor.

    `all_fused` adds up `fused` over all `graphs`.
    """

    def __init__(self, device, remainder="aten"):
        self.device, self.remainder = device, remainder
        self.precise = None  # The dtype of the run that judges rounding; float32 for 16 bits.
        self._fused_by_graph = {}
        self._compiled, self._calls = {}, 0
        self._earlier_results = []

    @property
    def graphs(self):
        return len(self._fused_by_graph)

    @property
    def all_fused(self):
        return sum(map(Counter, self._fused_by_graph.values()), Counter())

    def tensor(self, data, dtype=None, grad=False):
        return torch.as_tensor(data, dtype=dtype).to(self.device).requires_grad_(grad)

    def randn(self, *shape, dtype=F32, scale=1.0, grad=False):
        return self.tensor(torch.randn(shape) * scale, dtype, grad)

    def randns(self, count, *shape, **options):
        return [self.randn(*shape, **options) for _ in range(count)]

    def ints(self, high, *shape):
        return self.tensor(torch.randint(high, shape))

    def keep_mask(self, *shape):
        """A random mask that keeps at least one key in every row."""
        mask = self.ints(2, *shape).bool()
        mask[..., 0] = True
        return mask

    def call(self, fn, *args, **options):
        """Call `fn`, compiled with `options` on its first use, and compare nothing."""
        if fn not in self._compiled:
            options = {"fullgraph": True, "options": {"remainder": self.remainder}} | options
            self._compiled[fn] = torch.compile(fn, backend="fusedk", **options)
        self._calls += 1
        with mock.patch("fusedk.backend.rewrite", self._rewrite):
            return self._compiled[fn](*args)

    def run(self, fn, *args, **options):
        """Compare results, their layout and aliasing, the inputs' memory and all gradients."""
        narrow = any(x.dtype in (F16, BF16) for x in tensors_in(args))
        precise = self.precise or (F32 if narrow else None)
        eager_args, precise_args = twins(args), twins(args, precise)
        result = self.call(fn, *args, **options)
        got, eager = outcome_of(args, result), outcome_of(eager_args, fn(*eager_args))
        truth = outcome_of(precise_args, fn(*precise_args)) if precise else {}
        assert got.pop("layout") == eager.pop("layout")
        assert got.keys() == eager.keys()
        for what in eager:
            assert_agrees(got[what], eager[what], truth.get(what), what)
        self._check_earlier_results(args, result)
        return result

    def _check_earlier_results(self, args, result):
        """A call must not overwrite what an earlier one returned."""
        inputs = tensors_in(args)
        kept = [*self._earlier_results, *((y, y.detach().clone()) for y in tensors_in(result))]
        self._earlier_results = [
            pair for pair in kept if not any(overlap(x, pair[0]) for x in inputs)
        ]
        for y, copy in self._earlier_results:
            assert_agrees(y, copy, what="an earlier result")

    def _rewrite(self, module, *args, **kwargs):
        rewrite(module, *args, **kwargs)
        nodes = [node for body in graphs_in(module) for node in body.graph.nodes]
        ops = [node for node in nodes if node.target in OPS]
        self.fused = dict(Counter(site.pattern for node in nodes for site in fused_sites(node)))
        # Dynamo may start a compilation again, as when it has to fix a float's value.
        self._fused_by_graph[self._calls, CompileContext.current_compile_id()] = self.fused
        self.missed = [site.reason for node in nodes for site in missed_sites(node).values()]
        self.ops = [OPS[node.target].name for node in ops]
        self.arguments = [value_of(named_arguments(node)) for node in ops]
        self.others = [_name(node) for node in nodes if node not in ops and _computes(node)]


def _computes(node):
    on_tensors = is_tensor(node) or isinstance(node.target, OpOverload)
    return node.op.startswith("call") and on_tensors and not (is_view(node) or is_result(node))


def _name(node):
    return getattr(node.target, "__name__", node.target).split(".")[0]


def strides_of(x):
    """Those that matter."""
    return [s for s, n in zip(x.stride(), x.shape, strict=True) if n > 1 and x.numel()]


def outcome_of(args, result):
    """All that a caller could observe of a call, by name."""
    inputs, outputs = tensors_in(args), tensors_in(result)
    outcome = {f"output {i}": y for i, y in enumerate(outputs)}
    outcome |= {f"the memory of input {i}": memory(x) for i, x in enumerate(inputs)}
    outcome["layout"] = [
        {
            "strides": strides_of(y),
            "requires_grad": y.requires_grad,
            "aliases": [overlap(x, y) for x in inputs + outputs],
        }
        for y in outputs
    ]
    leaves = [x for x in inputs if x.requires_grad and x.is_leaf]
    if differentiable := [y for y in outputs if y.requires_grad]:
        # Eighths are exact in every dtype, so all runs receive the same values.
        generator = torch.Generator().manual_seed(0)
        seeds = [
            (torch.randint(-16, 17, y.shape, generator=generator) / 8).to(y) for y in differentiable
        ]
        gradients = torch.autograd.grad(differentiable, leaves, seeds, allow_unused=True)
        outcome |= {f"gradient {i}": g for i, g in enumerate(gradients) if g is not None}
        outcome |= {f"incoming gradient {i}": seed for i, seed in enumerate(seeds)}
    return outcome
