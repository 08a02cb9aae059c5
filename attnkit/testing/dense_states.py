"""The weights of whole rows of scores."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from attnkit.components import Normaliser, Softmax
from attnkit.layout import Axis, register
from attnkit.targets import DType
from attnkit.testing.dense_rows import DenseRow
from attnkit.testing.eager import DenseTile
from attnkit.traits import Rows, RunningState, Scores, Site
from attnkit.traits.row import call_with_coordinates


def dense_weights(state: Any, site: Site, scores: Tensor, visible: Tensor) -> tuple[Tensor, Tensor | None]:
    """The final weights, and the LSE or None, of [batch, heads, queries, keys] scores that are zero where hidden."""
    keys = scores.shape[-1]
    if not keys:  # reductions need an element
        scores, visible = (torch.nn.functional.pad(each, (0, 1)) for each in (scores, visible))
    if type(state) is Softmax:
        sinks = site.inputs[state.sinks_input][site.h].to(scores.dtype) if state.sinks else None
        weights, sums = _softmax(torch.where(visible, scores, -math.inf), sinks)
        return weights[..., :keys], sums
    # An empty row divides by zero, which would give NaN gradients even where the quotient is not used.
    empty = ~visible.any(-1, keepdim=True)
    if not isinstance(state, RunningState):
        found = call_with_coordinates(site, state, scores, DenseRow(visible | empty, scores.dtype))
        return torch.where(visible, found, 0).to(scores.dtype)[..., :keys], None
    if isinstance(state, Normaliser):
        unscaled, factor = _declared(state, site, scores, visible | empty)
        return torch.where(empty, 0, unscaled * factor)[..., :keys], None
    weights, lse = _as_one_tile(state, site, scores, visible | empty)
    if lse is not None and empty.any():
        # It depends on no score, but may on an input, such as a sink.
        nothing: Any = _as_one_tile(state, site, scores.detach(), visible)[1]
        lse = torch.where(empty[..., 0], nothing, lse)
    return torch.where(empty, 0, weights)[..., :keys], lse


def slopes(state: Any, site: Site, scores: Tensor, visible: Tensor, weights: Tensor) -> list[Tensor]:
    """What dP and D are multiplied by in a score's gradient. The weights, unless the state declares more."""
    if not isinstance(state, Normaliser) or not scores.numel():
        return [weights.detach()] * 2
    scores = scores.detach().requires_grad_()
    unscaled, factor = _declared(state, site, scores, visible)
    found = [
        torch.autograd.grad(each.sum(), scores, retain_graph=True, materialize_grads=True)[0]
        if each.requires_grad
        else torch.zeros_like(scores)
        for each in (unscaled * factor.detach(), factor.abs().log())
    ]
    return [each.nan_to_num(0, 0, 0) for each in found]


def _softmax(scores: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    logits = scores if sinks is None else torch.cat([scores, sinks.expand(*scores.shape[:3], 1)], -1)
    top = logits.detach().amax(-1, keepdim=True)
    empty = top == -math.inf
    terms = torch.exp(logits - torch.where(empty, 0, top))
    total = torch.where(empty, 1, terms.sum(-1, keepdim=True))
    return (terms / total)[..., : scores.shape[-1]], (top + total.log())[..., 0]


def _declared(state: Normaliser, site: Site, scores: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
    """The weights before their rows' factors, and the factors."""
    if state.least_shift is not None:
        shift = torch.where(visible, scores.detach(), -math.inf).amax(-1, keepdim=True).clamp(min=state.least_shift)
        site = site.at(inputs={**site.inputs, "shift": shift})
    weights = torch.where(visible, site.call(state.weight, scores), 0)
    if state.factor is None:
        return weights, scores.new_ones(())
    terms = torch.zeros_like(scores) if state.term is None else torch.where(visible, site.call(state.term, scores), 0)
    return weights, torch.as_tensor(site.call(state.factor, terms.sum(-1, keepdim=True)), device=scores.device)


def _as_one_tile(state: RunningState, site: Site, scores: Tensor, visible: Tensor) -> tuple[Tensor, Tensor | None]:
    def hide(tile: Any, fill: float) -> Any:
        return torch.where(visible, tile, fill)

    def total(tile: Any) -> Any:
        return hide(tile, 0).sum(-1, keepdim=True)

    one: Any = scores.new_ones(())
    values: Any = scores.as_subclass(DenseTile)
    rows = Rows(
        axis=Axis("query", [register(scores.shape[2])]),
        keys=Axis("key", [register(scores.shape[3])]),
        dtype=DType.of(scores.dtype),
        unit=one,
        coarse=False,
        site=site,
    )
    seen = state.observe(rows, state.init(rows), Scores(values=values, hide=hide, total=total))
    fields, weights = state.weights(rows, seen.state, seen.scores)
    summary = state.finish(rows, fields)
    final: Any = weights if summary.factor is None else weights * summary.factor
    lse: Any = summary.lse
    if lse is not None:
        lse = lse.as_subclass(Tensor).expand(*scores.shape[:3], 1)[..., 0]
    return final.as_subclass(Tensor).expand_as(scores), lse
