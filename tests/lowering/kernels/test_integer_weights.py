from dataclasses import replace
from functools import partial

import pytest
import torch

from fusedk import ops
from fusedk.lowering import ops as lowered
from fusedk.lowering.kernels.gemm.tiles import Tiling
from support.accuracy import assert_accurate, check
from support.integer_weights import (
    INTEGERS,
    OTHER_FORMATS,
    check_integers,
    int8_experts,
    tiled_weight,
)
from support.tables import each
from support.tensors import BF16, F16, F32


@each(**INTEGERS)
def test_each_format(launches, row):
    check_integers(launches, 3, BF16, *row)


@each(**INTEGERS)
def test_the_skinny_gemm_expands_each_format(launches, hopper, row):
    check_integers(launches, 20, BF16, *row)


@pytest.mark.parametrize(("tokens", "dtype"), [(1, F32), (16, F16)])
def test_other_rows(launches, tokens, dtype):
    check_integers(launches, tokens, dtype, *INTEGERS["nibbles_by_32"])


def test_experts_are_read_in_place(launches, own):
    check(ops.experts, launches, ["few_rows", "few_rows", "gather_rows"], **int8_experts(1, BF16))


def test_many_tokens_read_their_experts_as_stored(launches, own, hopper):
    kernels = ["sort_tokens", "gemm", "gemm", "gather_rows"]
    check(ops.experts, launches, kernels, **int8_experts(20, F16))


def check_format(launches, kernels, make, tokens, dtype=BF16):
    given, exact = make()
    x = torch.randn(tokens, exact.shape[1], dtype=dtype)
    got = lowered.scaled_linear(x, None, **given)
    assert [launch.entry for launch in launches] == kernels
    assert_accurate(got, x.double() @ exact.T)
    torch.testing.assert_close(
        lowered.expand_weight.reference(F32, **given), exact.float(), rtol=0, atol=1e-6
    )


@each(**OTHER_FORMATS)
@pytest.mark.parametrize("tokens", [1, 11])
def test_tiles_and_codebooks(launches, row, tokens):
    check_format(launches, ["few_rows"], row, tokens)


@each(**OTHER_FORMATS)
def test_the_skinny_gemm_expands_tiles_and_codebooks(launches, hopper, row):
    check_format(launches, ["gemm"], row, 20)


@pytest.mark.parametrize("name", ["tiles_by_128", "nf4_twice_quantised"])
def test_tiles_and_codebooks_on_scalar_units(launches, name):
    check_format(launches, ["few_rows"], OTHER_FORMATS[name], 2, F32)


@pytest.mark.parametrize("tiling", [Tiling(256, 128), Tiling(128, 256, splits=3)], ids=str)
def test_many_rows_meet_tiles(launches, own, hopper, force, tiling):
    force(tiling)
    check_format(launches, ["gemm"], partial(tiled_weight, 264, 768, 64), 140)


@each(**OTHER_FORMATS)
def test_a_weight_is_written_out(launches, row):
    given, exact = row()
    assert_accurate(lowered.expand_weight(BF16, **given), exact, slack=0.25)
    assert [launch.entry for launch in launches] == ["expand_weight"]


@pytest.mark.parametrize(
    ("tokens", "dtype", "is_tiled"), [(1, BF16, True), (6, BF16, True), (3, F16, False)]
)
def test_a_block_takes_sets_of_rows(launches, runtime, monkeypatch, tokens, dtype, is_tiled):
    """The sets do not divide evenly among the blocks, and the last is not full."""
    if not runtime.device.architecture.tensor_cores:
        pytest.skip("only there does a block keep its input in registers")
    monkeypatch.setattr(runtime, "device", replace(runtime.device, multiprocessors=1))
    given, exact = tiled_weight(168, 256, 128)
    if not is_tiled:
        weight, scales = torch.randint(-128, 128, (170, 256)), torch.rand(170, 1) / 1000
        given, exact = {"weight": weight.to(torch.int8), "scales": scales}, weight * scales.double()

    def layer(x, residual):
        return lowered.scaled_linear(torch.rms_norm(x, [256], eps=1e-6), None, **given) + residual

    x, residual = (torch.randn(tokens, n, dtype=dtype) for n in exact.T.shape)
    got = torch.compile(layer, backend="fusedk", options={"remainder": "aten"})(x, residual)
    assert [x.constants["PERSISTENT"] for x in launches] == [True]
    assert_accurate(got, torch.rms_norm(x.double(), [256], eps=1e-6) @ exact.T + residual, 2)
