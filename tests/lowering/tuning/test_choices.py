"""Searching, predicting and storing, for a made-up family whose times follow a formula."""

import gzip
import json
import math
import random
import stat
import statistics
import sys
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np
import pytest
import torch

from fusedk import ops, templates
from fusedk.lowering.architectures.sm80 import SM80
from fusedk.lowering.configs import predictor, results, trees
from fusedk.lowering.configs.choice import Choice, Family, powers_of_two
from fusedk.lowering.configs.results import Result
from fusedk.lowering.runtime import cuda
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.tuning import fitting, search
from support.planning import meta, planner_of
from support.tables import each

DEVICE = Device(SM80, 100, name="A test's GPU")
pytestmark = [pytest.mark.usefixtures("folder"), pytest.mark.filterwarnings("error::UserWarning")]


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int = 1
    depth: int = 1
    fetch: str = "strided"


def rules(tile):
    yield tile.rows * tile.columns <= 2**12, "it is too large"


def choice(size, device=DEVICE, **space):
    space = space or {"rows": powers_of_two(1, 1024), "fetch": ("strided", "contiguous")}
    return Choice("gemm", {}, {"size": size}, device, Tile(4), space, rules)


def cost(size, tile):
    return 1 + abs(math.log2(16 * tile.rows / size)) + (tile.fetch != "strided")


def store(size, key=None):
    tiles = sorted(map(Tile, powers_of_two(1, 1024)), key=lambda tile: cost(size, tile))
    result = Result(key or choice(size).key, [(vars(tile), cost(size, tile)) for tile in tiles])
    results.results_for(DEVICE, "gemm").store(result)
    results._loaded.cache_clear()


def learn(problem=None, only_if_outgrown=False):
    """What a search does when it ends. A new process follows."""
    fitting.refit([problem or choice(64)], only_if_outgrown)
    results._loaded.cache_clear()


def store_many(count=24):
    for size in range(64, 64 + 10 * count, 10):
        store(size)


def explored(problem, time_of, probes=False):
    times = {}
    for generation in search.generations(problem, times, probes):
        assert times.keys().isdisjoint(generation) and not any(map(problem.reason, generation))
        times |= {tile: time_of(tile) for tile in generation}
    return times


def test_a_small_space_is_searched_exhaustively():
    sides = powers_of_two(1, 256)
    times = explored(choice(64, rows=sides, columns=sides), lambda _: 1)
    assert times.keys() == {Tile(a, b) for a in sides for b in sides if a * b <= 2**12}


def test_a_large_space_evolves_along_the_edge_of_validity():
    def time_of(tile):
        return 2**12 / (tile.rows * tile.columns) + abs(
            math.log2(tile.columns * tile.depth / 2**25)
        )

    sides = powers_of_two(1, 2**18)
    times = explored(choice(64, rows=sides, columns=sides, depth=sides), time_of)
    assert min(times.values()) == 1 and len(times) < 400


@pytest.mark.parametrize(("gain", "tried"), [(0.02, 4), (0.04, 22)])
def test_a_probe_ends_a_search_unless_a_neighbour_gains_three_percent(gain, tried):
    assert len(explored(choice(64), lambda x: 1 - gain * (x.rows == 8), probes=True)) == tried


def test_the_order_of_choices(monkeypatch):
    store(1024)
    assert choice(1024).decision == (Tile(64), "measured")
    assert choice(1000).decision == (Tile(4), "heuristic")
    dice = random.Random(0)
    for size in (round(16 * 1024 ** dice.random()) for _ in range(60)):
        store(size)
    assert choice(1000).decision == (Tile(4), "heuristic")
    learn(choice(1024))
    monkeypatch.setitem(sys.modules, "sklearn", None)
    assert choice(1000).decision == (Tile(64), "predicted")
    assert choice(1024).decision == (Tile(64), "measured")
    assert choice(10**6).decision == (Tile(4), "heuristic")
    forced = replace(DEVICE, forced=(("gemm", (("fetch", "contiguous"),)),))
    assert choice(1024, forced).decision == (Tile(64, fetch="contiguous"), "forced")
    assert choice(1024, replace(DEVICE, multiprocessors=99)).decision == (Tile(4), "heuristic")

    unseen = [2**n + 1 for n in range(5, 14)]
    assert statistics.geometric_mean(cost(n, choice(n).config) for n in unseen) < 1.1


def test_related_kinds_teach_one_another():
    def of(layout, size, related):
        return replace(choice(size), kind={"layout": layout}, related=related)

    related = ({"layout": "a"}, {"layout": "b"})
    throughout = list(range(150, 420))  # Enough for any seed of the fit.
    for layout, sizes in (("a", throughout), ("b", throughout[:12] + throughout[-12:])):
        for size in sizes:
            store(size, of(layout, size, related).key)
    learn(of("b", 150, related))
    learn(of("b", 150, ({},)))
    assert of("b", 256, related).decision == (Tile(16), "predicted")
    assert of("b", 256, ({},)).config != Tile(16)


def test_a_stored_winner_that_is_no_longer_valid_gives_way():
    timings = [{"rows": 7}, {"rows": "8"}, {"warps": 2}, {"rows": 8}]
    result = Result(choice(64).key, [(vars(Tile(1)) | changed, 1) for changed in timings])
    results.results_for(DEVICE, "gemm").store(result)
    assert choice(64).decision == (Tile(8), "measured")


VERSION_1 = """{"format": "fusedk tuning results", "version": 1,
"device": "A test's GPU, 100 multiprocessors", "results": [
{"family":"gemm","kind":"","sizes":{"size":64},"parameters":["rows","columns","depth","fetch"],
"timings":[[32,1,1,"contiguous",1.5],[4,1,1,"strided",2]]}]}
"""


def write(root, contents):
    folder = root / "a-test-s-gpu-100-multiprocessors" / "gemm"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "mine.json").write_bytes(contents)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_opens(folder, encoding):
    write(folder, VERSION_1.replace("\n", "\r\n").encode(encoding))
    assert choice(64).decision == (Tile(32, fetch="contiguous"), "measured")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "Expecting value"),
        (VERSION_1[:-30], "char"),
        ("[" * 100_000, "recursion"),
        (json.dumps({"results": []}), "fusedk did not write it"),
        (VERSION_1.replace('"version": 1', '"version": 2'), "its version is 2"),
        (VERSION_1.replace("A test's", "Another"), "its device is 'Another"),
        (VERSION_1.replace("1.5", "NaN"), "damaged"),
        (VERSION_1.replace("32,", ""), "damaged"),
        (VERSION_1.replace("64", "[64]"), "damaged"),
        (VERSION_1.replace("32,", '"32",'), "damaged"),
        (VERSION_1.replace("32,", "-32,"), "damaged"),
        (VERSION_1.replace("32,", "32.5,"), "damaged"),
        (VERSION_1.replace("32,", "null,"), "damaged"),
        (VERSION_1.replace("1.5", "5e-324"), "damaged"),
        (VERSION_1.replace("1.5", "1e308"), "damaged"),
        (VERSION_1.replace("1.5", '"1.5"'), "damaged"),
        (VERSION_1.replace('"columns"', '"rows"'), "damaged"),
    ],
    ids=range(17),
)
def test_a_bad_file_is_ignored_with_one_warning(folder, text, reason):
    store(1024)
    write(folder, text.encode())
    with pytest.warns(match=f"ignores the tuning results in .*mine.json.*{reason}") as warned:
        assert [choice(size).decision[1] for size in (64, 1024)] == ["heuristic", "measured"]
    assert len(warned) == 1


def assert_one_warning_and_no_prediction(reason):
    fitting._warn_once.cache_clear()
    with pytest.warns(match=f"cannot fit its predictor.*{reason}") as warned:
        learn()
        learn()
        assert [choice(size).decision for size in (101, 201)] == 2 * [(Tile(4), "heuristic")]
    assert len(warned) == 1


@pytest.mark.parametrize("changed", [{"rows": "many"}, {"fetch": "unknown"}])
def test_results_that_teach_nothing_cost_one_warning(changed):
    for size in range(64, 304, 10):
        result = Result(choice(size).key, [(vars(Tile(8)) | changed, 9.5)])
        results.results_for(DEVICE, "gemm").store(result)
    results._loaded.cache_clear()
    assert_one_warning_and_no_prediction("no stored result of gemm has valid parameters")


@pytest.mark.parametrize("error", ["ImportError", "ValueError"])
def test_a_broken_scikit_learn_costs_one_warning(monkeypatch, tmp_path, error):
    store_many()
    (tmp_path / "sklearn.py").write_text(f"raise {error}('built for another NumPy')")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("sklearn", "sklearn.ensemble"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    assert_one_warning_and_no_prediction("built for another NumPy")
    assert choice(64).decision[1] == "measured"


def test_without_scikit_learn_nothing_is_fitted(folder, monkeypatch):
    store_many()
    monkeypatch.setitem(sys.modules, "sklearn", None)
    learn()
    assert not list(folder.rglob("*.trees"))


def test_a_predictor_is_private_and_is_not_taken_for_results(folder):
    store_many()
    before = set(folder.rglob("*"))
    learn()
    (path,) = set(folder.rglob("*")) - before
    assert path.suffix == ".trees" and stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_quick_search_refits_only_what_is_outgrown():
    for count, is_quick, learnt in (
        (24, True, 24),
        (30, True, 24),
        (31, True, 31),
        (32, False, 32),
    ):
        store_many(count)
        learn(only_if_outgrown=is_quick)
        assert predictor.stored_model(choice(64)).trees.problems == learnt


def test_what_the_shipped_results_taught_is_switched_off_with_them(monkeypatch):
    store_many()
    learn()
    assert choice(101).decision[1] == "predicted"
    monkeypatch.setenv("FUSEDK_SHIPPED_TUNING", "0")
    assert choice(101).decision[1] == "heuristic"
    learn()
    assert choice(101).decision[1] == "predicted"


# One tree, which is fond of up to 2 rows.
STUMP = trees.Trees(
    *(24, {"size": [64, 294]}, 5, 0.5),
    *map(np.array, ([[math.log1p(2), 0.5, 0]], [[1, trees.LEAF, trees.LEAF]], [[2, 0, 0]])),
)


def stump(**changes):
    return replace(STUMP, **changes).as_bytes()


def reworded(old, new):
    return gzip.compress(gzip.decompress(stump()).replace(old, new))


def test_a_feature_that_equals_a_threshold_goes_left():
    samples = [[0, math.log1p(rows), 0, 0, 0] for rows in (1, 2, 3)]
    assert STUMP.predict(samples) == [1, 1, 0.5] and STUMP.predict([]) == []


@each(
    empty=(b"", "Expecting value"),
    not_packed=(b"{}", "Not a gzipped file"),
    cut_short=(stump()[:-9], "damaged"),
    garbled=(stump()[:10] + 40 * b"\xff", "damaged"),
    wrong_checksum=(stump()[:-8] + bytes(8), "CRC"),
    large=(bytes(2**22 + 1), "has over"),
    large_unpacked=(gzip.compress(bytes(2**23)), "unpacks to over"),
    nested=(gzip.compress(b"[" * 100_000), "recursion"),
    foreign=(gzip.compress(b"[]"), "fusedk did not write it"),
    newer=(reworded(b'"version": 1', b'"version": 2'), "its version is 2"),
    wrong_shape=(reworded(b"[1, 3]", b"[2, 3]"), "damaged"),
    loop=(stump(right=np.array([[0, 0, 0]])), "damaged"),
    child_outside=(stump(right=np.array([[3, 0, 0]])), "damaged"),
    unknown_feature=(stump(tested=np.array([[5, -1, -1]])), "damaged"),
    no_number=(stump(numbers=np.array([[1, math.nan, 0]])), "damaged"),
    no_baseline=(stump(baseline=math.inf), "damaged"),
    no_range=(stump(ranges={"size": [64, "294"]}), "damaged"),
    other_sizes=(stump(ranges={"width": [64, 294]}), "other features"),
    other_features=(stump(features=6), "other features"),
)
def test_a_bad_predictor_gives_way_to_the_shipped_with_one_warning(folder, monkeypatch, row):
    contents, reason = row
    monkeypatch.setattr(results, "shipped_folder", lambda: folder / "shipped")
    store_many()
    shipped, own = predictor.files(choice(64), choice(64).results)
    shipped.parent.mkdir(parents=True)
    shipped.write_bytes(stump())
    own.write_bytes(contents)
    with pytest.warns(match=f"ignores the predictor in .*with-shipped.trees.*{reason}") as warned:
        decisions = [choice(size).decision for size in (101, 201)]
    assert len(warned) == 1
    assert all(tile.rows <= 2 and origin == "predicted" for tile, origin in decisions)


def test_shipped_results_yield_to_the_users_and_can_be_switched_off(folder, monkeypatch):
    write(folder / "shipped", VERSION_1.encode())
    monkeypatch.setattr(results, "shipped_folder", lambda: folder / "shipped")
    assert choice(64).config.rows == 32
    monkeypatch.setenv("FUSEDK_SHIPPED_TUNING", "0")
    assert choice(64).decision[1] == "heuristic"
    monkeypatch.delenv("FUSEDK_SHIPPED_TUNING")
    store(64)
    assert choice(64).decision == (Tile(4), "measured")


def test_the_shipped_results_choose_for_an_h100():
    h100 = cuda.describe((9, 0), 132, "NVIDIA H100 80GB HBM3")
    folders = list(results.shipped_folder().glob("*/*"))
    families = [x for x in get_args(Family) if results.results_for(h100, x).all()]
    assert len(families) == len(folders)
    for sides, origin in (((4096, 4096), "measured"), ((1000, 300), "predicted")):
        a = torch.empty(sides, device="meta")
        _, (launch, *_) = templates.product().plan([a, a.T], None, h100)
        assert launch.choice.decision[1] == origin


def planned(template, *shapes):
    tensors = [meta(*shape, dtype=torch.float32) for shape in shapes]
    return lambda device: template.plan(tensors, None, device)[1]


@each(
    gemm=planner_of(ops.linear, meta(1000, 304), meta(1000, 304)),
    product=planned(templates.product(), (1000, 300), (300, 1000)),
    columns=planned(templates.reduce(torch.mul, dim=0), (1000, 300), (1000, 1)),
    rows=planned(templates.reduce(torch.mul, dim=1), (1000, 300), (1, 300)),
)
def test_the_shipped_predictors_are_up_to_date(monkeypatch, row):
    """If results or features have changed, run `python benchmarks/tuning.py fit`."""
    monkeypatch.setitem(sys.modules, "sklearn", None)
    problem = row(cuda.describe((9, 0), 132, "NVIDIA H100 80GB HBM3"))[0].choice
    assert problem.decision[1] == "predicted"
    shipped = predictor.stored_model(problem).trees
    lessons = fitting.lessons(problem, problem.results)
    features, speeds = zip(*fitting.samples(problem, lessons[::8]), strict=True)
    error = np.abs(np.subtract(shipped.predict(features), speeds)).mean()
    assert shipped.problems == len(lessons) and error < 0.03
