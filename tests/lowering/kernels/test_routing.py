import pytest
import torch

from fusedk import ops
from support.accuracy import FLOATS, check
from support.routers import CHOICES, check_choice
from support.tables import each
from support.tensors import BF16, INF, NAN


@pytest.mark.parametrize(("experts", "k"), [(1, 1), (32, 4), (60, 8), (130, 2)])
@pytest.mark.parametrize("normalise", [True, False])
def test_top_k(launches, experts, k, normalise):
    check(ops.top_k_routing, launches, ["top_k"], torch.randn(2, 3, experts), k, normalise)


def test_of_tied_scores_the_first_wins(launches):
    scores = torch.tensor([[1.0, 2, 2, 0, 2, 2], [-0.0, 0, -0.0, 0, -1, 0]], dtype=BF16)
    _, ids = check(ops.top_k_routing, launches, ["top_k"], scores, 3, index_dtype=torch.int64)
    assert ids.tolist() == [[1, 2, 4], [0, 1, 2]]


def test_scores_that_are_not_finite_still_choose_distinct_experts(launches):
    scores = torch.tensor([[NAN] * 4, [-INF] * 4, [0, -NAN, INF, NAN], [-INF, 1, -INF, -INF]])
    _, ids = ops.top_k_routing(scores, 3)
    assert ids.tolist() == [[0, 1, 2], [0, 1, 2], [1, 3, 2], [1, 0, 2]] and launches


@pytest.mark.parametrize(
    "choose",
    [
        lambda: torch.randint(5, (70, 3), dtype=torch.int32),
        lambda: torch.randint(2, (600, 4))[:, ::2] * 4,
        lambda: torch.full((9, 1), 3),
        lambda: torch.zeros(0, 2, dtype=torch.int32),
    ],
    ids=["mixed", "empty experts", "one expert", "no tokens"],
)
def test_metadata(launches, choose):
    check(ops.routing_metadata, launches, ["rank_assignments"], choose(), 5)


@pytest.mark.parametrize(("dtype", "width"), [*((dtype, 40) for dtype in FLOATS), (BF16, 7)])
def test_scatter_and_combine(launches, dtype, width):
    x, weights = torch.randn(11, width, dtype=dtype), torch.rand(11, 3)
    ids = torch.randint(4, (11, 3), dtype=torch.int32)
    routes = (ids, *ops.routing_metadata(ids, 4))
    rows = check(ops.scatter_tokens, launches, ["scatter_rows"], x, *routes)
    check(ops.combine_experts, launches, ["gather_rows"], x, rows.sin(), weights, *routes)


@pytest.mark.parametrize("dtype", [None, torch.float32])
def test_embedding(launches, dtype):
    ids, table = torch.randint(9, (2, 5)), torch.randn(9, 24, dtype=BF16)
    got = check(ops.embedding, launches, ["gather_rows"], ids, table, dtype)
    assert torch.equal(got, table[ids].to(got.dtype))


@pytest.mark.parametrize("stray", [-1, 4])
def test_an_id_out_of_range_is_reported(launches, survives_failure, stray):
    ids = torch.tensor([[0], [stray]])
    offsets, rank = torch.tensor([0, 1, 2, 2, 2]).int(), torch.zeros(2).int()
    for call in (
        lambda: ops.embedding(ids, torch.ones(4, 8)),
        lambda: ops.routing_metadata(ids, 4),
        lambda: ops.scatter_tokens(torch.ones(2, 8), ids, offsets, rank),
    ):
        with pytest.raises(RuntimeError, match="an id is out of range"):
            call()


def test_a_rank_out_of_range_is_reported(launches, survives_failure):
    ids, offsets, rank = torch.zeros(2, 1).int(), torch.tensor([0, 2]).int(), torch.tensor([0, 2])
    with pytest.raises(RuntimeError, match="a rank is out of range"):
        ops.scatter_tokens(torch.ones(2, 8), ids, offsets, rank.int())


@each(**CHOICES)
def test_choosing_by_shares(launches, row):
    check_choice(launches, *row)
