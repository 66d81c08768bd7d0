"""Random programs: the steps of patterns, with writes, views and mode switches among them."""

import torch
from hypothesis import HealthCheck, given, reject, settings
from hypothesis import strategies as st

from support.tensors import F64, twins
from support.trial import Trial

# Every tensor is a cube, or broadcasts to one. `_` is the result of the step before.
RECIPES = [
    ["{a}.pow(2)", "_.mean(-1, keepdim=True)", "(_ + 0.1).rsqrt()", "{a} * _", "_ * scale"],
    ["{a} - {a}.mean(-1, True)", "_ * (_.square().mean(-1, True) + 0.1).rsqrt()", "_ + scale"],
    ["{a} @ weight.T", "_ + scale", "_.tanh()", "_ + {b}"],
    ["{a} @ weight", "_.add_(scale)", "_.mul_(0.5)"],
    ["{a} @ weight", "_.sigmoid()", "_ * ({a} @ weight.T)"],
    ["-{a}[..., 2:]", "torch.cat((_, {a}[..., :2]), -1)", "_ * {b}", "_ + {a} * scale"],
    ["{a} @ {b}.mT", "_ * 0.1", "_.masked_fill_(hide, -1e9)", "_.softmax(-1)", "_ @ {c}"],
    ["{a} * 0.1", "(_ @ {b}.mT + {c}).softmax(-1)", "_ @ {a}", "_.transpose(0, 1).contiguous()"],
    [
        "{a}.clone()",
        "_[..., :2].copy_({b}[..., 2:]); _ = {last}",
        "_[..., 2:].copy_({c}[..., :2]); _ = {last}",
    ],
    ["{b}[:, :2] * 1.0", "{a}.index_copy_(1, slots, _)"],
]
DISTURBANCES = [
    "{v}.mul_(0.5)",
    "{v}[1].add_(1)",
    "{v}[:, 1] = {u}[0, 0, 0] * 2",
    "results.append({v})",
    "results.append({v}.mT)",
    "results.append({v} * 1)",
    "results.append({v}.clone())",
    "results.append({v}.detach())",
    "torch.set_grad_enabled(not torch.is_grad_enabled())",
]
ARGUMENTS = "x, y, weight, scale, hide, slots"


@st.composite
def programs(draw):
    cubes = ["x", "y", "x.mT", "y.transpose(0, 1)"]
    names, lines = cubes[:2], ["results, grad = [], torch.is_grad_enabled()"]

    def pick(choices):
        return draw(st.sampled_from(choices))

    for recipe in draw(st.lists(st.sampled_from(RECIPES), min_size=1, max_size=3)):
        operands = {name: pick(cubes) for name in "abc"}
        for step in recipe:
            lines.append(f"_ = {step.format(**operands, last=names[-1])}; v{len(names)} = _")
            names.append(f"v{len(names)}")
            if draw(st.integers(0, 3)) == 3:
                lines.append(pick(DISTURBANCES).format(v=pick(names[-6:]), u=pick(names)))
        cubes += [names[-1], f"{names[-1]}.mT"]
        lines.append("results.append(_ + 1)" if draw(st.booleans()) else "results.append(_)")
    lines += ["torch.set_grad_enabled(grad)", "return results"]
    return "\n    ".join([f"def program({ARGUMENTS}):", *lines])


@settings(max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(source=programs(), grad=st.booleans(), aliased=st.booleans())
def test_any_interleaving_agrees_with_eager(device, source, grad, aliased):
    torch.compiler.reset()
    torch.manual_seed(0)
    namespace = {"torch": torch}
    exec(source, namespace)
    program, t = namespace["program"], Trial(device)
    t.precise = F64
    x = t.randn(4, 4, 4)
    parameters = t.randn(4, 4, grad=grad), t.randn(4, grad=grad)
    y = x.mT if aliased else t.randn(4, 4, 4)
    args = (x, y, *parameters, ~t.keep_mask(4, 4), t.tensor([3, 0]))
    try:
        with torch.enable_grad():
            results = [y.sum() for y in program(*twins(args)) if y.requires_grad]
        if results:
            sum(results).backward()
    except RuntimeError:
        reject()  # Eager refuses it too: the write overlaps, or spoils a gradient.
    t.run(program, *args)
    assert t.graphs == 1
