import math

import einops
import pytest
import torch
import torch.nn.functional as F

from support.tables import each
from support.tensors import BF16, F16, F32

WIDTH = 16


def tokens(y):
    return y.flatten(2).transpose(1, 2)


def norm(x):
    return F.layer_norm(x, [WIDTH])


def embed(x, w, b):
    return tokens(F.conv2d(x, w, b, 4))


def operands(t, shape=(2, 3, 8, 12), window=(4, 4), **kind):
    kind = {"dtype": BF16} | kind
    weight = t.randn(WIDTH, shape[-len(window) - 1], *window, scale=0.2, **kind)
    return t.randn(*shape, **kind), weight, t.randn(WIDTH, **kind)


@each(
    transposed=tokens,
    viewed=lambda y: y.view(2, WIDTH, -1).permute(0, 2, 1),
    as_grid=lambda y: y.permute(0, 2, 3, 1),
    moved=lambda y: y.movedim(1, -1),
    columns_first=lambda y: y.transpose(1, 3),
    sequence_first=lambda y: y.flatten(2).permute(2, 0, 1),
    rearranged=lambda y: einops.rearrange(y, "b c h w -> b (h w) c"),
)
def test_any_view_that_puts_the_channels_last(t, row):
    t.run(lambda x, w, b: row(F.conv2d(x, w, b, 4)), *operands(t))
    assert t.fused == {"linear": 1} and "conv2d" not in t.others


@each(
    one_axis=(lambda x, w, b: F.conv1d(x, w, None, 5).mT, (2, 3, 23), (5,), 16),
    valid=(lambda x, w, b: tokens(F.conv2d(x, w, b, 3, "valid")), (2, 3, 8, 10), (3, 3), 32),
    same=(lambda x, w, b: tokens(F.conv2d(x, w, b, 1, "same")), (2, 8, 3, 5), (1, 1), 8),
    video=(lambda x, w, b: tokens(F.conv3d(x, w, b, (1, 2, 2))), (1, 4, 3, 4, 6), (1, 2, 2), 16),
    unbatched=(lambda x, w, b: F.conv2d(x, w, b, (2, 4)).flatten(1).T, (3, 8, 12), (2, 4), 24),
    single_patches=(
        lambda x, w, b: F.conv3d(x, w, b, 2).view(-1, WIDTH),
        (5, 3, 2, 2, 2),
        (2,) * 3,
        24,
    ),
    no_images=(embed, (0, 3, 8, 8), (4, 4), 48),
)
def test_convolutions_that_tile_their_input(t, row):
    fn, shape, window, depth = row
    t.run(fn, *operands(t, shape, window, dtype=F16))
    assert t.fused == {"linear": 1}
    assert t.arguments[0]["weight"].shape == (WIDTH, depth)


@pytest.mark.parametrize("converted", [(0,), (1,), (0, 1)], ids=["input", "weight", "both"])
def test_channels_last(t, converted):
    given = list(operands(t))
    for index in converted:
        given[index] = given[index].contiguous(memory_format=torch.channels_last)
    t.run(embed, *given)
    assert t.fused == {"linear": 1}


def test_autocast(t):
    def mixed(x, w, b):
        with torch.autocast(t.device, BF16):
            return embed(x, w, b)

    x, w, b = operands(t, dtype=F32)
    exact = embed(*(each.to(BF16).float() for each in (x, w, b)))
    got = t.call(mixed, x, w, b)
    assert t.fused == {"linear": 1}
    assert (got.dtype, got.stride()) == (BF16, mixed(x, w, b).stride())
    torch.testing.assert_close(got.float(), exact, rtol=2**-7, atol=2**-7)


@pytest.mark.inductor
def test_one_graph_serves_every_size_and_left_over_pixels_are_not_read(t):
    convolution = torch.nn.Conv2d(3, WIDTH, 3, 3).to(t.device, BF16).requires_grad_(False)

    def model(x):
        return tokens(convolution(x))

    for batch, height, width in [(2, 10, 14), (4, 9, 12), (5, 17, 7)]:
        x = t.randn(batch, 3, height, width, dtype=BF16)
        exact = tokens(F.conv2d(x.float(), *(p.float() for p in convolution.parameters()), 3))
        x[:, :, height // 3 * 3 :] = x[..., width // 3 * 3 :] = math.nan
        got = t.call(model, x, dynamic=True)
        assert got.stride() == model(x).stride()
        torch.testing.assert_close(got.float(), exact, rtol=2**-7, atol=2**-7)
    assert t.all_fused == {"linear": 1}


def with_class_token(y, positions):
    return norm(torch.cat([positions[:1].expand(2, 1, -1), y], 1) + positions)


def with_residual_stream(y, positions):
    y = y + positions[1:]
    return norm(y + F.linear(norm(y), positions.T @ positions))


@pytest.mark.inductor
@each(
    class_token=with_class_token,
    residual_stream=with_residual_stream,
    contiguous=lambda y, _: norm(y.contiguous()),
)
def test_tokens_are_not_copied_back(t, row):
    positions = t.randn(7, WIDTH, dtype=BF16, scale=0.3)
    t.run(lambda x, w, b, p: row(embed(x, w, b), p), *operands(t), positions)
    assert "conv2d" not in t.others and "relayout" not in t.others


def test_tokens_stay_contiguous_through_casts_and_an_rms_norm(t):
    def model(x, w, b):
        return norm(F.rms_norm(embed(x, w, b).float().sin(), [WIDTH]).to(x.dtype))

    t.run(model, *operands(t))
    assert "conv2d" not in t.others and "relayout" not in t.others


@each(
    returned=lambda y: (norm(y + 1), y * 2),
    viewed=lambda y: norm((y + 1).mT.view(-1, WIDTH)),
    strided=lambda y: norm((y + 1).as_strided((6, WIDTH), (WIDTH, 1))),
)
def test_strides_that_can_be_seen_are_eagers(t, row):
    t.run(lambda *given: row(embed(*given)), *operands(t))
    assert t.fused["linear"] == 1 and "relayout" in t.others


def test_the_first_residual_stream_is_in_the_launch_list(lists, many_rows):
    def model(x, w, b, positions, projection):
        y = tokens(F.conv2d(x, w, b, 3, "valid")) + positions
        return norm(y + F.linear(norm(y), projection))

    shapes = [(2, 3, 19, 20), (WIDTH, 3, 3, 3), (WIDTH,), (36, WIDTH), (WIDTH, WIDTH)]
    given = [(torch.randn(shape) / 4).to(BF16) for shape in shapes]
    assert lists(model, *given) == [["gemm", "norm_rows", "gemm", "norm_rows"]]


def also_read_as_an_image(x, w, b):
    y = F.conv2d(x, w, b, 4)
    return tokens(y), y.amax((2, 3))


@each(
    stays_an_image=lambda x, w, b: F.conv2d(x, w, b, 4).relu(),
    one_by_one=lambda x, w, b: F.conv2d(x, w[..., :1, :1], b).flatten(2),
    channels_not_last=lambda x, w, b: F.conv2d(x, w, b, 4).transpose(2, 3),
    channels_regrouped=lambda x, w, b: F.conv2d(x, w, b, 4).view(2, 6, WIDTH).mT,
    only_reshaped=lambda x, w, b: F.conv2d(x, w, b, 4).view(-1, WIDTH),
    also_read_as_an_image=also_read_as_an_image,
    overlapping=lambda x, w, b: tokens(F.conv2d(x, w, b, (4, 2))),
    padded=lambda x, w, b: tokens(F.conv2d(x, w, b, 4, (0, 1))),
    dilated=lambda x, w, b: tokens(F.conv2d(x, w, b, 4, 0, 2)),
    grouped=lambda x, w, b: tokens(F.conv2d(x, w[:15, :1], None, 4, groups=3)),
    transposed=lambda x, w, b: tokens(
        torch.convolution(x, w[:3], None, [4, 4], [0, 0], [1, 1], True, [0, 0], 1)
    ),
)
def test_other_convolutions_are_no_sites(t, row):
    t.run(row, *operands(t))
    assert (t.fused, t.missed) == ({}, [])


def test_weights_that_are_trained_on_images_that_are_not(t):
    x, w, b = operands(t)
    t.run(embed, x, w.requires_grad_(), b.requires_grad_())
    assert t.fused == {"linear": 1} and "conv2d" not in t.others


@each(float32={"dtype": F32}, training={"grad": True})
def test_where_the_vendor_is_faster_it_is_no_site(t, row):
    t.run(embed, *operands(t, **row))
    assert (t.fused, t.missed, t.others) == ({}, [], ["conv2d"])


def test_an_image_that_is_overwritten_before_the_view_is_a_near_miss(t):
    def model(x, w, b):
        y = F.conv2d(x, w, b, 4)
        x.zero_()
        return tokens(y)

    t.run(model, *operands(t))
    assert t.fused == {} and "may write" in t.missed[0]
