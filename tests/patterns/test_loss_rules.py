"""Cross-entropy, and the linear layer before it."""

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

import fusedk
from fusedk.lowering.ops import linear_loss
from support.tensors import BF16, F16, F32

CLASSES = 50

pytestmark = pytest.mark.usefixtures("always_chunks")


def inputs(t, dtype=F32, length=70, learned=("x", "weight", "bias")):
    shapes = {"x": (3, length, 16), "weight": (CLASSES, 16), "bias": (CLASSES,)}
    labels = t.ints(CLASSES, 3, length)
    labels[1, 2:9] = -100
    return *(
        t.randn(*s, dtype=dtype, scale=0.5, grad=n in learned) for n, s in shapes.items()
    ), labels


def padded_labels(logits, labels, **options):
    shifted = F.pad(labels, (0, 1), value=-100)[..., 1:].contiguous()
    return F.cross_entropy(logits.float().view(-1, CLASSES), shifted.view(-1), **options)


def cut_logits(logits, labels):
    cut = logits.float()[..., :-1, :].contiguous()
    return F.cross_entropy(cut.view(-1, CLASSES), labels[:, 1:].reshape(-1), reduction="sum") / 7


def transposed(logits, labels):
    return F.cross_entropy(logits.transpose(1, 2), labels.clamp(min=3), ignore_index=3)


def in_two_steps(logits, labels):
    return F.nll_loss(logits.flatten(0, 1).log_softmax(-1), labels.flatten())


def smoothed(logits, labels):
    return padded_labels(logits, labels, label_smoothing=0.2)


def capped(logits, labels):
    return smoothed(torch.tanh(logits * 3 / 2.0) * 2.0, labels)


def scaled(logits, labels):
    return padded_labels(logits.float() / -0.25, labels)


def cut_vocabulary(logits, labels):
    return transposed(logits[..., 1:][..., :41], labels.clamp(max=40))


SPELLINGS = [padded_labels, cut_logits, transposed, in_two_steps]
SPELLINGS += [smoothed, capped, scaled, cut_vocabulary]


@pytest.mark.parametrize("loss", SPELLINGS)
def test_the_layer_joins_its_loss(t, loss):
    t.run(lambda x, w, b, labels: loss(F.linear(x, w, b), labels), *inputs(t))
    assert (t.ops, t.fused) == (["linear_cross_entropy"], {"linear": 1, "cross_entropy": 1})


@pytest.mark.parametrize("loss", SPELLINGS)
def test_logits_that_are_returned_are_not_widened(t, loss):
    def model(x, w, b, labels):
        logits = F.linear(x, w, b)
        return loss(logits, labels), logits

    t.run(model, *inputs(t, BF16))
    assert t.ops == ["linear", "cross_entropy"] and t.arguments[1]["logits"].dtype == BF16


def head(x, w, b, labels):
    return padded_labels(F.linear(x, w, b), labels)


@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("chunk_bytes", [1, 2**30])
def test_narrow_gradients_are_summed_accurately(t, monkeypatch, dtype, chunk_bytes):
    monkeypatch.setattr(linear_loss, "_CHUNK_BYTES", chunk_bytes)
    t.run(lambda *args: head(*args) * 1024, *inputs(t, dtype, length=200))
    assert t.ops == ["linear_cross_entropy"]


def test_a_steep_scale_stays_within_float16(t):
    t.run(lambda x, w, b, labels: scaled(F.linear(x, w, b), labels), *inputs(t, F16))
    assert t.ops == ["linear_cross_entropy"]


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_classes_that_are_padded_change_nothing(t, monkeypatch, dtype):
    monkeypatch.setattr(linear_loss, "_padding", lambda weight, axis: -weight.shape[axis] % 32)
    t.run(lambda x, w, b, labels: smoothed(F.linear(x, w, b), labels), *inputs(t, dtype))
    assert t.ops == ["linear_cross_entropy"]


@pytest.mark.parametrize("learned", [(), ("x",), ("weight",)], ids=str)
def test_frozen_operands(t, learned):
    t.run(head, *inputs(t, learned=learned))
    assert t.ops == ["linear_cross_entropy"]


def test_no_label_counts(t):
    *layer, labels = inputs(t)
    assert t.run(head, *layer, torch.full_like(labels, -100)).isnan()


def test_lengths_may_change(t):
    for length in (70, 11, 130):
        t.run(head, *inputs(t, length=length), dynamic=True)
    assert (t.graphs, t.ops) == (1, ["linear_cross_entropy"])


def test_under_autocast(t):
    def model(*args):
        with torch.autocast(t.device, BF16):
            return head(*args)

    args = inputs(t)
    got, wanted = (
        [y, *torch.autograd.grad(y, args[:3])] for y in (t.call(model, *args), model(*args))
    )
    torch.testing.assert_close(got, wanted, atol=3e-4, rtol=2e-2)
    assert t.ops == ["linear_cross_entropy"]


@pytest.mark.parametrize(
    "model",
    [
        lambda x, w, b, labels: padded_labels(F.linear(x, w, b), labels, reduction="none"),
        lambda x, w, b, labels: padded_labels(F.linear(x, w, b).sin(), labels),
        lambda x, w, b, labels: capped((F.linear(x, w, b) * 2).tanh(), labels),
        lambda x, w, b, labels: padded_labels(F.linear(x, w, b) * b, labels),
    ],
)
def test_only_the_loss_is_taken(t, model):
    t.run(model, *inputs(t))
    assert t.ops == ["linear", "cross_entropy"]


def test_classes_along_the_layers_tokens(t):
    t.run(lambda x, w, b, y: F.cross_entropy(F.linear(x, w, b), y[:, :CLASSES]), *inputs(t))
    assert t.ops == ["linear"]


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (lambda x, labels: F.cross_entropy(x, labels, x[0].detach().exp()), "weighted"),
        (lambda x, labels: F.cross_entropy(x, x.detach().softmax(1)), "class indices"),
        (lambda x, labels: F.nll_loss(x.log_softmax(0), labels), None),
    ],
)
def test_near_misses(t, loss, reason):
    t.run(loss, t.randn(9, CLASSES, grad=True), t.ints(CLASSES, 9))
    assert t.ops == [] and [reason in text for text in t.missed] == [True] * bool(reason)


def test_a_label_out_of_range_is_an_error():
    def model(x, w, labels):
        return F.cross_entropy(F.linear(x, w), labels)

    compiled = torch.compile(model, backend="fusedk", options={"remainder": "aten"})
    with pytest.raises(IndexError):
        compiled(torch.randn(2, 4), torch.randn(9, 4), torch.tensor([0, -1]))


@pytest.mark.inductor
def test_the_logits_are_never_whole():
    def model(x, w, labels):
        return F.cross_entropy(F.linear(x, w), labels)

    x, w = (torch.randn(n, 16, requires_grad=True) for n in (1024, 2048))
    compiled, args = torch.compile(model, backend="fusedk"), (x, w, torch.randint(2048, [1024]))
    compiled(*args).backward()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        compiled(*args).backward()
    assert max(event.self_cpu_memory_usage for event in run.events()) == 1024 * 2048 * 4 // 4


def test_the_report_names_the_site(t):
    data = fusedk.explain_with(verify=True)(head, *inputs(t)).to_dict()
    assert data["patterns"]["cross_entropy"]["fused"] == 1
    assert (data["verification"]["skipped"], data["verification"]["first_difference"]) == (0, None)
