import pytest
import torch

from fusedk.lowering import ops
from support.accuracy import assert_accurate, check
from support.recurrences import CASES, assert_follows_the_recurrence, by_tokens, operands
from support.tables import each
from support.tensors import BF16, F16, F32

CHUNKED = ["prepare_chunks", "scan_chunks"]
LEARNED = ("query", "key", "value", "log_decay", "beta", "state")


@pytest.fixture
def tensor_cores(runtime):
    if not runtime.device.architecture.tensor_cores:
        pytest.skip("the chunked kernels need mma.sync")


def assert_near(got, exact, tolerance=8e-3):
    """Overall, to what a few roundings to bfloat16 lose; and no single number is far off."""
    assert (got - exact).norm() <= tolerance * exact.norm()
    assert (got - exact).abs().max() <= 4 * tolerance * exact.abs().max()


@each(**CASES)
def test_a_token_at_a_time(launches, monkeypatch, row):
    monkeypatch.setenv("FUSEDK_KERNELS", "portable")
    assert_follows_the_recurrence(ops.linear_attention, row())
    assert [launch.entry for launch in launches] == ["linear_attention"]


@pytest.mark.parametrize("boundaries", [[1, 4, 39], [0, 40, 39], [0, 4, 38], [0, -1, 39]])
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_boundaries_that_do_not_cover_the_tokens(launches, survives_failure, boundaries, dtype):
    given = operands(39, dtype, lengths=[4, 35]) | {"boundaries": torch.tensor(boundaries)}
    with pytest.raises(RuntimeError, match="boundaries do not rise"):
        ops.linear_attention(**given)


def repeated_keys():
    """Each write then corrects all earlier ones, which is hardest on the inverse."""
    given = operands(70, BF16, normalise=True, widths=(16, 16))
    return given | {"key": given["key"][:, :1] + given["key"] / 8}


each_chunked = each(
    gated_delta_rule=lambda: operands(135, BF16, normalise=True),
    mamba=lambda: operands(70, BF16, delta=False, scale=1.0, state=None, widths=(16, 8)),
    packed=lambda: operands(150, BF16, lengths=[64, 0, 1, 85], widths=(8, 16)),
    by_channel=lambda: operands(75, BF16, by_channel=True, normalise=True, widths=(24, 16)),
    wide_by_channel=lambda: operands(50, BF16, True, [50], widths=(128, 8)),
    repeated_keys=repeated_keys,
    wide=lambda: operands(20, BF16, lengths=[20], normalise=True, widths=(128, 88)),
)


@each_chunked
def test_in_chunks(launches, tensor_cores, row):
    given = row()
    for got, exact in zip(ops.linear_attention(**given), by_tokens(**given), strict=True):
        assert_near(got, exact)
    assert [launch.entry for launch in launches] == CHUNKED


@each_chunked
def test_gradients_in_chunks(launches, runtime, tensor_cores, row):
    given = row()
    is_large = given["log_decay"] is not None and given["log_decay"].shape[3:] == (128,)
    fits = not is_large or runtime.device.architecture.most_shared_bytes > 200 * 1024
    ours = {name: given[name].requires_grad_() for name in LEARNED if given[name] is not None}
    wide = {name: x.detach().double().requires_grad_() for name, x in ours.items()}
    results = ops.linear_attention(**given)
    seeds = list(map(torch.randn_like, results))
    found = torch.autograd.grad(results, list(ours.values()), seeds)
    backward = [*CHUNKED, "scan_chunks", "chunk_gradients"]
    assert [x.entry for x in launches] == CHUNKED + backward * fits
    exact = torch.autograd.grad(by_tokens(**given | wide), list(wide.values()), seeds)
    for got, wanted in zip(found, exact, strict=True):
        assert_near(got, wanted, 1.5e-2)
    # Where all is forgotten the gate has no gradient, and rounding must not give it one.
    assert (
        found[3][:, 5::7, 1].abs().max()
        < (1e-2 if found[3].ndim == 4 else 1e-4) * exact[3].abs().max()
    )


@each(
    qwen=(F32, (24, 40), {"normalise": True, "sigmoid_beta": True}, ("log_rate", "gate_bias")),
    mamba=(BF16, (136, 8), {"delta": False, "beta": None}, ("log_rate", "skip")),
    kimi=(F16, (40, 33), {"normalise": True}, ()),
)
def test_one_token_in_place(launches, row):
    dtype, widths, options, of_heads = row
    given = operands(1, dtype, by_channel=not of_heads, widths=widths)
    state, given["gate"] = given.pop("state"), given.pop("log_decay")
    given = {name: x[:, 0] for name, x in given.items()} | {n: torch.randn(4) for n in of_heads}
    for laid in (state, state, state.contiguous(), state.to(dtype)):
        check(ops.linear_attention_step, launches, ["attention_step"], laid, **given | options)


@pytest.mark.parametrize(("tokens", "channels", "taps"), [(19, 40, 4), (2, 7, 3), (8, 12, 2)])
def test_the_short_convolution_by_tokens_and_at_once(launches, tokens, channels, taps):
    x, weight, bias = (
        torch.randn(shape, dtype=BF16)
        for shape in ((2, tokens, channels), (channels, taps), [channels])
    )
    whole = check(ops.short_convolution, launches, ["short_convolution"], x, weight, bias)
    padded = torch.nn.functional.pad(x.double().mT, (taps - 1, 0))
    exact = torch.conv1d(padded, weight.double()[:, None], bias.double(), groups=channels)
    assert_accurate(whole, torch.nn.functional.silu(exact).mT)
    history = x.new_zeros(2, channels, taps)
    for i in range(min(tokens, 5)):
        given = history, x[:, i], weight, bias
        assert_accurate(
            check(ops.convolution_step, launches, ["step"], *given), whole[:, i].double()
        )
