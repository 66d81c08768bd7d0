"""An embedding's gradient is added to the rows that were looked up, with no table of its own."""

import pytest
import torch
import torch.nn.functional as F

from fusedk.handover import embeddings

ROWS, WIDTH = 256, 16
pytestmark = pytest.mark.filterwarnings("ignore:dynamo_pgo force disabled")


@pytest.fixture
def rewrites(monkeypatch):
    """A list that grows by one for each gradient that is rewritten."""
    calls, plain = [], embeddings._with_rows_added
    monkeypatch.setattr(embeddings, "_with_rows_added", lambda *x: calls.append(1) or plain(*x))
    with torch._inductor.config.patch(force_disable_caches=True):
        yield calls


def alone(table, ids):
    return F.embedding(ids, table, padding_idx=3)


def tied(table, ids):
    return torch.cat((F.embedding(ids, table).flatten(), (table * 2).flatten()))


def twice(table, ids):
    return F.embedding(ids, table) + 2 * F.embedding(ids.flip(1) + 1, table)


def indexed(table, ids):
    return torch.cat((table[ids - 2].flatten(), table.flatten()))


def check(f, device, dtype, *shapes, **settings):
    """Each token comes often enough that a sum in 16 bits would lose its later terms."""
    compiled = torch.compile(f, backend="fusedk", **settings)
    for shape in shapes:
        ids = torch.randint(6, shape, device=device)
        table = torch.randn(ROWS, WIDTH, device=device, dtype=dtype, requires_grad=True)
        result = compiled(table, ids)
        incoming = torch.randint(64, 128, result.shape, device=device).to(dtype)
        [found] = torch.autograd.grad(result, table, incoming)
        wide = table.detach().double().requires_grad_()
        [exact] = torch.autograd.grad(f(wide, ids), wide, incoming.double())
        roundings = 1 if f is alone else 2
        tolerance = roundings * torch.finfo(dtype).eps / 2
        torch.testing.assert_close(found.double(), exact, rtol=tolerance, atol=0)


@pytest.mark.parametrize(
    ("f", "dtype", "count"),
    [
        (alone, torch.bfloat16, 1),
        (tied, torch.bfloat16, 1),
        (tied, torch.float32, 1),
        (twice, torch.float16, 2),
        (indexed, torch.float32, 1),
        (alone, torch.float32, 0),
    ],
)
def test_values(device, rewrites, f, dtype, count):
    check(f, device, dtype, (2, 30), (2, 30))
    assert len(rewrites) == count


def test_any_number_of_tokens(device, rewrites):
    check(tied, device, torch.bfloat16, (2, 20), (3, 200))
    check(tied, device, torch.bfloat16, (2, 20), (3, 200), (5, 7), dynamic=True)
    assert rewrites


def test_a_small_table_stays_dense(device, rewrites):
    check(alone, device, torch.bfloat16, (2, ROWS))
    assert not rewrites
