"""Judging a kernel's result by the same formula in float64."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from fusedk.lowering.ops.definition import results_in
from fusedk.lowering.oracle.reference import stock_ops

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
# Relative to an element's size plus the tensor's mean size.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def widened(item):
    if isinstance(item, Tensor):
        return item.double() if item.is_floating_point() else item.clone()
    return torch.float64 if item in FLOATS else item


class InFloat64(TorchFunctionMode):
    """Casts to narrower floats become casts to float64."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        function = Tensor.double if function is Tensor.float else function
        args = [torch.float64 if isinstance(x, torch.dtype) and x in FLOATS else x for x in args]
        return function(*args, **(kwargs or {}))


def exactly(function, *args, **kwargs):
    args, kwargs = tree_map(widened, (args, kwargs))
    with InFloat64():
        return function(*args, **kwargs)


def assert_accurate(got, exact, slack=1, typical=None):
    tolerance = TOLERANCE[got.dtype] * slack
    typical = exact if typical is None else typical
    scale = float(typical.nan_to_num(0, 0, 0).abs().mean()) if typical.numel() else 0
    torch.testing.assert_close(
        got.double(), exact, rtol=tolerance, atol=tolerance * scale, equal_nan=True
    )


def check(op, launches, kernels, *args, **kwargs):
    """Call an op, and assert that these kernels ran, and gave and wrote its reference's values."""
    arguments = op.bind(*args, **kwargs)
    wide = tree_map(widened, arguments)
    with InFloat64(), stock_ops():
        exact = op.reference(**wide)
    launches.clear()
    got = op(*args, **kwargs)
    ran = [launch.kernel for launch in launches]
    assert len(ran) == len(kernels) and all(map(str.endswith, ran, kernels)), ran
    written = [(arguments[name], wide[name]) for name in op.writes if wide[name] is not None]
    for ours, wanted in [*zip(results_in(got), results_in(exact), strict=True), *written]:
        if ours.is_floating_point():
            assert_accurate(ours, wanted)
        else:
            assert torch.equal(ours, wanted)
    return got


def distance(got, wanted):
    got, wanted = got.double(), wanted.double()
    return float((got - wanted).square().sum() / (got.square() + wanted.square()).sum())


def check_gradients(op, launches, kernels, *args, slack=4, **kwargs):
    """Assert that these kernels were among those that gave an op's result and all its gradients."""

    def leaves(arguments):
        floats = [x for x in arguments.values() if torch.is_tensor(x) and x.is_floating_point()]
        return [x.requires_grad_() for x in floats]

    arguments = op.bind(*args, **kwargs)
    wide = tree_map(widened, arguments)
    ours, theirs = leaves(arguments), leaves(wide)
    launches.clear()
    got = op(**arguments)
    seed = torch.randn_like(got)
    found = torch.autograd.grad(got, ours, seed)
    assert kernels <= {launch.entry for launch in launches}
    with InFloat64(), stock_ops():
        exact = op.reference(**wide)
        wanted = torch.autograd.grad(exact, theirs, seed.double())
    narrowest = max((x.dtype for x in ours), key=TOLERANCE.get)
    for x, truth in zip((got.detach(), *found), (exact.detach(), *wanted), strict=True):
        room = slack * TOLERANCE[narrowest] / TOLERANCE[x.dtype]
        # What a mask hides has no gradient, and says nothing about the size of the rest's rounding.
        assert_accurate(x, truth, room, typical=truth[truth != 0])
        # Single elements need that much room. Rounding averages out, and a wrong factor does not.
        error, size = (x - truth).norm(), truth.norm()
        assert error <= 2 * TOLERANCE[narrowest] * size, f"it is off by {error / size:.2g} overall"


def misaligned(x):
    """The same values, one element past an aligned address."""
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)
