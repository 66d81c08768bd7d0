"""What each launch list of a compiled function did."""

import torch

from fusedk.lowering.regions.program import Program
from support.accuracy import exactly
from support.tensors import assert_agrees, tensors_in


class Lists:
    """Call it to compile and run a model. It compares with eager, and gives each list's kernels."""

    def __init__(self, launches, monkeypatch):
        self._launches, self._starts, self._compiled = launches, [], {}
        plain = Program.run

        def noting(*args):
            self._starts.append(len(launches))
            return plain(*args)

        monkeypatch.setattr(Program, "run", noting)

    @torch.no_grad()
    def __call__(self, model, *inputs, dynamic=None, reference=None, strictly=False, **options):
        """Rounding is judged by the `reference` in float64, unless it must agree `strictly`."""
        eager = model(*inputs)
        exact = None if strictly else exactly(reference or model, *inputs)
        options = {"remainder": "aten"} | options
        self._launches.clear(), self._starts.clear()
        got = torch.compile(model, backend="fusedk", options=options, dynamic=dynamic)(*inputs)
        if strictly:
            torch.testing.assert_close(got, eager, equal_nan=True, check_stride=True)
        for ours, theirs, truth in zip(*map(tensors_in, (got, eager, exact)), strict=False):
            assert ours.stride() == theirs.stride()
            assert_agrees(ours, theirs, truth)
        return self.kernels()

    def kernels(self):
        ends = [*self._starts[1:], None]
        lists = (self._launches[a:b] for a, b in zip(self._starts, ends, strict=False))
        return [[launch.entry for launch in each] for each in lists]
