"""Kernels store straight into the slices of a `cat`, and autocast's casts cut no list."""

import pytest
import torch
import torch.nn.functional as F

from fusedk.lowering.runtime.platform import runtime_for
from support.formulas import rmsnorm
from support.tensors import BF16, F32

WIDTH, HEADS = 64, 2


def rows(batch, tokens, dtype=BF16):
    return torch.randn(batch, tokens, WIDTH).to(dtype)


def weights(count, dtype=BF16):
    return (torch.randn(count, WIDTH, WIDTH) / WIDTH**0.5).to(dtype).unbind()


def heads_of(x):
    return x.view(*x.shape[:2], HEADS, -1)


def attend(*operands):
    heads = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in operands))
    return heads.transpose(1, 2).flatten(2)


def turned(x, cos, sin):
    even, odd = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    partners = torch.stack([-odd, even], -1).flatten(3)
    return (x.float() * cos[None, :, None] + partners.float() * sin[None, :, None]).to(x.dtype)


@pytest.mark.parametrize("proven", [True, False], ids=["trusted", "checked"])
@pytest.mark.parametrize("batch", [1, 2])
def test_joint_attention_copies_nothing(lists, monkeypatch, batch, proven):
    def block(text, image, cos, sin, scale, *layers):
        def joint(first, second, normalised):
            parts = (heads_of(F.linear(x, w)) for x, w in ((text, first), (image, second)))
            return torch.cat([rmsnorm(x, scale) if normalised else x for x in parts], 1)

        query, key = (turned(joint(*layers[i : i + 2], True), cos, sin) for i in (0, 2))
        return attend(query, key, joint(*layers[4:], False))

    monkeypatch.setattr(runtime_for(torch.empty(0).device), "proven", proven)
    angles = torch.randn(134, WIDTH // HEADS // 2).repeat_interleave(2, 1)
    given = rows(batch, 64), rows(batch, 70), angles.cos(), angles.sin(), rows(1, 1)[0, 0, :32]
    (ran,) = lists(block, *given, *weights(6))
    assert ran.count("gemm") == 2 and set(ran) <= {
        "gemm",
        "rotary",
        "summarise_mask",
        "flash_attention",
    }


@pytest.mark.parametrize("copies", [False, True])
def test_sequences_are_joined_by_head_and_parted_again_in_place(lists, copies):
    def block(text, image, gate, bias, *layers):
        def joint(first, second):
            pairs = (text, first), (image, second)
            return torch.cat([heads_of(F.linear(*pair)).transpose(1, 2) for pair in pairs], 2)

        heads = F.scaled_dot_product_attention(*(joint(*layers[i : i + 2]) for i in (0, 2, 4)))
        parts = heads.transpose(1, 2).flatten(2).split([text.shape[1], image.shape[1]], 1)
        of_text, of_image = (x.contiguous() if copies else x for x in parts)
        image = image + gate * F.linear(of_image, layers[7], bias)
        return text + F.linear(of_text, layers[6]), image

    given = rows(3, 66), rows(3, 150), rows(3, 1), rows(1, 1)[0, 0], *weights(8)
    (ran,) = lists(block, *given)
    assert ran == ["gemm", "gemm", "summarise_mask", "flash_attention", "gemm", "gemm"]


def test_a_slice_of_short_sequences_is_copied(lists):
    def model(x, first, second):
        return F.linear(F.linear(x, first)[:, 1:], second)

    (ran,) = lists(model, rows(9, 20), *weights(2), kernels="own")
    assert ran == ["gemm", "copy_rows", "gemm"]


@pytest.mark.parametrize(
    ("tokens", "kernels"),
    [
        (1, ["few_rows", "decode_attention", "few_rows", "few_rows"]),
        (40, ["gemm", "summarise_mask", "flash_attention", "gemm", "gemm"]),
    ],
)
def test_attention_and_an_mlp_side_by_side(lists, tokens, kernels):
    def block(x, first, second, last):
        heads = heads_of(F.linear(x, first))
        both = torch.cat([attend(heads, heads, heads), F.mish(F.linear(x.flip(0), second))], 2)
        return F.linear(both, last)

    first, second, *last = weights(4)
    assert lists(block, rows(2, tokens), first, second, torch.cat(last, 1)) == [kernels]


def prefixed(x, weight):
    return torch.cat([x[:, :1], F.linear(x, weight)], 1)


def shared(x, weight):
    y = F.linear(x, weight)
    return torch.cat([F.linear(y, weight), y], 2), y


def read_in_parts(x, weight):
    both = torch.cat([F.linear(x, weight), F.linear(x.flip(1), weight)])
    return F.linear(both, weight), both[2:] * 2


def split_and_joined(x, weight):
    return F.linear(torch.cat(F.linear(x, weight).split([3, x.shape[1] - 3], 1), 1), weight)


@pytest.mark.parametrize(
    ("model", "tokens", "kernels"),
    [
        (prefixed, 70, ["gemm", "copy_rows"]),
        (prefixed, 20, ["gemm", "copy_rows", "copy_rows"]),  # Short sequences would waste tiles.
        (shared, 20, ["gemm", "gemm", "copy_rows"]),
        (read_in_parts, 20, ["gemm", "gemm", "gemm"]),
        (split_and_joined, 20, ["gemm", "gemm"]),
    ],
)
def test_only_what_cannot_be_stored_in_place_is_copied(lists, model, tokens, kernels):
    assert lists(model, rows(2, tokens), *weights(1), remainder="inductor") == [kernels]


@pytest.mark.parametrize(
    "model",
    [
        lambda x, w: torch.cat([F.linear(x, w), x.sin(), x.cos()], 2),  # Most is Inductor's.
        lambda x, w: torch.cat([F.linear(x, w), x], 2).cumsum(1),
        lambda x, w: torch.cat([F.linear(x, w), x.float()], 2),
        lambda x, w: torch.cat([F.linear(x, w), x], 2).mul_(2)[:, 1:].add_(1),
        lambda x, w: torch.cat(F.linear(x, w).chunk(2, 1)[::-1], 1),
    ],
)
def test_other_cats_stay_with_inductor(lists, launches, model):
    assert lists(model, rows(2, 20), *weights(1)) == [["gemm"]]
    assert not launches[0].steps[-1].stores_slice


@pytest.mark.parametrize(("tokens", "kernel"), [(4, "few_rows"), (20, "gemm")])
def test_float32_weights_under_autocast_do_not_cut_the_list(lists, tokens, kernel):
    def model(x, bias, *layers):
        with torch.autocast(x.device.type, BF16):
            for first, second in zip(layers[::2], layers[1::2], strict=True):
                x = F.layer_norm(x + F.linear(x, first, bias) * F.linear(x, second), [WIDTH])
        return x

    given = rows(2, tokens, F32), torch.randn(WIDTH), *weights(4, F32)
    (ran,) = lists(model, *given, remainder="inductor")
    assert ran.count("cast_tensors") == 1 and set(ran) == {"cast_tensors", kernel, "norm_rows"}


def test_a_packed_projection_is_rotated_in_its_gemm(lists):
    def model(x, weight, bias, cos, sin):
        query, key, value = F.linear(x, weight, bias).view(2, 70, 3, HEADS, -1).unbind(2)
        return attend(turned(query, cos, sin), turned(key, cos, sin), value)

    angles = torch.randn(70, WIDTH // HEADS // 2).repeat_interleave(2, 1)
    given = rows(2, 70), torch.cat(weights(3)), rows(1, 3).flatten(), angles.cos(), angles.sin()
    assert lists(model, *given) == [["gemm", "summarise_mask", "flash_attention"]]
