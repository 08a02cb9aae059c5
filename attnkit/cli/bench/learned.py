"""Scores whose parameters train, beside our plain causal kernel and FlexAttention."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

import attnkit as ak
from attnkit.cli.bench import reference, variants
from attnkit.cli.bench.contest import DIRECTIONS, Contender, race, warm_calls
from attnkit.cli.bench.reference import Formula, causal
from attnkit.cli.bench.report import OURS, Row, WrongResult
from attnkit.cli.bench.settings import Settings, Shape, Tensors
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
    plain = Contender("plain", ak.Attention(mask=Causal()), ours=True)
    for shape in settings.shapes.dense[: 1 if settings.gpu else None]:
        for name, (score, parameters) in _variants(shape, settings).items():
            formula, tensors = Formula(score, causal), settings.tensors(shape, f"{shape} {name}", training=True)
            ours = Contender(OURS, ak.Attention(score=score, mask=Causal()), formula, learned=parameters)
            contenders = [attrs.evolve(ours, check=functools.partial(_verify, ours, formula)), plain]
            if settings.gpu:
                contenders.append(attrs.evolve(variants.flex(formula, shape.length, settings), learned=parameters))
            for direction, backward in DIRECTIONS:
                row = Row(f"{shape} {name} {direction}")
                with keeping_saved_tensors():
                    race(row, warm_calls(row, contenders, tensors, backward), settings, lambda seconds: seconds * 1e6)
                yield row


def _verify(ours: Contender, formula: Formula, tensors: Tensors, results: Sequence[Tensor]) -> None:
    """Only the slice that is checked gets an upstream gradient, so that it accounts for all of the parameters'."""
    if len(results) == 1:
        return reference.check(formula, tensors, results)
    group, upstream = tensors.q.shape[1] // tensors.k.shape[1], torch.zeros_like(tensors.upstream)
    upstream[-1, -group:] = tensors.upstream[-1, -group:]
    output, *found = ours.results(tensors._replace(upstream=upstream), backward=True)
    for parameter in ours.learned:
        parameter.grad = None
    reference.check(formula, tensors, [output, *found[:3]])
    wanted = torch.cat([each.grad.flatten() for each in ours.learned if each.grad is not None])
    error = float((torch.cat([each.flatten() for each in found[3:]]) - wanted).norm() / wanted.norm())
    if not error <= (allowed := _TOLERANCE[output.dtype]):
        raise WrongResult(f"the parameters' gradient is {error:.1e} from float64; the limit is {allowed:.0e}")
