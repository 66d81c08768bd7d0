import pytest
import torch

from fusedk.lowering import ops
from support.accuracy import FLOATS, assert_accurate, check, exactly
from support.routers import CHOICES, check_choice
from support.tables import each

LAYER = ["cpu/expert_rows"]
MIXTURE = [*LAYER, *LAYER, "cpu/combine_rows"]
EXPERTS = 5


def dense(outputs, depth, dtype=torch.float32, transposed=False):
    weight = (torch.randn(EXPERTS, outputs, depth) / depth**0.5).to(dtype)
    return weight.mT.contiguous().mT if transposed else weight


def routed(*tokens, width=40, k=2, dtype=torch.float32):
    ids = torch.randint(EXPERTS, (*tokens, k))
    return torch.randn(*tokens, width, dtype=dtype), ids, torch.rand(*tokens, k, dtype=dtype)


def mxfp4(outputs, depth):
    shape = (EXPERTS, outputs, depth // 32)
    return torch.randint(256, (*shape, 16)).byte(), torch.randint(121, 125, shape).byte()


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("gate", [None, "halves", "interleaved"])
def test_gates_and_layouts(launches, gate, transposed):
    for dtype, tokens in zip(FLOATS, [(), (1, 3), (30,)], strict=True):
        x, *routes = routed(*tokens, dtype=dtype)
        up, down = (
            dense(166 if gate else 83, 40, dtype, transposed),
            dense(40, 83, dtype, transposed),
        )
        biases = (torch.randn(w.shape[:2], dtype=dtype) for w in (up, down))
        options = {"limit": 0.7, "up_offset": 1.0} if gate else {}
        options |= {"gate": gate, "activation": "gelu_sigmoid", "residual": x}
        check(ops.experts, launches, MIXTURE, x, *routes, up, down, *biases, **options)


def test_a_separate_gate_of_narrower_weights(launches):
    up, gate, down = dense(24, 40).bfloat16(), dense(24, 40).bfloat16(), dense(7, 24).bfloat16()
    options = {"gate_weight": gate, "gate_bias": gate[..., 0], "activation": "silu"}
    check(ops.experts, launches, MIXTURE, *routed(4), up, down, **options)


@pytest.mark.parametrize("gate", ["halves", "interleaved"])
@pytest.mark.parametrize("tokens", [1, 14])
def test_mxfp4(launches, tokens, gate):
    (up, up_scales), (down, down_scales) = mxfp4(192, 64), mxfp4(37, 96)
    biases = (torch.randn(w.shape[:2]).bfloat16() for w in (up, down))
    weights = (up, down, *biases, up_scales, down_scales)
    check(ops.experts, launches, MIXTURE, *routed(tokens, width=64), *weights, gate, "silu")


def test_strided_mxfp4_falls_back(launches):
    up, scales = mxfp4(8, 128)
    weights = {
        "up_weight": up[:, :, ::2],
        "up_scales": scales[:, :, ::2],
        "down_weight": dense(8, 8),
    }
    check(ops.experts, launches, [], *routed(1, width=64), **weights)


def test_ids_outside_the_experts(launches):
    x, _, weights = routed(3)
    ids = torch.tensor([[0, -1], [-5, -2], [4, 3]])
    layers = (dense(16, 40), dense(40, 16), torch.randn(EXPERTS, 16), torch.randn(EXPERTS, 40))
    check(ops.experts, launches, MIXTURE, x, ids.int(), weights, *layers, out_of_range="wrap")
    check(ops.experts, launches, MIXTURE, x, ids * 2, weights, *layers, out_of_range="skip")
    with pytest.raises(IndexError, match="an expert's id is out of range: index -1"):
        ops.experts(x, ids, weights, *layers)


def test_more_rows_for_an_expert_than_are_staged_at_once(launches):
    x, ids = torch.randn(50, 1, 4100), torch.tensor([1, 3]).expand(50, 2)
    check(ops.chosen_linear, launches, LAYER, x, ids, dense(20, 4100))


@pytest.mark.parametrize("shape", [(), (6,), (3, 2)])
def test_chosen_linear(launches, shape):
    x, ids = torch.randn(*shape, 33), torch.randint(-EXPERTS, EXPERTS, shape)
    check(ops.chosen_linear, launches, LAYER, x, ids, dense(1700, 33), torch.randn(EXPERTS, 1700))


def test_auto_leaves_many_rows_to_torch(launches, monkeypatch):
    monkeypatch.setenv("FUSEDK_KERNELS", "auto")
    check(ops.experts, launches, MIXTURE, *routed(40), dense(8, 40), dense(40, 8))
    check(ops.experts, launches, [], *routed(400), dense(8, 40), dense(40, 8))


@pytest.mark.parametrize("normalise", [True, False])
@pytest.mark.parametrize(("k", "dtype"), [(1, torch.int32), (4, torch.int64), (37, None)])
def test_top_k_with_ties_nan_and_infinities(launches, k, dtype, normalise):
    scores = torch.randint(-9, 9, (37, 300)).T / 4
    scores[0, [5, 2]], scores[1, 3], scores[2], scores[3, 2:] = (
        torch.nan,
        torch.inf,
        -torch.inf,
        -torch.inf,
    )
    weights, ids = ops.top_k_routing(scores, k, normalise, index_dtype=dtype)
    assert [launch.kernel for launch in launches] == ["cpu/top_k"]
    exact, exact_ids = exactly(ops.top_k_routing.reference, scores, k, normalise, index_dtype=dtype)
    assert_accurate(weights, exact)
    torch.testing.assert_close(ids, exact_ids)


def test_every_mxfp4_scale(launches):
    scales = torch.arange(256).to(torch.uint8).view(1, 256, 1)
    weight, x = torch.full((1, 256, 1, 16), 0x22, dtype=torch.uint8), torch.eye(1, 32)
    routes = torch.zeros(1, 1, dtype=torch.int64), torch.ones(1, 1)
    got = ops.experts(x, *routes, torch.eye(32)[None], weight, down_scales=scales)
    assert [launch.kernel for launch in launches] == MIXTURE
    wanted = scales[..., 0].view(torch.float8_e8m0fnu).float()
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


@each(**CHOICES)
def test_choosing_by_shares(launches, row):
    check_choice(launches, *row)
