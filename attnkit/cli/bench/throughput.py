"""The suites on dense shapes: forward, backward, portable, states and queries."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

import attnkit as ak
from attnkit import components
from attnkit.cli.bench import reference
from attnkit.cli.bench.contest import Contender, contest
from attnkit.cli.bench.peers import FLASH_ATTENTION_2, all_peers
from attnkit.cli.bench.reference import Formula
from attnkit.cli.bench.report import OURS, Row
from attnkit.cli.bench.settings import Settings, Shape

_SOFTPICK_EPSILON = 1e-8
_QUERIES = (1, 4, 5, 9, 13, 17, 33, 49, 64)


def forward(settings: Settings) -> Iterator[Row]:
    """Softmax attention beside its peers."""
    return _dense(settings, "forward", lambda causal: [ours(causal), *all_peers(settings, causal)])


def backward(settings: Settings) -> Iterator[Row]:
    """Its gradients, through autograd on both sides."""
    return _dense(settings, "backward", lambda causal: [ours(causal), *all_peers(settings, causal)], backward=True)


def portable(settings: Settings) -> Iterator[Row]:
    """The components of every NVIDIA chip but Hopper, beside the peer that uses the same instructions."""
    if not settings.nvidia:
        raise ak.Unavailable("the sm_80 components need an NVIDIA GPU.")

    def contenders(causal: bool) -> list[Contender]:
        peers = [each for each in all_peers(settings, causal) if each.name == FLASH_ATTENTION_2]
        return [ours(causal, tile=components.MatrixTile("16x8x16")), *peers]

    return _dense(settings, "portable", contenders)


def states(settings: Settings) -> Iterator[Row]:
    """Other normalisers beside our softmax, on the first shape."""
    for name, state, weights in (
        ("sigmoid", components.Sigmoid(), torch.sigmoid),
        ("softpick", components.Softpick(), softpick),
    ):
        pairs = {causal: [ours(causal, weights, state=state), ours(causal, name="softmax")] for causal in (False, True)}
        for row in _dense(settings, name, pairs.__getitem__, shapes=settings.shapes.dense[:1]):
            row.case, row.group = f"{name} {row.case}", name
            yield row


def few_queries(settings: Settings) -> Iterator[Row]:
    """From one query to a tile of them, with and without grouped heads. Most counts just overflow a tile."""
    contenders, length = [ours(False), *all_peers(settings, False)], 128 if settings.tiny else 4096
    for kv_heads, count in itertools.product((32, 8), _QUERIES[:: 5 if settings.tiny else 1]):
        shape = Shape(1, 32, kv_heads, length, 128)
        row = Row(f"{shape}, {count} queries", "grouped" if kv_heads < shape.heads else "ungrouped")
        tensors = settings.tensors(shape, row.case, training=False, queries=count)
        flops = Formula().flops(shape, settings.device) * count // length
        yield contest(row, contenders, tensors, flops, False, settings)


def ours(
    causal: bool, weights: Callable[[Tensor], Tensor] = reference.softmax, name: str = OURS, **fields: object
) -> Contender:
    """Full or causal attention from standard components."""
    attend = ak.Attention(mask=components.Causal() if causal else None, **fields)
    return Contender(name, attend, Formula(mask=reference.causal if causal else None, weights=weights))


def softpick(scores: Tensor) -> Tensor:
    shift = scores.amax(-1, keepdim=True).clamp(min=0)
    terms = torch.where(scores.isneginf(), 0, (scores - shift).exp() - (-shift).exp())
    return terms.relu() / (terms.abs().sum(-1, keepdim=True) + _SOFTPICK_EPSILON)


def _dense(
    settings: Settings,
    suite: str,
    contenders_for: Callable[[bool], Sequence[Contender]],
    backward: bool = False,
    shapes: Sequence[Shape] | None = None,
) -> Iterator[Row]:
    contenders = {causal: contenders_for(causal) for causal in (False, True)}
    for shape, causal in itertools.product(shapes or settings.shapes.dense, contenders):
        masking = "causal" if causal else "full"
        row = Row(f"{shape} {masking}", f"head size {shape.head_dim}" if settings.gpu else masking)
        tensors = settings.tensors(shape, f"{suite} {row.case}", training=backward)
        flops = Formula(mask=reference.causal if causal else None).flops(shape, settings.device)
        yield contest(row, contenders[causal], tensors, flops, backward, settings)
