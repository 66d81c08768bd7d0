import pytest
import torch

from fusedk import ops
from fusedk.lowering.kernels.rotary import launch
from support.accuracy import FLOATS, assert_accurate, check, misaligned
from support.formulas import rotary

pytestmark = pytest.mark.usefixtures("own")


def tables(*shape, dtype=torch.float32):
    return torch.randn(2, *shape, dtype=dtype).unbind()


@pytest.mark.parametrize("entries", [32, 64])
@pytest.mark.parametrize("pairing", ["halves", "adjacent", "adjacent_to_halves"])
def test_pairings(launches, pairing, entries):
    x = torch.randn(2, 5, 3, 64, dtype=torch.bfloat16).transpose(1, 2)
    check(ops.rotary, launches, ["rotary"], x, *tables(2, 1, 5, entries), pairing)


@pytest.mark.parametrize("dtype", FLOATS)
def test_part_of_each_head(launches, dtype):
    x = torch.randn(3, 7, 80, dtype=dtype)
    check(ops.rotary, launches, ["rotary"], x, *tables(7, 20, dtype=dtype), width=20)


@pytest.mark.parametrize("arrange", [misaligned, lambda x: x.mT.contiguous().mT])
def test_layouts(launches, arrange):
    check(ops.rotary, launches, ["rotary"], arrange(torch.randn(3, 7, 16)), *tables(7, 8))


@pytest.fixture
def many_rows(monkeypatch):
    """Threads take several rows each, as they do in a large tensor."""
    monkeypatch.setattr(launch, "_THREADS_TO_FILL", 0)


def test_queries_and_keys_by_position_in_place(launches, many_rows):
    qkv = torch.randn(5, 2, 14, 48, dtype=torch.float16)
    query, key, value = qkv.split([8, 4, 2], 2)
    indices = {"positions": torch.randint(-2, 9, (5, 2)), "offsets": torch.randint(3, (5, 1))}
    cos, sin, before = torch.randn(7, 16), torch.randn(7, 16, dtype=torch.bfloat16), value.clone()
    options = {"pairing": "adjacent", "width": 32, "last": True, **indices}
    check(ops.rotary_in_place, launches, ["rotary"], query, key, cos, sin, **options)
    assert launches[0].constants["REPEATS"] == 4 and torch.equal(value, before)


def test_packed_sequences_by_angles(launches, many_rows):
    x, angles = torch.randn(19, 2, 28), 1e4 * torch.randn(6, 16)
    boundaries = torch.tensor([1, 4, 4, 12, 17], dtype=torch.int32)
    options = {"angles": angles, "boundaries": boundaries, "width": 16, "last": True}
    check(ops.rotary, launches, ["rotary"], x, **options)


def test_angles_of_every_size(launches):
    """A pair (1, 0) turns into its cosine and sine."""
    angles = torch.logspace(-3, 9, 1024).view(-1, 4) * torch.tensor([1, -1, 1, -1])
    x = torch.tensor(4 * [1.0] + 4 * [0.0]).repeat(len(angles), 1)
    wanted = torch.cat((angles.double().cos(), angles.double().sin()), 1)
    torch.testing.assert_close(ops.rotary(x, angles=angles).double(), wanted, atol=5e-7, rtol=0)
    assert [launch.entry for launch in launches] == ["rotary"]


@pytest.mark.parametrize(("dtype", "count"), [(torch.float32, 1), (torch.float16, 4)])
def test_images_are_one_launch_if_their_tables_have_one_dtype(launches, many_rows, dtype, count):
    heads = torch.randn(2, 15, 4, 32, dtype=torch.bfloat16).chunk(2, 2)
    across = dict(zip(("column_cos", "column_sin"), tables(5, 16, dtype=dtype), strict=True))
    check(ops.rotary_pair, launches, ["rotary"] * count, *heads, *tables(3, 16), **across)


def test_the_gradient_runs_on_the_kernel(launches):
    x, seed = torch.randn(2, 4, 2, 16).unbind()
    args = x.requires_grad_(), *tables(5, 16), "adjacent_to_halves"
    ours, wanted = (
        torch.autograd.grad(turn(*args, positions=torch.tensor([4, 5, 0, -1])), x, seed)[0]
        for turn in (ops.rotary, ops.rotary.reference)
    )
    assert [launch.constants["BACKWARD"] for launch in launches] == [False, True]
    assert_accurate(ours, wanted.double())


@pytest.mark.parametrize(("position", "rule"), [(5, "wrap"), (-6, "wrap"), (-1, "error")])
def test_a_position_that_eager_refuses_is_an_error(launches, survives_failure, position, rule):
    with pytest.raises(RuntimeError, match="a position is outside the rotary table"):
        positions = torch.tensor([0, position])
        ops.rotary(torch.ones(2, 8), *tables(5, 8), positions=positions, out_of_range=rule)


@pytest.mark.parametrize("learned", [False, True])
def test_a_compiled_gradient_is_the_kernels_unless_the_tables_are_learned(launches, learned):
    x, cos, sin = torch.randn(3, 5, 16).unbind()
    leaves = [x.requires_grad_(), *([cos.requires_grad_()] if learned else [])]
    compiled = torch.compile(rotary, backend="fusedk", options={"remainder": "aten"})
    ours, wanted = (
        torch.autograd.grad(f(x, cos, sin).square().sum(), leaves) for f in (compiled, rotary)
    )
    torch.testing.assert_close(ours, wanted)
    assert [launch.constants["BACKWARD"] for launch in launches] == [False, True][: 2 - learned]
