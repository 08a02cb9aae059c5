"""Outputs and gradients against the dense formula. Tests share the kernels of a 3×3 depthwise filter."""

import math
import mmap
import random

import pytest
import torch

import attnkit as ak
from attnkit.ops import multi_token_attention

from .formula import check, dense, problem, results, weights_of

DEPTHWISE = {"padding": 1, "groups": 2}
both = pytest.mark.parametrize("sparse", [False, True], ids=["softmax", "sparsemax"])


def depthwise(length, backend, **more):
    return problem(length, **{"groups": 2, "dtype": torch.bfloat16, "device": backend.device, **more})


@pytest.mark.slow
def test_aligned_rows_that_span_several_tiles(family):
    check(*depthwise(272, family), **DEPTHWISE)


@pytest.mark.slow
def test_rows_with_steps_that_need_no_mask(quick):
    check(*problem(520, (1, 1), inputs=1, outputs=1, dtype=torch.float16, device=quick.device))


@pytest.mark.slow
def test_sparsemax_with_odd_rows_a_stride_and_mixed_channels(family):
    tensors = problem(263, (2, 2), inputs=2, outputs=2, device=family.device)
    check(*tensors, stride=2, dilation=(1, 3), padding=(1, 2), sparse=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("length", "kernel", "options"),
    [
        (48, (6, 11), {"padding": "causal"}),
        (256, (3, 3), {"padding": 0}),
        (152, (3, 3), {"padding": 70, "dilation": 70}),
        (96, (2, 2), {"padding": 3, "stride": 7}),
        (48, (1, 41), {"padding": (0, 20)}),
        (40, (1, 1), {"padding": 19}),
        (6, (1, 4), {"padding": (0, 4), "stride": (1, 2), "dilation": (5, 1)}),
    ],
    ids=str,
)
def test_filters_that_are_staged_in_other_ways(quick, length, kernel, options):
    check(*problem(length, kernel, inputs=1, outputs=1, dtype=torch.float16, device=quick.device), **options)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_random_geometries(seed):
    torch.manual_seed(seed)
    draw = random.Random(seed)
    kernel, dilation = ((draw.randint(1, 4), draw.randint(1, 4)) for _ in range(2))
    groups, dtype = draw.randint(1, 2), draw.choice([torch.float16, torch.bfloat16, torch.float32])
    channels = {"inputs": groups * draw.randint(1, 3), "outputs": groups * draw.randint(1, 5), "groups": groups}
    tensors = problem(draw.choice([1, 7, 16, 24, 33]), kernel, dtype=dtype, **channels)[: draw.randint(2, 3)]
    with ak.interpret(draw.choice(["cpu", "sm_80", "gfx950", "gfx1100"])):
        options = {"stride": draw.randint(1, 5), "dilation": dilation, "groups": groups, "sparse": seed % 2 == 1}
        check(*tensors, padding="causal", **options)


@both
def test_float32_is_about_as_accurate_as_pytorch(quick, sparse):
    tensors = problem(64, groups=2, device=quick.device)
    out, upstream, gradients = results(multi_token_attention, tensors, sparse=sparse, **DEPTHWISE)
    plain, exact = (
        results(dense, [each.to("cpu", dtype) for each in tensors], upstream, sparse=sparse, **DEPTHWISE)
        for dtype in (torch.float32, torch.float64)
    )
    for ours, theirs, truth in zip((out, *gradients), (plain[0], *plain[2]), (exact[0], *exact[2]), strict=True):
        floor = 2 * torch.finfo(torch.float32).eps * truth.abs().max()
        assert (ours.cpu() - truth).abs().max() <= 2 * (theirs - truth).abs().max() + floor


@pytest.mark.slow
@both
def test_float64_gradients_match_finite_differences(sparse):
    torch.manual_seed(0)
    tensors = [each.nan_to_num().requires_grad_() for each in problem(6, (2, 2), outputs=1, dtype=torch.float64)]
    options = {"stride": 2, "padding": 1, "sparse": sparse}
    check(*tensors, **options)
    assert torch.autograd.gradcheck(lambda *each: multi_token_attention(*each, **options), tensors)


@pytest.mark.slow
@both
def test_huge_and_infinite_scores(hardware, sparse):
    scores, *filter = depthwise(160, hardware)
    largest = torch.finfo(scores.dtype).max
    scores[0, 0, 3:20] *= 1e30
    scores[0, 0, 20:30] = -largest
    scores[0, 0, 30:40, ::2], scores[0, 0, 30:40, 1::2] = largest, -largest
    scores[0, 1, :, ::3] = scores[0, 1, 50] = scores[0, 1, 150, :140] = -math.inf
    scores[0, 0, 140, 135] = 1e9
    check(scores, *filter, sparse=sparse, **DEPTHWISE)


@pytest.mark.parametrize(
    "row",
    [torch.zeros(128), torch.arange(128) * 1e-4, -(0.5 ** torch.arange(128.0)), -torch.arange(128.0).sqrt() / 16],
    ids=["ties", "nearly-flat", "geometric", "concave"],
)
def test_sparsemax_finds_the_threshold_of_rows_that_take_many_steps(quick, row):
    scores = row.expand(1, 1, 128, 128).to(quick.device)
    weights = multi_token_attention(scores, scores.new_ones(1, 1, 1, 1), sparse=True).cpu().double()
    exact = weights_of(scores.cpu().double(), sparse=True)
    assert ((weights - exact).abs() <= 2**-21 * exact.amax(-1, keepdim=True)).all()


def test_a_score_that_lies_exactly_on_the_threshold_gets_no_gradient(family):
    """Coarse scores often do."""
    scores, *filter = depthwise(128, family)
    check((scores * 8).round() / 32, *filter, sparse=True, **DEPTHWISE)


@both
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_visible_nan_shows_in_the_rows_that_read_it_and_no_others(hardware, sparse, poison):
    scores, *filter = depthwise(32, hardware)
    scores[0, 1, 20, 4] = poison
    out, _, (d_scores, *_) = results(multi_token_attention, [scores, *filter], sparse=sparse, **DEPTHWISE)
    assert out.isnan().any(-1).nonzero().tolist() == [[0, 1, 19], [0, 1, 20], [0, 1, 21]]
    assert d_scores.isnan().any(-1).nonzero().tolist() == [[0, 1, 20]]
    assert not out.triu(1).any() and not d_scores.triu(1).any()


@pytest.mark.parametrize(("batch", "length"), [(0, 8), (2, 0)])
def test_nothing_gives_nothing(quick, batch, length):
    out, _, gradients = results(multi_token_attention, depthwise(length, quick, batch=batch), **DEPTHWISE)
    assert out.shape == gradients[0].shape == (batch, 2, length, length)
    assert not gradients[1].any() and not gradients[2].any()


@both
def test_one_token(quick, sparse):
    check(*depthwise(1, quick), sparse=sparse, **DEPTHWISE)


def test_causal_padding_hides_later_rows_and_symmetric_padding_does_not(quick):
    scores, weight, bias = depthwise(16, quick)
    later = scores.clone()
    later[:, :, 9:] *= -1

    def first_row_changed(padding):
        a, b = (multi_token_attention(each, weight, bias, padding=padding, groups=2) for each in (scores, later))
        return (a != b).any(-1).nonzero()[:, 2].min()

    assert (first_row_changed("causal"), first_row_changed(1)) == (9, 8)


@pytest.mark.slow
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.mT.contiguous().mT,
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        lambda x: torch.nn.functional.pad(x, (8, 16, 3, 5), value=math.nan)[:, :, 3:-5, 8:-16],
        lambda x: x[:1, :1].expand_as(x),
    ],
    ids=["transposed", "rows-first", "sliced", "expanded"],
)
def test_a_view_gives_the_bits_of_its_copy(family, view):
    scores, weight, bias = depthwise(24, family, batch=2)
    tensors = view(scores), weight.mT.contiguous().mT, bias.repeat_interleave(2)[::2]
    upstream = view(torch.randn_like(scores))
    out, _, gradients = results(multi_token_attention, tensors, upstream, **DEPTHWISE)
    copies = results(multi_token_attention, [x.contiguous() for x in tensors], upstream.contiguous(), **DEPTHWISE)
    assert all(map(torch.equal, (out, *gradients), (copies[0], *copies[2])))


def test_a_pointer_may_be_misaligned(quick):
    scores, *filter = depthwise(16, quick)
    check(torch.cat([scores.new_zeros(1), scores.flatten()])[1:].view_as(scores), *filter, **DEPTHWISE)


@pytest.mark.parametrize("strides", [(0, 2**32, 8, 1), (0, 8, 2**29, 1)], ids=["channels", "rows"])
def test_offsets_beyond_32_bits(family, strides):
    if family.device.type != "cpu" or not hasattr(mmap, "MAP_PRIVATE"):
        pytest.skip("needs address space that takes no memory")
    scores, weight, bias = depthwise(8, family)
    try:
        space = mmap.mmap(-1, 2**33 + 4096, mmap.MAP_PRIVATE)
    except OSError:
        pytest.skip("the system does not lend 8 GiB of address space")
    spread = torch.frombuffer(space, dtype=scores.dtype).as_strided(scores.shape, strides).copy_(scores)
    a, b = (multi_token_attention(each, weight, bias, **DEPTHWISE) for each in (spread, scores))
    assert torch.equal(a, b)
