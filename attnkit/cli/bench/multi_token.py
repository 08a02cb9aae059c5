"""Multi-token attention beside the same steps in eager PyTorch."""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from attnkit.cli.bench.contest import DIRECTIONS, Contender, race, warm_calls
from attnkit.cli.bench.report import OURS, Row, WrongResult
from attnkit.cli.bench.settings import Settings, Tensors
from attnkit.ops.multi_token.module import multi_token_attention

_CHANNELS = 16
_TINY_LENGTH = 64


class Case(NamedTuple):
    """One batch of 16 channels, padded so that the length stays."""

    length: int
    size: int
    """Of the square filter."""
    groups: int = _CHANNELS
    sparse: bool = False

    def __str__(self) -> str:
        mixing = "depthwise" if self.groups == _CHANNELS else f"groups of {_CHANNELS // self.groups}"
        return f"{'sparsemax' if self.sparse else 'softmax'} s{self.length} {self.size}x{self.size} {mixing}"


_CASES = (Case(2048, 3), Case(1024, 3, sparse=True), Case(1024, 7), Case(1024, 3, groups=1))


def multi_token(settings: Settings) -> Iterator[Row]:
    """Both passes of each case, in millions of visible scores a second."""
    for case in [_CASES[0]._replace(length=_TINY_LENGTH)] if settings.tiny else _CASES:
        options: dict[str, Any] = {"padding": case.size // 2, "groups": case.groups, "sparse": case.sparse}
        ours, check = functools.partial(multi_token_attention, **options), functools.partial(_verify, case)
        peer = Contender("eager", functools.partial(eager, **options))
        contenders = [Contender(OURS, ours, ours=True, check=check), peer]
        millions = _CHANNELS * case.length * (case.length + 1) / 2e6
        for direction, backward in DIRECTIONS:
            row = Row(f"{case} {direction}", direction)
            calls = warm_calls(row, contenders, _tensors(case, backward, settings), backward)
            yield race(row, calls, settings, functools.partial(operator.truediv, millions))


def eager(scores: Tensor, weight: Tensor, bias: Tensor, padding: int, groups: int, sparse: bool) -> Tensor:
    """Mask, normalise, convolve and mask."""
    hidden = torch.ones(scores.shape[2:], dtype=torch.bool, device=scores.device).triu(1)
    scores = scores.masked_fill(hidden, -math.inf)
    weights = _sparsemax(scores) if sparse else scores.softmax(-1)
    return functional.conv2d(weights, weight, bias, padding=padding, groups=groups).tril()


def _sparsemax(scores: Tensor) -> Tensor:
    """The sort only finds the support, so the backward pass does not pay for it."""
    wide = scores.to(torch.promote_types(scores.dtype, torch.float32))
    with torch.no_grad():
        ordered = wide.sort(descending=True).values
        thresholds = (ordered.cumsum(-1) - 1) / torch.arange(1, wide.shape[-1] + 1, device=wide.device)
        count = (ordered > thresholds).sum(-1, keepdim=True)
        support = wide >= ordered.gather(-1, count - 1)
    threshold = (wide.where(support, 0).sum(-1, keepdim=True) - 1) / count
    return (wide - threshold).where(support, 0).to(scores.dtype)


def _tensors(case: Case, training: bool, settings: Settings) -> Tensors:
    """The scores, the weight and the bias stand where attention has q, k and v."""
    generator = settings.generator(str(case))
    draw = functools.partial(torch.randn, generator=generator, device=settings.device, dtype=settings.dtype)
    square = 1, _CHANNELS, case.length, case.length
    weight = draw(_CHANNELS, _CHANNELS // case.groups, case.size, case.size)
    # A large bias would hide errors in a long row's small weights.
    scores, weight, bias = (x.requires_grad_(training) for x in (draw(square), weight, draw(_CHANNELS) / case.length))
    return Tensors(scores, weight, bias, draw(square))


def _verify(case: Case, tensors: Tensors, results: Sequence[Tensor]) -> None:
    """Check the last group against float64, row by row."""
    first, upstream, backward = _CHANNELS - _CHANNELS // case.groups, tensors.upstream, len(results) > 1

    def last_group(tensor: Tensor) -> Tensor:
        return (tensor[:, first:] if tensor.shape == upstream.shape else tensor[first:]).double()

    formula = functools.partial(eager, padding=case.size // 2, groups=1, sparse=case.sparse)
    expected = Contender("exact", formula).results(Tensors(*map(last_group, tensors)), backward)
    tolerance = max(4 * torch.finfo(upstream.dtype).eps, 1e-4)
    for actual, exact in zip(map(last_group, results), expected, strict=True):
        rows = exact.abs().amax(-1, keepdim=True)
        # The typical row stands in for one whose terms cancel.
        wrong = ~((actual - exact).abs() <= tolerance * (rows + 4 * rows.median()))
        if wrong.any():
            raise WrongResult(f"{int(wrong.sum())} of a result's {wrong.numel()} elements disagree with float64.")
