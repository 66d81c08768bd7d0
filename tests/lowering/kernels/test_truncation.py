"""Top-k and top-p keep exactly the scores that a stable sort would."""

import math

import pytest
import torch

from fusedk.lowering.library.truncation import keep_nucleus, keep_top
from support.accuracy import misaligned


def scores_of_all_kinds(classes):
    scores = torch.randn(8, classes) * torch.tensor([0.5, 1, 4, 30, 2, 2, 0, 1e-3])[:, None]
    scores[4, 7:] = -math.inf
    scores[5] = scores[5].round()  # Ties, and zeros of both signs.
    return scores


def sorted_nucleus(scores, share):
    ascending, order = scores.double().sort(stable=True)
    dropped = ascending.softmax(-1).cumsum(-1) <= 1 - share
    dropped[:, -1] = False
    return scores.masked_fill(dropped.scatter(1, order, dropped), -math.inf)


@pytest.mark.parametrize("count", [1, 50, 2307])
def test_top_k(launches, count):
    scores = scores_of_all_kinds(2307)
    assert torch.equal(keep_top(scores, count), keep_top.reference(scores, count))
    assert [x.entry for x in launches] == ["keep_likeliest"]


@pytest.mark.parametrize("share", [0.0, 0.31, 0.9])
def test_top_p(launches, share):
    scores = scores_of_all_kinds(2307)
    assert torch.equal(keep_nucleus(scores, torch.tensor(share)), sorted_nucleus(scores, share))
    assert [x.entry for x in launches] == ["keep_likeliest"]


def test_rows_with_no_softmax_stay_whole(launches):
    scores, share = misaligned(torch.randn(4, 3)), torch.tensor(0.1)
    scores[0, 1], scores[1, 2], scores[2] = math.nan, math.inf, -math.inf
    for op, limit, whole in ((keep_nucleus, share, 3), (keep_top, 1, 1)):
        got = op(scores, limit)
        torch.testing.assert_close(got, op.reference(scores, limit), equal_nan=True)
        torch.testing.assert_close(got[:whole], scores[:whole], equal_nan=True)
    assert [x.entry for x in launches] == ["copy_rows", "keep_likeliest"] * 2
