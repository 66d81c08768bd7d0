"""What the templates say without a device, and what they refuse."""

from dataclasses import replace
from itertools import product

import pytest
import torch

from fusedk import templates
from fusedk.templates import Config1D, Config2D, ProductConfig

MAP, DOT = templates.elementwise(torch.mul), templates.reduce(torch.mul)
ROWS, PRODUCT = templates.reduce(torch.mul, dim=1), templates.product()
TILING = ProductConfig(4, 16, 8, 8, 4, 32, 4, loaders_x=8, loaders_y=16, depth=3)


def meta(*shape):
    return torch.empty(shape, device="meta")


def test_descriptions():
    x = meta(300, 200)
    assert MAP.describe(x, x).sizes == {"n": 60000}
    assert MAP.describe(x, meta(200, 300).T).template == "elementwise 2-D"
    assert DOT.describe(x, x, config=Config1D(4, 128, 5)).shared_bytes == 4 * 128
    assert ROWS.describe(x.T, 2).template == "reduce columns"
    rows = ROWS.describe(x, x, config=Config2D(4, 16, 8, 2, 10))
    assert (rows.template, rows.sizes) == ("reduce rows", {"kept": 300, "reduced": 200})
    assert (rows.shared_bytes, rows.workspace_bytes) == (4 * 17 * 8, 4 * 2 * 300)
    tiled = PRODUCT.describe(x, meta(200, 70), config=TILING)
    assert tiled.valid and tiled.sizes == {"m": 300, "n": 70, "k": 200}
    assert (tiled.threads, tiled.groups) == ((16, 8), (3, 3, 3))
    assert (tiled.shared_bytes, tiled.registers) == (4 * 32 * (128 + 32), 32 + 4 * 12)
    assert tiled.workspace_bytes == 4 * 3 * 300 * 70


@pytest.mark.parametrize("platform", ["cuda", "hip", "mps"])
def test_defaults_are_valid_and_spaces_name_every_parameter(platform):
    for m, n in product((1, 7, 4096, 2**18), (1, 100, 4096)):
        x, y = meta(m, n), meta(n, m).T
        calls = [(MAP, x, x), (MAP, x, y), (DOT, x, y), (ROWS, x, x), (ROWS, y, y)]
        calls += [(PRODUCT, a, b.T) for a, b in product((x, y), repeat=2)]
        for kernel, *arguments in calls:
            found = kernel.describe(*arguments, platform=platform)
            assert found.reason is None and found.space.keys() == vars(found.config).keys()


def test_validity_depends_on_the_platform():
    x, config = meta(64, 64), replace(TILING, tile_k=64)
    assert PRODUCT.describe(x, x, config=config).valid
    assert "has 32768" in PRODUCT.describe(x, x, config=config, platform="mps").reason


@pytest.mark.parametrize(
    ("kernel", "config", "reason"),
    [
        (MAP, Config1D(8, 64, 1), "vector is 8"),
        (MAP, Config1D(1, 2048, 1), "2048 threads, over 1024"),
        (MAP, Config1D(1, 48, 1), "not a multiple of 32"),
        (MAP, Config2D(2, 8, 8, 1, 1), "needs 1"),
        (DOT, Config1D(1, 64, 1, "staged"), "only the product is staged"),
        (ROWS, Config2D(1, 8, 8, 2**12, 2**12), "the groups have"),
        (PRODUCT, replace(TILING, fetch_b="strided"), "must be staged"),
        (PRODUCT, replace(TILING, outputs_n=6), "vector must divide"),
        (PRODUCT, replace(TILING, outputs_m=32), "512 by 32"),
        (PRODUCT, replace(TILING, unroll_k=32), "less than tile_k"),
        (PRODUCT, replace(TILING, loaders_y=8), "must equal"),
        (PRODUCT, replace(TILING, tile_k=16), "contiguous side of a's tile"),
        (PRODUCT, replace(TILING, loaders_x=2, loaders_y=64), "strided side of b's tile"),
        (PRODUCT, replace(TILING, tile_k=128), "81920 bytes of shared memory"),
    ],
)
def test_an_invalid_configuration_is_described_and_raises_if_forced(kernel, config, reason):
    x = torch.ones(8, 8)
    assert reason in kernel.describe(x, x, config=config).reason
    with pytest.raises(ValueError, match=reason):
        kernel(x, x, config=config)


X = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.cumsum(0), "calls cumsum"),
        (lambda x: x.add_(1), "calls add_"),
        (lambda x: x.int().float(), "is int32"),
        (lambda x: x > 0, "result is bool"),
        (lambda x: x * X[0, 0], "holds a tensor"),
        (lambda x: x if x.sum() > 0 else -x, "cannot be traced"),
        (lambda x: (x, x), "one tensor"),
    ],
)
def test_functions_that_are_refused(function, message):
    with pytest.raises(ValueError, match=message):
        templates.elementwise(function)(X)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MAP(X, X.double()), "argument 1 is float64"),
        (lambda: MAP(X, "2"), "not str"),
        (lambda: MAP(1, 2), "at least one tensor"),
        (lambda: MAP(X, X.T), "broadcast"),
        (lambda: MAP(X, meta(3)), "on cpu and on meta"),
        (lambda: DOT(X, X, config=TILING), "expected a Config1D"),
        (lambda: ROWS(X[0], 1), "not distinct axes among 1"),
        (lambda: PRODUCT(X, X), r"b has shape \[2, 3\], expected \[3, n\]"),
        (lambda: PRODUCT(X), "must be its factors"),
        (lambda: templates.reduce(torch.abs, "max")(X[:0]), "an empty axis has no max"),
        (lambda: templates.reduce(torch.abs, "mean"), "op is 'mean'"),
        (lambda: Config1D(1, 0, 1), "threads is 0"),
    ],
)
def test_calls_that_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_cpu_computes_in_float32_too():
    x = torch.randn(4, 5, dtype=torch.bfloat16)
    assert torch.equal(ROWS(x, x), x.float().square().sum(1).bfloat16())
