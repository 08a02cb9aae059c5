"""Multi-token attention in dense PyTorch, and a bound on the error of each element of each result."""

import math

import torch
from torch.nn import functional

from attnkit.ops import multi_token_attention


def weights_of(scores, sparse):
    length = scores.shape[-1]
    scores = scores.masked_fill(~torch.ones(length, length, dtype=torch.bool).tril(), -math.inf)
    empty = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    if not sparse:
        return scores.softmax(-1).masked_fill(empty, 0)
    scores = scores - scores.detach().amax(-1, keepdim=True)
    ordered = scores.sort(descending=True).values
    thresholds = (ordered.cumsum(-1) - 1) / torch.arange(1, length + 1)
    last = (ordered > thresholds).cumprod(-1).sum(-1, keepdim=True) - 1
    return (scores - thresholds.gather(-1, last)).relu().masked_fill(empty, 0)


def convolved(weights, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
    if padding == "causal":
        steps = dilation if isinstance(dilation, tuple) else (dilation, dilation)
        up, across = ((size - 1) * step for size, step in zip(weight.shape[2:], steps, strict=True))
        weights, padding = functional.pad(weights, (across // 2, across - across // 2, up, 0)), 0
    return functional.conv2d(weights, weight, bias, stride, padding, dilation, groups).tril()


def dense(scores, weight, bias=None, sparse=False, **options):
    return convolved(weights_of(scores, sparse), weight, bias, **options)


def problem(length, kernel=(3, 3), *, batch=1, inputs=2, outputs=2, groups=1, dtype=torch.float32, device="cpu"):
    """Scores with NaN above the diagonal, a weight and a bias."""
    scores = torch.randn(batch, inputs, length, length) + torch.full((length, length), math.nan).triu(1)
    tensors = scores, torch.randn(outputs, inputs // groups, *kernel), torch.randn(outputs)
    return [each.to(device, dtype) for each in tensors]


def results(function, tensors, upstream=None, **options):
    """The output, its upstream gradient, and the gradients."""
    leaves = [each.detach().requires_grad_() for each in tensors]
    out = function(*leaves, **options)
    if upstream is None:
        upstream = (torch.randn(out.shape) + torch.full(out.shape[2:], math.nan).triu(1)).to(out)
    return out.detach(), upstream, torch.autograd.grad(out, leaves, upstream.to(out))


def check(*tensors, function=multi_token_attention, sparse=False, **options):
    """Hold the output and every gradient to a few roundings of the magnitudes of their terms. Returns them."""
    out, upstream, gradients = results(function, tensors, sparse=sparse, **options)
    wide, upstream = [each.cpu().double() for each in tensors], upstream.cpu().double()
    exact, _, exact_gradients = results(dense, wide, upstream, sparse=sparse, **options)

    # A softmax weight has a relative error, and a sparsemax weight an absolute one.
    weights = weights_of(wide[0], sparse)
    sizes = (weights > 0).double() if sparse else weights
    terms, _, (of_map, *of_filter) = results(convolved, [sizes, *map(abs, wide[1:])], upstream.abs(), **options)
    mean = ((sizes * of_map).sum(-1, keepdim=True) / sizes.sum(-1, keepdim=True)).nan_to_num(0)
    of_scores = sizes * (of_map + mean)

    assert [each.dtype for each in gradients] == [each.dtype for each in tensors]
    # An exponent of up to 32 is rounded before it is used.
    arithmetic = 32 * torch.finfo(torch.promote_types(out.dtype, torch.float32)).eps
    _assert_within("out", out, exact, arithmetic * terms)
    # The gradient of the normalised map is rounded to the scores' dtype, as in PyTorch.
    slack = (arithmetic + torch.finfo(tensors[0].dtype).eps) * of_scores
    _assert_within("d_scores", gradients[0], exact_gradients[0], slack)
    for actual, expected, size in zip(gradients[1:], exact_gradients[1:], of_filter, strict=True):
        _assert_within("the filter's gradient", actual, expected, arithmetic * size)
    assert not out.triu(1).any() and not gradients[0].triu(1).any()
    return out, *gradients


def _assert_within(name, actual, exact, slack):
    assert actual.shape == exact.shape, name
    info = torch.finfo(actual.dtype)
    allowed = slack + info.eps * (exact.abs() + info.tiny) + max(info.eps * info.tiny, 16 * 2.0**-126)
    wrong = ~((actual.cpu().double() - exact).abs() <= allowed)
    assert not wrong.any(), f"{name} is wrong in {int(wrong.sum())} places, from {wrong.nonzero()[0].tolist()}"
