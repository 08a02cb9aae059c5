"""The suite on row programs, statistics, several products and derivatives, each beside our plain causal kernel."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import attnkit as ak
from attnkit.cli.bench.contest import Attend, race
from attnkit.cli.bench.report import OURS, Row, WrongResult
from attnkit.cli.bench.settings import Settings
from attnkit.components import Causal

_CHECKED_TOKENS, _TOLERANCE = 384, 0.03
_causal = functools.partial(ak.Attention, mask=Causal())


class _Case(NamedTuple):
    ours: Attend
    formula: Attend
    peer: Attend | None = None


def _scores(q: Tensor, k: Tensor) -> Tensor:
    hidden = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).triu(1)
    return (q @ k.mT * q.shape[3] ** -0.5).masked_fill(hidden, -math.inf)


def _dense(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return _scores(q, k).softmax(-1) @ v


def _dense_sparsemax(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = _scores(q, k)
    ranked, ranks = scores.sort(-1, descending=True).values, torch.arange(1, k.shape[2] + 1, device=q.device)
    excess = ranked.cumsum(-1) - 1
    support = (ranked * ranks > excess).sum(-1, keepdim=True)
    return (scores - excess.gather(-1, support - 1) / support).relu() @ v


def _softmax(score: Tensor, row: Any) -> Tensor:
    terms = torch.exp(score - row.max(score))
    return terms / row.sum(terms)


def _sparsemax(score: Tensor, row: Any) -> Tensor:
    score = score - row.max(score).detach()
    return torch.relu(score - row.solve(lambda tau: row.sum(torch.relu(score - tau)) - 1, -1, 0))


def _statistic(statistic: Any, formula: Callable[[Tensor], Tensor]) -> _Case:
    attend = _causal(statistics={"it": statistic})
    return _Case(lambda *qkv: attend(*qkv, return_statistics=True)[1]["it"], lambda q, k, v: formula(_scores(q, k)))


def _tangent(attend: Attend) -> Attend:
    return lambda q, k, v: torch.func.jvp(attend, (q, k, v), (v, q, k))[1]


def _trained(attend: Attend, twice: bool = False) -> Attend:
    def differentiate(*given: Tensor) -> Tensor:
        q, k, v = leaves = [each.detach().requires_grad_() for each in given]
        first = torch.autograd.grad(attend(q, k, v), leaves, given[0], create_graph=twice)
        return torch.autograd.grad(first, leaves, given)[0] if twice else first[1]

    return differentiate


def _cases() -> dict[str, _Case]:
    plain, sparse = _causal(), _causal(state=_sparsemax)
    differential = _causal(state=lambda scores, row: row.softmax(scores[0]) - 0.5 * row.softmax(scores[1]))

    def twice(attend: Attend) -> Attend:
        def subtract(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            first, second = (attend(a, b, v) for a, b in zip(q.chunk(2, -1), k.chunk(2, -1), strict=True))
            return first.sub(second, alpha=0.5)

        return subtract

    def distance(scores: Tensor) -> Tensor:
        index = torch.arange(scores.shape[-1], device=scores.device)
        return (scores.softmax(-1) * (index[:, None] - index)).sum(-1)

    return {
        "softmax as a row program": _Case(_causal(state=_softmax), _dense),
        "largest score": _statistic(ak.RowMax(), lambda scores: scores.amax(-1)),
        "mean distance": _statistic(ak.RowSum(lambda weight, score, b, h, i, j: weight * (i - j)), distance),
        "entropy": _statistic(ak.RowSum("entropy"), lambda scores: torch.special.entr(scores.softmax(-1)).sum(-1)),
        "each key's mass": _statistic(ak.KeySum(), lambda scores: scores.softmax(-1).sum(-2)),
        "differential, beside two calls": _Case(
            lambda q, k, v: differential(q.chunk(2, -1), k.chunk(2, -1), v), twice(_dense), twice(plain)
        ),
        "sparsemax, beside dense": _Case(sparse, _dense_sparsemax, _dense_sparsemax),
        "sparsemax and its backward pass": _Case(_trained(sparse), _trained(_dense_sparsemax)),
        "output and tangent": _Case(_tangent(plain), _tangent(_dense)),
        "second derivative, beside dense": _Case(*(_trained(x, twice=True) for x in (plain, _dense, _dense))),
    }


def rows(settings: Settings) -> Iterator[Row]:
    """Each row has the whole call's time, with the plain forward kernel's beside it."""
    shape, cases, plain = settings.shapes.dense[0], _cases(), _causal()
    q, k, v, _ = settings.tensors(shape._replace(kv_heads=shape.heads), "rows", training=False)
    for name in ["mean distance"] if settings.tiny else cases:
        row, (ours, formula, peer) = Row(name), cases[name]
        with row.attempt(OURS):
            start = [each[:1, :, :_CHECKED_TOKENS] for each in (q, k, v)]
            found, exact = ours(*start), formula(*(each.double() for each in start))
            if not (error := ((found - exact).norm() / exact.norm()).item()) <= _TOLERANCE:
                raise WrongResult(f"its relative error is {error:.3g}")
            ours(q, k, v), plain(q, k, v)
            timed: dict[str, Attend | None] = {OURS: ours, "plain": plain, "peer": peer}
            calls = {name: functools.partial(each, q, k, v) for name, each in timed.items() if each}
            race(row, calls, settings, lambda seconds: seconds * 1e3)
        yield row
