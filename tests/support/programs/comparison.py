"""Running a program under fusedk beside eager."""

import re
from contextlib import ExitStack, suppress
from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fusedk.lowering.graph.nodes import aten
from fusedk.lowering.ops.vendor import misread_by_stock
from fusedk.lowering.passes import lower
from support.cuts import lists_cut_at_random
from support.memory import assert_as_lean_as_inductor
from support.programs.program import STEPS
from support.tensors import BF16, F16, F32, assert_agrees, memory
from support.trial import Trial, outcome_of, strides_of

# How far inputs are moved to see what rounding can do: a few steps of the narrowest dtype.
NUDGES = {BF16: 2**-8, F16: 2**-11, F32: 2**-20}
NUDGED_RUNS = 12


class Comparison:
    """Raises one of `REFUSALS` if eager does not take the program, or gives a NaN."""

    REFUSALS = (RuntimeError, IndexError, ValueError, NameError)

    def __init__(self, program, device):
        self.program, self.trial = program, Trial(device)
        self._inputs, self._function = program.load()
        self._step = NUDGES[_narrowest_dtype(program)]
        first, *others = program.lengths
        self._calls = [(first, STEPS, self._eager(first, STEPS))]
        for length in others:
            with suppress(*self.REFUSALS):  # The text may fit only the length it was written for.
                self._calls.append((length, 1, self._eager(length, 1)))

    def check_fusedk(self):
        program = self.program
        options = {} if program.kernels == "auto" else {"kernels": program.kernels}
        settings = {"fullgraph": False, "dynamic": program.dynamic, "options": options}
        compiled = partial(self.trial.call, self._function, **settings)
        with ExitStack() as stack:
            if program.planned_for:
                planning = partial(lower, platform=program.planned_for)
                stack.enter_context(mock.patch("fusedk.backend.lower", planning))
            stack.enter_context(lists_cut_at_random(program.cuts, program.seed))
            self._check(compiled)
        if program.checks_memory:
            inputs = self._inputs(self.trial, program.lengths[0])
            assert_as_lean_as_inductor(compiled, self._function, inputs, self.trial.device)

    def check_inductor(self):
        """The same without fusedk."""
        self._check(torch.compile(self._function, dynamic=self.program.dynamic))

    def _check(self, compiled):
        torch.compiler.reset()
        # All calls come first, so that one which overwrites an earlier result is seen.
        found = [
            self._outcome(compiled, self._inputs(self.trial, length), steps)
            for length, steps, _ in self._calls
        ]
        for got, (length, steps, eager) in zip(found, self._calls, strict=True):
            assert len(got["layout"]) == len(eager["layout"])
            for index, ours in enumerate(got["layout"]):
                self._check_layout(ours, eager, index, length)
            nudged = []
            for what in eager.keys() - {"layout"}:
                # A gradient of zero may also be none at all.
                value = got.get(what, torch.zeros_like(eager[what]))
                with suppress(AssertionError):
                    assert_agrees(value, eager[what], what=what)
                    continue
                nudged = nudged or [self._nudged(length, steps, run) for run in range(NUDGED_RUNS)]
                noise = max(_distance(other[what], eager[what]) for other in nudged)
                # Terms that cancel exactly in eager may leave their rounding here.
                floor = NUDGES[F32] if eager[what].any() else self._step
                assert_agrees(value, eager[what], what=what, noise=max(noise, floor))
            assert not any(got[what].any() for what in got.keys() - eager.keys())

    def _check_layout(self, ours, eager, index, length):
        wanted, result = eager["layout"][index], eager[f"output {index} in step 0"]
        message = f"output {index} has {ours}, not {wanted}"
        assert ours | {"strides": wanted["strides"]} == wanted, message
        # Of a view with gaps, Inductor keeps only the order of the axes.
        has_gaps = strides_of(torch.empty_like(result)) != wanted["strides"]
        if ours != wanted and not (has_gaps and _order(ours) == _order(wanted)):
            # At times torch traces other strides than it computes, and fusedk keeps those.
            assert any(ours["strides"] == x[index] for x in self._traced(length)), message

    def _call(self, function, inputs):
        autocast = torch.autocast(self.trial.device, BF16, enabled=self.program.autocast)
        with torch.enable_grad(), autocast:
            return function(*inputs)

    def _outcome(self, function, inputs, steps):
        """What each step gives and leaves in memory, and the layout of the first one's results."""
        outcome = {}
        for step in range(steps):
            for what, x in outcome_of(inputs, self._call(function, inputs)).items():
                if what == "layout":
                    outcome.setdefault(what, x)
                else:
                    outcome[f"{what} in step {step}"] = x.clone() if "memory" in what else x
            inputs = [x if x.is_leaf else x.detach() for x in inputs]
        return outcome

    def _traced(self, length):
        """The results' strides as Dynamo has them, and then as Inductor alone gives them."""
        inputs = self._inputs(self.trial, length)
        with FakeTensorMode() as mode:
            results = self._call(self._function, list(map(mode.from_tensor, inputs)))
        yield list(map(strides_of, results))
        inductor = torch.compile(self._function, dynamic=self.program.dynamic)
        yield list(map(strides_of, self._call(inductor, inputs)))

    def _eager(self, length, steps):
        with _SoundAttentionOnly():
            outcome = self._outcome(self._function, self._inputs(self.trial, length), steps)
        values = (x for what, x in outcome.items() if what.startswith(("output", "gradient")))
        if any(x.isnan().any() for x in values):
            raise ValueError("a NaN would hide other differences")
        return outcome

    def _nudged(self, length, steps, run):
        """Eager on slightly other inputs, which makes every rounding fall anew."""
        inputs = self._inputs(self.trial, length)
        torch.manual_seed(run)
        for x in (memory(x) for x in inputs if x.dtype in NUDGES):
            x.copy_(x * (1 + self._step * torch.randn_like(x, dtype=F32)))
        with _OtherRounding(self._step):
            return self._outcome(self._function, inputs, steps)


class _SoundAttentionOnly(TorchFunctionMode):
    """Refuses the calls that eager's own GPU kernels get wrong, or fault on."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention and args[0].is_cuda and args[0].ndim == 4:
            mask = bias = kwargs.get("attn_mask")
            if mask is not None and mask.dtype == torch.bool:
                bias, narrow = None, args[0].itemsize == 2 or torch.is_autocast_enabled()
                if narrow and not mask.any(-1).all():
                    raise ValueError("cuDNN gives no zeros for a query that sees no key")
            if misread_by_stock(*args, bias):
                raise ValueError("eager would misread the operands")
        return function(*args, **kwargs)


class _OtherRounding(TorchDispatchMode):
    """Moves each new float32 by a step or so: some, such as constants, follow from no input."""

    def __init__(self, step):
        super().__init__()
        self._step = step

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op is aten._softmax_backward_data.default:
            # Every fused attention takes each row's sum from its result, which was rounded.
            incoming, weights, dim, _ = args
            total = (incoming * weights).abs().sum(dim, keepdim=True)
            result += self._step * total * torch.randn_like(total) * weights
        if op is aten.nll_loss_forward.default and args[2] is None:
            # On a CPU, eager rounds the sum after each term.
            result[0].copy_(op(args[0].float(), *args[1:])[0])
        is_new = torch.is_tensor(result) and not (op.is_view or op._schema.is_mutable)
        if is_new and result.dtype == F32 and op is not aten._unsafe_view.default:
            result.mul_(1 - 2**-22 * torch.rand_like(result))
        return result


def _order(layout):
    return sorted(range(len(layout["strides"])), key=layout["strides"].__getitem__)


def _narrowest_dtype(program):
    text = str(program).partition("def inputs")[2]
    if program.autocast or re.search("BF16|bfloat16", text):
        return BF16
    return F16 if re.search("F16|half", text) else F32


def _distance(a, b):
    if not a.numel() or not a.is_floating_point() or a.itemsize == 1:
        return 0
    return float((a.detach().double() - b.detach()).abs().nan_to_num(0, 0).max())
