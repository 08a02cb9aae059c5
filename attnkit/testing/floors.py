"""The floor of the accuracy rule: a few roundings of the magnitudes of what is summed.

Terms are rounded to the tensors' dtype independently, so those errors add in quadrature. The plain sum of the
magnitudes would, in 16 bits, allow more than the whole of a long row's result.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from attnkit.targets import DType
from attnkit.testing.dense import Chunk, Dense, Piece
from attnkit.testing.dense_states import slopes
from attnkit.testing.eager import evaluating

_FEW = 4
_FLOAT64 = 1e-12
_MOST_SLACK = 2.0**-8
"""Keeps the rule meaningful at huge logits, whose rounding could excuse any weights."""


def noise(like: Tensor, generator: torch.Generator) -> Tensor:
    """Standard normal values."""
    return torch.randn(like.shape, dtype=like.dtype, device=like.device, generator=generator)


def of_output(dense: Dense, chunk: Chunk, piece: Piece, dtype: torch.dtype) -> Tensor:
    """For each element of a chunk's output."""
    weights, values = piece.weights.abs(), piece.values.abs()
    floor = _roundings(dtype) * (weights.square() @ values.square()).sqrt()
    floor += (weights * _slack(dense, piece, dtype)) @ values
    floor = (dense.written(chunk, piece.summed + floor) - piece.out).abs()
    return floor + _roundings(dtype) * (piece.out.abs() + torch.finfo(dtype).tiny)


def of_eight_bit_weights(dense: Dense, chunk: Chunk, piece: Piece, dtype: torch.dtype) -> Tensor:
    """What rounding the weights to an 8-bit float may add: half a unit of each, or 2⁻¹⁷ of the row's largest."""
    weights, kind = piece.weights.abs(), DType.of(dtype).float8
    if kind is None or not weights.numel():
        return torch.zeros_like(piece.out)
    errors = torch.maximum(weights / 2 ** (kind.mantissa + 1), weights.amax(-1, keepdim=True) * 2.0**-17)
    return (dense.written(chunk, piece.summed + errors * piece.visible @ piece.values.abs()) - piece.out).abs()


def of_lse(dense: Dense, piece: Piece, dtype: torch.dtype) -> Tensor:
    """For each row of a chunk."""
    assert piece.lse is not None
    floor = (piece.weights.abs() * _slack(dense, piece, dtype)).sum(-1) + _wide_roundings(dtype) * piece.lse.abs()
    # What a reader computes is rounded before it is multiplied. A query's rounding is common to all its keys.
    squares = torch.zeros_like(piece.queries)
    if dense.blueprint.query_reader is not None:
        squares += (piece.weights @ piece.keys).square()
    if dense.blueprint.key_reader is not None:
        squares += piece.weights.square() @ piece.keys.square()
    return floor + _roundings(dtype) * abs(dense.scale) * (piece.queries.square() * squares).sum(-1).sqrt().nan_to_num(
        0, 0
    )


def probe(
    dense: Dense, piece: Piece, upstream: Sequence[Tensor], generator: torch.Generator
) -> tuple[list[Tensor], list[Tensor]]:
    """Results and upstream gradients that give each term of every gradient a random sign, and so measure the terms.

    A score's gradient has a term in dP and one in D. The two may cancel exactly, so each is also measured alone.
    """
    with evaluating(dense.device):
        of_products, of_totals = slopes(dense.state, piece.site, piece.scores, piece.visible, piece.weights)
    with torch.no_grad():
        squares = upstream[0].double().square()
        products = (squares @ piece.values.square().mT).sqrt()
        totals = (squares * piece.summed.square()).sum(-1, keepdim=True).sqrt()
        apart = of_products * products * noise(products, generator) + of_totals * totals * noise(totals, generator)
    results = [piece.scores, piece.out] + ([] if piece.lse is None else [piece.lse])
    return results, [apart, *(each.double() * noise(each, generator) for each in upstream)]


def row_slack(dense: Dense, piece: Piece, dtype: torch.dtype) -> float:
    """The largest relative error that the rounding of scores gives a row's weights, on average."""
    with torch.no_grad():
        weights = piece.weights.abs()
        return ((weights * _slack(dense, piece, dtype)).sum(-1) / weights.sum(-1)).nan_to_num(0).max().item()


def of_gradient(exact: Tensor, probes: Tensor, slack: float, dtype: torch.dtype, own: torch.dtype) -> Tensor:
    """For each row of the gradient of a tensor whose dtype is `own`. A few probes measure a row, not an element."""
    magnitude = (probes.square().mean(0).sqrt() + exact.abs()).nan_to_num(0, 0)
    largest = magnitude.amax(-1, keepdim=True) if magnitude.numel() else magnitude
    coarsest = max(dtype, own, key=_roundings)
    return (_roundings(coarsest) + slack) * (largest + torch.finfo(coarsest).tiny)


def _roundings(dtype: torch.dtype) -> float:
    return _FLOAT64 if dtype is torch.float64 else _FEW * torch.finfo(dtype).eps / 2


def _wide_roundings(dtype: torch.dtype) -> float:
    return _roundings(torch.promote_types(dtype, torch.float32))


def _slack(dense: Dense, piece: Piece, dtype: torch.dtype) -> Tensor:
    """The relative error of each weight that comes from sums in 32 bits or more: its score's, and the output's."""
    terms = piece.queries.abs() @ piece.keys.abs().mT * abs(dense.scale) + piece.scores.abs()
    rounding = _FEW * torch.finfo(torch.promote_types(dtype, torch.float32)).eps / 2
    # Where results end in 16 bits, score functions may use the hardware's 11-bit approximations.
    approximation = 2.0**-11 if dense.blueprint.score and dtype.itemsize == 2 else 0
    slack = rounding * terms + approximation * piece.scores.abs().nan_to_num(0, 0)
    return _wide_roundings(dtype) + slack.clamp(max=_MOST_SLACK)
