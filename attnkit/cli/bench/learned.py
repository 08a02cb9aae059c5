"""Scores whose parameters train, beside our plain causal kernel and FlexAttention."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import attnkit as ak
from attnkit.cli.bench import reference, variants
from attnkit.cli.bench.contest import Attend
from attnkit.cli.bench.report import OURS, Row, WrongResult
from attnkit.cli.bench.settings import Settings, Shape, Tensors
from attnkit.cli.bench.timing import Call, median_seconds
from attnkit.components import Causal
from attnkit.runtime.torch_private import keeping_saved_tensors

_WIDTH, _TYPES = 32, 4
"""Of the image whose pixels are the tokens; and how many types they have."""
_TOLERANCE = {torch.bfloat16: 5e-2, torch.float32: 1e-3}


class _Variant(NamedTuple):
    score: reference.Score
    parameters: Sequence[Tensor]


def _variants(shape: Shape, settings: Settings) -> dict[str, _Variant]:
    """One for each kind of index."""
    (batch, heads, _, length, _), generator = shape, settings.generator(f"learned {shape}")

    def new(*sizes: int) -> Tensor:
        return (0.01 * torch.rand(sizes, generator=generator, device=settings.device)).requires_grad_()

    rate, table, buckets, pairs = new(heads), new(heads, 129), new(32, heads), new(heads, _TYPES, _TYPES)
    rows, columns, gates = (new(batch, heads, length) for _ in range(3))
    height = -(-length // _WIDTH)
    grid = new(heads, 2 * height - 1, 2 * _WIDTH - 1)
    types = torch.randint(_TYPES, (batch, length), generator=generator, device=settings.device)

    def t5(s: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        distance = (i - j).clamp(min=0)
        far = 16 + (torch.log(distance.clamp(min=16) / 16) * (16 / math.log(8))).long()
        return s + buckets[torch.where(distance < 16, distance, far.clamp(max=31)), h]

    def image(s: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return s + grid[h, i // _WIDTH - j // _WIDTH + (height - 1), i % _WIDTH - j % _WIDTH + (_WIDTH - 1)]

    return {
        "a slope a head": _Variant(lambda s, b, h, i, j: s - rate[h] * (i - j), [rate]),
        "a relative table": _Variant(lambda s, b, h, i, j: s + table[h, (i - j).clamp(0, 128)], [table]),
        "forgetting gates": _Variant(lambda s, b, h, i, j: s + rows[b, h, i] - columns[b, h, j], [rows, columns]),
        "a gate a key": _Variant(lambda s, b, h, i, j: s * torch.sigmoid(gates[b, h, j]), [gates]),
        "T5's buckets": _Variant(t5, [buckets]),
        "a 2-D relative table": _Variant(image, [grid]),
        "a table of types": _Variant(lambda s, b, h, i, j: s + pairs[h, types[b, i], types[b, j]], [pairs]),
    }


def learned(settings: Settings) -> Iterator[Row]:
    """Both passes of each variant. FlexAttention takes part only on a GPU, since on the CPU it cannot train."""
    plain = ak.Attention(mask=Causal())
    for shape in settings.shapes.dense[: 1 if settings.gpu else None]:
        for name, variant in _variants(shape, settings).items():
            formula = reference.Formula(variant.score, reference.causal)
            contenders: dict[str, Attend] = {OURS: ak.Attention(score=variant.score, mask=Causal()), "plain": plain}
            if settings.gpu:
                contenders["Flex"] = variants.flex(formula, shape.length, settings).attend
            yield from _both_passes(f"{shape} {name}", contenders, variant, shape, settings)


def _both_passes(
    case: str, contenders: dict[str, Attend], variant: _Variant, shape: Shape, settings: Settings
) -> Iterator[Row]:
    tensors = settings.tensors(shape, case, training=True)
    for direction in ("forward", "backward"):
        row, calls = Row(f"{case} {direction}"), dict[str, Call]()
        with keeping_saved_tensors():
            for name, attend in contenders.items():
                with row.attempt(name, ours=name != "Flex"):
                    if name == OURS:
                        _verify(attend, variant, tensors)
                    call: Call = functools.partial(attend, *tensors[:3])
                    if direction == "backward":
                        leaves = [*tensors[:3], *(variant.parameters if name != "plain" else ())]
                        call = functools.partial(_gradients, attend(*tensors[:3]), leaves, tensors.upstream)
                    call()
                    calls[name] = call
            seconds = median_seconds(calls, settings)
        row.figures = {name: each * 1e6 for name, each in seconds.items()}
        yield row.compared()


def _gradients(output: Tensor, leaves: Sequence[Tensor], upstream: Tensor) -> Sequence[Tensor]:
    return torch.autograd.grad(output, leaves, upstream, retain_graph=True)


def _verify(attend: Attend, variant: _Variant, tensors: Tensors) -> None:
    """Only the slice that is checked gets an upstream gradient, so that it accounts for all of the parameters'."""
    group, upstream = tensors.q.shape[1] // tensors.k.shape[1], torch.zeros_like(tensors.upstream)
    upstream[-1, -group:] = tensors.upstream[-1, -group:]
    output = attend(*tensors[:3])
    found = _gradients(output, [*tensors[:3], *variant.parameters], upstream)
    for parameter in variant.parameters:
        parameter.grad = None
    reference.check(reference.Formula(variant.score, reference.causal), tensors, [output, *found[:3]])
    wanted = torch.cat([each.grad.flatten() for each in variant.parameters if each.grad is not None])
    error = float((torch.cat([each.flatten() for each in found[3:]]) - wanted).norm() / wanted.norm())
    if not error <= (allowed := _TOLERANCE[output.dtype]):
        raise WrongResult(f"the parameters' gradient is {error:.1e} from float64; the limit is {allowed:.0e}")
